"""Locks. `flock` may be local to a host on NFS, so a lock that hosts share is a link that names its holder."""

import fcntl
import json
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from containerrun.log import passed_over
from containerrun.record.processes import ProcessId

_FOREIGN_LOCK_SECONDS = 120


@contextmanager
def _one_at_a_time(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        with passed_over(OSError):  # some network file systems have no flock
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _fields(process: ProcessId) -> list[str | int]:
    """Earlier releases take a lock with any more for no lock."""
    return [process.host, process.boot_id, process.pid, process.start]


class Lock:
    """It ends with its holder. Seen from another host it ends two minutes after it was last renewed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = json.dumps([_fields(ProcessId.of(os.getpid()))])

    def _age(self) -> float:
        """By the file server's own clock, which a link made just now shows."""
        probe, now = self.path.with_name(f"{self.path.name}.{os.urandom(4).hex()}"), time.time()
        with passed_over(OSError):
            probe.symlink_to("now")
            now = probe.lstat().st_mtime
            probe.unlink()
        return now - self.path.lstat().st_mtime

    def holder(self) -> ProcessId | None:
        try:
            holders = [ProcessId(*fields) for fields in json.loads(os.readlink(self.path))]
            fresh = all(holder.is_local for holder in holders) or self._age() < _FOREIGN_LOCK_SECONDS
        except (OSError, ValueError, TypeError):
            return None
        return next((holder for holder in holders if (holder.is_alive if holder.is_local else fresh)), None)

    def take(self) -> bool:
        with _one_at_a_time(self.path.parent):
            if self.path.is_symlink() and not self.holder():
                self.path.unlink(missing_ok=True)
            try:
                self.path.symlink_to(self._text)
            except FileExistsError:
                return False
        return True

    def wait(self) -> None:
        while not self.take():
            time.sleep(0.02)

    def share_with(self, process: ProcessId) -> None:
        """Keep the lock for as long as that process lives, even if this one is killed."""
        self._text = json.dumps([*json.loads(self._text), _fields(process)])
        temporary = self.path.with_name(f"{self.path.name}.{os.getpid()}")
        temporary.symlink_to(self._text)
        temporary.replace(self.path)

    def renew(self) -> None:
        with passed_over(OSError):
            os.utime(self.path, follow_symlinks=False)

    def release(self) -> None:
        with passed_over(OSError):
            if os.readlink(self.path) == self._text:
                self.path.unlink()
