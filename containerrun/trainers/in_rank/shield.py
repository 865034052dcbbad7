"""Keeps a rank that can be asked to save, and its loader's workers, alive through Slurm's SIGTERM.

Slurm signals every process of a job at once. The node's agent then posts a notice, the driver asks for a save, and the
supervisor sends a SIGTERM of its own afterwards. Any SIGTERM with no notice has its usual effect, a moment late.
"""

from __future__ import annotations

import _thread
import os
import signal
import stat
import time
from contextlib import suppress

from . import channel
from .rank import after, harmless

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SHIELDED, NOTICE = "shielded", "notice"
"""A file of the task's, which names the signals that the script handles; and a line among the stage's requests."""
_TASK = os.environ.get("CONTAINERRUN_SLURM_TASK", "")
_PATIENCE_SECONDS = 1.5


def _has_notice() -> bool:
    try:
        with open(f"{_TASK}/../requests", "rb") as requests:
            return NOTICE.encode() in requests.read()
    except OSError:
        return False


def _is_slurms() -> bool:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while os.path.exists(f"{_TASK}/{SHIELDED}") and not os.path.exists(f"{_TASK}/termed"):
        if _has_notice():
            return True
        if time.monotonic() > deadline:
            break
        time.sleep(0.02)
    return False


def _bypass_pipes() -> None:
    """Prints straight to the log. Slurm's SIGTERM has ended any `tee`, and a write to its pipe would end the rank."""
    for number in (1, 2):
        with suppress(OSError):
            if stat.S_ISFIFO(os.fstat(number).st_mode):
                log = os.open(channel.LOG, os.O_WRONLY | os.O_APPEND)
                os.dup2(log, number)
                os.close(log)


class _Shield:
    """Handles SIGTERM in the place of an earlier handler or, with none, of an exit with that code."""

    def __init__(self, earlier: Any, code: int) -> None:
        self.earlier, self.code = earlier, code
        signal.signal(signal.SIGTERM, self)
        if not callable(earlier):
            signal.siginterrupt(signal.SIGTERM, False)

    def __call__(self, number: int, frame: object) -> None:
        is_up = signal.getsignal(signal.SIGTERM) is self  # otherwise a later handler has passed the signal on
        if is_up and _is_slurms():
            _bypass_pipes()
            return
        if callable(self.earlier):
            self.earlier(number, frame)
        elif is_up and self.earlier != signal.SIG_IGN:
            os._exit(self.code)


def _watch_from_thread() -> None:
    """Hears SIGTERM in a thread too: a handler does not run inside a collective, where it must still end the rank."""
    reading, writing = os.pipe()
    os.set_blocking(writing, False)

    def watch() -> None:
        while numbers := os.read(reading, 64):
            shield = signal.getsignal(signal.SIGTERM)
            if signal.SIGTERM in numbers and isinstance(shield, _Shield) and not callable(shield.earlier):
                shield(signal.SIGTERM, None)

    def leave_to_parent() -> None:
        if (found := signal.set_wakeup_fd(-1)) != writing:
            signal.set_wakeup_fd(found)
        lower()

    os.register_at_fork(after_in_child=harmless(leave_to_parent))
    if (theirs := signal.set_wakeup_fd(writing, warn_on_full_buffer=False)) == -1:
        _thread.start_new_thread(harmless(watch), ())
    else:
        signal.set_wakeup_fd(theirs)


_shield: _Shield | None = None
_may_shield = bool(_TASK)


def keep_up() -> None:
    """Call this now and then in a rank that listens, since a script may set a handler of its own at any time."""
    global _shield, _may_shield
    if not _may_shield or (earlier := signal.getsignal(signal.SIGTERM)) is _shield or earlier is None:
        return
    try:
        is_first, _shield = not _shield, _Shield(earlier, 128 + signal.SIGTERM)
        if is_first:
            _watch_from_thread()
        handled = [each.name for each in signal.Signals if signal.getsignal(each) != signal.SIG_DFL]
        with open(f"{_TASK}/{SHIELDED}", "w") as file:
            file.write(" ".join(handled))
    except (OSError, ValueError):  # as when it trains in another thread than the first
        _may_shield = False


def lower() -> None:
    """Gives SIGTERM back to the script, once there is nothing left to save."""
    if isinstance(shield := signal.getsignal(signal.SIGTERM), _Shield):
        with suppress(ValueError):
            signal.signal(signal.SIGTERM, shield.earlier)


def attach(module: Any) -> None:
    """Shields a loader's workers, as one that dies takes its rank along. torch expects 0 when the rank ends one."""

    def shield_worker() -> None:
        _Shield(signal.SIG_DFL, 0)
        _watch_from_thread()

    if _TASK:
        after(module, "_set_worker_signal_handlers", shield_worker)
