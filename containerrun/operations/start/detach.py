"""Forks a process that outlives the terminal."""

import os
import sys
import traceback
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NoReturn

Started = Callable[[], object]


def _become(work: Callable[[Started], None], log: Path, ready: int, private: list[int]) -> NoReturn:
    try:
        os.setsid()
        if os.fork() == 0:
            os.chdir("/")
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
            os.dup2(output, 1)
            os.dup2(output, 2)
            # What our caller left open, such as cron's mail pipe, would keep it waiting for the whole run.
            for descriptor in map(int, os.listdir("/proc/self/fd")):
                with suppress(OSError):
                    if descriptor in private or (descriptor > 2 and os.get_inheritable(descriptor)):
                        os.close(descriptor)
            work(lambda: os.close(ready))
    except BaseException:
        traceback.print_exc()
    finally:
        os._exit(0)


def detach(work: Callable[[Started], None], log: Path, private: list[int]) -> None:
    """Do the work in a process that belongs to no terminal, and return once it says that it has started.

    A fork, not a new Python: all that the driver needs is loaded and connected, and an upgrade cannot reach it.
    `private` are file descriptors that it must not keep.
    """
    sys.stdout.flush()
    sys.stderr.flush()
    waiting, ready = os.pipe()
    if (child := os.fork()) == 0:
        _become(work, log, ready, [*private, waiting])
    os.close(ready)
    os.read(waiting, 1)
    os.close(waiting)
    with suppress(ChildProcessError):
        os.waitpid(child, 0)
