"""Has a queued run's process started, for the waiter, and tells when it has ended.

A starter is a process that has loaded all that a run needs, and forks once for each. Runs share one only if they were
queued with the same environment, as a sweep's trials are. So no card is idle while Python imports.
"""

import os
import socket
import subprocess
from contextlib import suppress
from pathlib import Path

from containerrun.nodes.waiting_room import RoomEntry
from containerrun.plan.model import digest


def kind_of(entry: RoomEntry) -> str:
    """Return a key that runs have in common if one starter can serve them."""
    return digest(ascii((entry.argv, sorted(entry.inherited.environment.items()), entry.inherited.umask)))


class Woken:
    """A run's process. It holds the other end of a pipe, to which it writes as it ends, unless it is killed."""

    def __init__(self, pipe: int) -> None:
        self.pipe, self.was_killed = pipe, True

    def has_ended(self) -> bool:
        with suppress(BlockingIOError):
            while os.read(self.pipe, 1):
                self.was_killed = False
            os.close(self.pipe)
            return True
        return False


class Starters:
    def __init__(self) -> None:
        self._open: dict[str, tuple[subprocess.Popen[bytes], socket.socket]] = {}
        self._leaving: list[subprocess.Popen[bytes]] = []

    def _socket_for(self, entry: RoomEntry) -> socket.socket:
        if (kind := kind_of(entry)) not in self._open:
            ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
            with theirs:
                environment, umask = entry.inherited.environment, entry.inherited.umask
                process = subprocess.Popen(entry.argv, stdin=theirs.fileno(), env=environment, umask=umask)
            self._open[kind] = process, ours
        return self._open[kind][1]

    def start(self, entry: RoomEntry, path: Path, ticket: str, lock: int) -> Woken:
        """Start the run that has this entry. Its process takes over the lock."""
        starter = self._socket_for(entry)
        ours, theirs = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        with suppress(OSError):  # the starter has died, and the run looks as if it had been killed
            socket.send_fds(starter, [os.fsencode(f"{path}\0{ticket}")], [lock, theirs])
        os.close(theirs)
        return Woken(ours)

    def keep_only(self, kinds: set[str]) -> None:
        """Let the other starters end, once they have done what was asked, and forget any that has died."""
        for kind, (process, starter) in list(self._open.items()):
            if kind not in kinds or process.poll() is not None:
                starter.close()
                self._leaving.append(self._open.pop(kind)[0])
        self._leaving = [process for process in self._leaving if process.poll() is None]
