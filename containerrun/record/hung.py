"""Finding the folders whose file server does not answer, without hanging with it."""

import os
import select
import signal
import time
from collections.abc import Iterable

from containerrun.log import passed_over

PATIENCE_SECONDS = 3


def hung_folders(folders: Iterable[str]) -> list[str]:
    """Each is opened by a process of its own: a thread that hung could keep this one from exiting."""
    waiting: dict[bytes, tuple[str, int]] = {}
    answers, into = os.pipe()
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in (0, 2)]
    for number, folder in enumerate(sorted(set(folders))):
        argv = ["sh", "-c", 'true <"$1"; echo "$0"', str(number), folder]
        with passed_over(OSError):
            pid = os.posix_spawn("/bin/sh", argv, {}, file_actions=[(os.POSIX_SPAWN_DUP2, into, 1), *quiet])
            waiting[b"%d" % number] = folder, pid
    os.close(into)
    poll, deadline = select.poll(), time.monotonic() + PATIENCE_SECONDS
    poll.register(answers, select.POLLIN)
    while waiting and poll.poll(max(0, deadline - time.monotonic()) * 1000) and (said := os.read(answers, 1 << 16)):
        for word in said.split():
            with passed_over(ChildProcessError):
                os.waitpid(waiting.pop(word)[1], 0)
    os.close(answers)
    for _, pid in waiting.values():
        os.kill(pid, signal.SIGKILL)  # not waited for, as it may not end until the server is back
    return [folder for folder, _ in waiting.values()]
