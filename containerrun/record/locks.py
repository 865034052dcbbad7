"""Provides a lock that hosts share. It is a link that names its holder, as `flock` may be local to a host on NFS."""

import json
import os
import time
from pathlib import Path

from containerrun.log import passed_over
from containerrun.record.processes import ProcessId

_FOREIGN_LOCK_SECONDS = 120


def _fields(process: ProcessId) -> list[str | int]:
    return [process.host, process.boot_id, process.pid, process.start]


class Lock:
    """A lock that ends with its holder. Seen from another host it ends two minutes after it was last renewed."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._text = json.dumps([_fields(ProcessId.of(os.getpid()))])

    def _age(self) -> float:
        """Measure the lock's age by the file server's own clock, which a link made just now shows."""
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

    def _is_stale(self) -> bool:
        """Tell whether the lock has no live holder. It is read twice, since it may change hands as we look."""
        try:
            text = os.readlink(self.path)
            return not self.holder() and os.readlink(self.path) == text
        except OSError:
            return False

    def _break(self) -> None:
        """Remove a stale lock, under a second one: of two who found it stale, the later would remove the other's."""
        guard = Lock(self.path.with_name(f"{self.path.name}.break"))
        if guard.take():
            try:
                if self._is_stale():
                    self.path.unlink(missing_ok=True)
            finally:
                guard.release()

    def take(self) -> bool:
        if self._is_stale():
            self._break()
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
