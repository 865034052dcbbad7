"""Serves $CR_SAVE_REQUEST, the file that a training loop tests to see whether a checkpoint is wanted.

A script opts in by naming the variable. Its steps are its torch optimizers' or, with none, the turns of that line.
"""

from __future__ import annotations

import os
import sys
from time import monotonic

from . import channel
from .rank import harmless

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE, REQUESTS = "CR_SAVE_REQUEST", "save-requests"
"""The second is a file beside the reports, to which each request adds a line with its name."""
_PATIENCE_SECONDS = 120
earlier_requests: list[str] = []
"""Those that were there before this process, and so were not meant for it."""
has_opted_in = has_optimizer = False
_path = ""
_lines: set[tuple[Any, int]] = set()
_line_in_loop: tuple[Any, int] | None = None


def requests() -> list[str]:
    try:
        with open(f"{channel.FOLDER}/{REQUESTS}", "rb", buffering=0) as file:
            return file.read().decode(errors="replace").rpartition("\n")[0].split()
    except OSError:
        return []


def _listed_saves() -> int:
    from . import saves

    try:
        return os.path.getsize(saves._settings["list"])
    except (OSError, KeyError):
        return 0


class _Request:
    """Lasts from the step at which the file appears until the loop has acted on it."""

    def __init__(self, step: int | None) -> None:
        import threading

        self.step, self.began, self.is_put_off = step, monotonic(), False
        self._listed, self._threads = _listed_saves(), set(threading.enumerate())
        os.close(os.open(_path, os.O_WRONLY | os.O_CREAT, 0o666))
        self.was_tested = self.has_written = False

    @property
    def has_saved(self) -> bool:
        return _listed_saves() > self._listed

    def await_threads(self) -> None:
        """Before a stop, gives a save that runs beside the loop the time to end."""
        import threading

        from . import asked

        until = monotonic() + 60 * asked.is_for_stop()
        for thread in set(threading.enumerate()) - self._threads:
            if not thread.daemon:
                thread.join(max(0, until - monotonic()))


_request: _Request | None = None
_is_audited = False
_asked: Any = None
"""That module, loaded at the first step so that other Pythons start no slower."""


def is_open() -> bool:
    return _request is not None


def _audit(event: str, args: tuple[Any, ...]) -> None:
    if not _request:
        return
    if event == "open" and args[2] & (os.O_WRONLY | os.O_RDWR):
        _request.has_written |= not str(args[0]).startswith(channel.FOLDER)
    elif event == "os.remove" and str(args[0]) == _path:
        _request.was_tested = True
        _on_removal(_request)


@harmless
def _on_removal(request: _Request) -> None:
    """Closes the request without waiting for the next step, which may be far off."""
    from . import asked

    has_saved = request.has_written or request.has_saved
    if not (asked.have_all_come(has_saved=has_saved) if has_optimizer else asked.any_rank(has_saved)):
        return
    if has_optimizer and asked.is_for_stop():  # the rest of this turn of the loop still belongs to the saved step
        asked.answer_ahead(request.step)
    else:
        _forget_request()
        request.await_threads()
        asked.answer("", request.step)


def _settle(request: _Request, step: int | None) -> None:
    """Closes the request if any rank has acted on it. All ranks come here, so the file goes for all at once."""
    from . import asked

    has_acted = asked.any_rank(request.was_tested or request.has_saved)
    if not has_acted and not asked.any_rank(monotonic() - request.began > _PATIENCE_SECONDS):
        if not request.is_put_off:  # the loop may test only every so many steps
            asked.put_off()
        request.step, request.is_put_off = step, True
        return
    _forget_request()
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.remove(_path)
    except OSError:
        pass
    if has_acted:
        request.await_threads()
        asked.answer("", request.step, is_a_step_late=True)
    else:
        asked.decline(f"the loop did not test ${VARIABLE}")


def at_step(step: int | None) -> None:
    """Call it as each step ends, before the script can count that step as done."""
    global _request, _is_audited, _asked
    asked = _asked = _asked or __import__(f"{__package__}.asked", fromlist=["is_due"])
    if asked.has_trainer() or not _path:
        return
    if _request:
        _settle(_request, step)
    elif asked.is_due():
        if not _is_audited:
            _is_audited = True
            sys.addaudithook(_audit)
        _request = _Request(step)


@harmless
def _on_naming() -> None:
    global has_opted_in, _line_in_loop
    if not has_opted_in and (asked := sys.modules.get(f"{__package__}.asked")):
        asked.announce()
    has_opted_in = True
    if _request:
        _request.was_tested = True
    if has_optimizer:
        return
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).partition(".")[0] in (__package__, "os", "collections"):
        frame = frame.f_back
    line = frame.f_code, frame.f_lasti
    _line_in_loop = _line_in_loop or (line if line in _lines else None)
    _lines.add(line)
    if line == _line_in_loop:
        at_step(None)


def _forget_request() -> None:
    global _request
    _request = None


def _take_own_path() -> None:
    """Gives this process a request file of its own, as each rank may remove its file. A fork keeps one in use."""
    global _path
    _forget_request()
    if not has_opted_in:
        _path = f"{channel.FOLDER}/save-request.{channel.RANK}.{os.getpid()}"
        os.environb[VARIABLE.encode()] = os.fsencode(_path)


def start() -> None:
    earlier_requests.extend(requests())
    _take_own_path()
    environ: Any = os.environ
    encode, name = environ.encodekey, sys.intern(VARIABLE)

    def encodekey(key: str) -> Any:
        # A name in a script's text is this very object. One that comes from copying the environment is not.
        if key is name and (_request or not (has_opted_in and has_optimizer)):
            _on_naming()
        return encode(key)

    environ.encodekey = encodekey
    os.register_at_fork(after_in_child=_take_own_path)
