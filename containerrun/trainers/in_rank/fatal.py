"""Marks a process that has died of an error, or lost a worker, for activity.sh: it may now hang for ever."""

from __future__ import annotations

import _thread
import os
import sys
import time

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FOLDER_VARIABLE = "CONTAINERRUN_ACTIVITY"
_FOLDER = os.environ.get(FOLDER_VARIABLE, "") if hasattr(sys, "addaudithook") else ""
_SIGTERM = 15
_failed_exits: dict[int, float] = {}
"""When each thread last called sys.exit with an error."""


def _mark(what: str) -> None:
    try:  # noqa: SIM105 (contextlib is slow to import)
        os.close(os.open(f"{_FOLDER}/{os.getpid()}.{what}", os.O_WRONLY | os.O_CREAT, 0o666))
    except OSError:
        pass


def on_excepthook(*_: object) -> None:
    """Called for an uncaught exception by the audit hook of writes.py, whatever has replaced sys.excepthook."""
    if _FOLDER:
        _mark("crashed")


def start() -> None:
    if "threading" in sys.modules:
        attach(sys.modules["threading"])


def _watch_threads(threading: Any) -> None:
    shutdown, excepthook, leave = threading._shutdown, threading.excepthook, sys.exit

    def exit(code: Any = None) -> Any:
        if code is not None and code != 0:
            _failed_exits[_thread.get_ident()] = time.monotonic()
        leave(code)

    def mark_and_shut_down() -> None:
        # Hydra and others print the error themselves. An exit of long ago has been caught.
        if time.monotonic() - _failed_exits.get(_thread.get_ident(), float("-inf")) < 5:
            _mark("crashed")
        shutdown()

    def mark_and_print(args: Any) -> None:
        if args.exc_type is not SystemExit:
            _mark("thread")
        excepthook(args)

    exit.__module__, exit.__qualname__ = "sys", "exit"  # so that it can still be pickled
    threading._shutdown, threading.excepthook, sys.exit = mark_and_shut_down, mark_and_print, exit


def _watch_workers(popen: Any) -> None:
    """Marks a worker's death, since a pool replaces one that was killed, and waits for its task for ever."""
    poll = popen.poll

    def poll_and_mark(self: Any, *args: Any, **kwargs: Any) -> Any:
        was_running, code = self.returncode is None, poll(self, *args, **kwargs)
        if was_running and code not in (None, 0, -_SIGTERM):
            _mark("process")
        return code

    popen.poll = poll_and_mark


def attach(module: Any) -> None:
    if _FOLDER and module.__name__ == "threading":
        _watch_threads(module)
    elif _FOLDER:
        _watch_workers(module.Popen)
