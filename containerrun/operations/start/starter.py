"""Forks a process for each queued run that the waiter wakes: see `driver/woken.py`. It ends with its standard input."""

import gc
import os
import signal
import socket
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

from containerrun.backends.registry import scheduler_class
from containerrun.driver import turn
from containerrun.nodes.runtimes.registry import runtime_class
from containerrun.nodes.waiting_room import RoomEntry
from containerrun.plan.model import trainer_of
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.secrets import hiding


def _load(entry: Path) -> turn.Ask | None:
    """Import what this run needs, and so its siblings will. If that fails, its own process finds out why."""
    with suppress(Exception):
        run = RunDir(RoomEntry.decode(entry.read_bytes()).run_dir)
        scheduler_class(run.plan.config)
        for stage in run.plan.stages:
            runtime_class(stage.runtime).load(), trainer_of(stage)
        if read_history(run).is_undecided:
            from containerrun.operations.sweep.ask import ask

            return ask
    return None


def _become(entry: Path, ticket: str, lock: int, ended: int, ask: turn.Ask | None) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        turn.main(entry, ticket, lock, ask)
    except Exception:
        traceback.print_exc()
    finally:
        with suppress(OSError):  # the waiter may have gone
            os.write(ended, b".")
        os._exit(0)


def _reap(*_: object) -> None:
    """The waiter follows the runs by their pipes. Were the signal ignored, their CPU time would count for nobody."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def main() -> None:
    signal.signal(signal.SIGCHLD, _reap)
    hiding.guard_streams()
    while True:
        with socket.socket(fileno=os.dup(0)) as waiter:
            message, descriptors, _, _ = socket.recv_fds(waiter, 1 << 16, 2)
        if not message:
            return
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        (entry, ticket), (lock, ended) = os.fsdecode(message).split("\0"), descriptors
        ask = _load(Path(entry))
        gc.freeze()  # or a collection would copy the pages that the forks share
        if os.fork() == 0:
            _become(Path(entry), ticket, lock, ended, ask)
        os.close(lock)
        os.close(ended)


if __name__ == "__main__":
    main()
