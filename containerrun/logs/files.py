"""Reads logs of any size and any bytes, without reading more than is needed."""

import os
import weakref
from pathlib import Path

from containerrun import limits
from containerrun.log import passed_over
from containerrun.secrets import hiding
from containerrun.text import printable

_BLOCK = 1 << 16
_OVERLAP = 256
_MOST_KEPT = 256  # a process may commonly have 1,024 files open


class _OpenLog:
    """Keeps a log open, since a rank goes on writing to one that has been renamed or deleted."""

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor)
        self.inode = os.fstat(descriptor).st_ino

    @property
    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def read(self, start: int, most: int) -> bytes:
        return os.pread(self.descriptor, min(most, max(0, self.size - start)), start)


_followed: "weakref.WeakValueDictionary[Path, _OpenLog]" = weakref.WeakValueDictionary()


def _open(path: Path) -> _OpenLog | None:
    """Opens the log afresh, which is what makes NFS look for new data."""
    try:
        return _OpenLog(os.open(path, os.O_RDONLY))
    except OSError:
        return None


def read_range(path: Path, start: int, most: int) -> bytes:
    return log.read(start, most) if (log := _open(path)) else b""


def read_end(path: Path, most: int, not_before: int = 0) -> bytes:
    try:
        log = _open(path)
        if not (log := log if log and log.size else _followed.get(path)):
            return b""
        # A log that is shorter than it was has been emptied since.
        return log.read(max(not_before if not_before <= log.size else 0, log.size - most), most)
    except OSError:
        return b""


def start_of_last_lines(path: Path, count: int) -> int:
    try:
        size = path.stat().st_size
    except OSError:
        return 0
    end = size - 1  # the last line's own newline does not start a line
    while count and end > 0:
        start = max(0, end - _BLOCK)
        block = read_range(path, start, end - start)
        if (found := block.count(b"\n")) >= count:
            return start + len(block.rsplit(b"\n", count)[0]) + 1
        count, end = count - found, start
    return 0 if count else size


def screen_lines(data: bytes) -> list[str]:
    """Lines as a terminal would leave them, a progress bar at its last state, and safe to print."""
    lines = data.removesuffix(b"\n").split(b"\n") if data else []
    shown = (line.rstrip(b"\r").rpartition(b"\r")[2][: limits.LOG_LINE_BYTES] for line in lines)
    return [hiding.clean(printable(line.decode(errors="replace"))) for line in shown]


class Follower:
    """Gives what has been added to a file since it was last asked, also if it is emptied, rotated or deleted."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path, self.offset = path, offset
        self._partial = self._last = b""
        self._kept: _OpenLog | None = None

    def read(self, most: int = 1 << 18) -> bytes:
        if not most:
            return b""
        log, kept = _open(self.path), self._kept
        if kept and not (log and log.inode == kept.inode):
            with passed_over(OSError):  # NFS forgets a file that another host has deleted
                if data := self._read_from(kept, most):
                    return data
            if not (log and log.size):
                return b""
            self._kept = None
        if not log:
            return b""
        if not self._kept and (self.path in _followed or len(_followed) < _MOST_KEPT):
            self._kept = log
        if self._kept:
            _followed[self.path] = self._kept
        return self._read_from(log, most)

    def _read_from(self, log: _OpenLog, most: int) -> bytes:
        # An emptied log may have grown past our place again, so the last bytes must still be where they were.
        overlap = len(self._last)
        data = log.read(self.offset - overlap, most + overlap)
        if data.startswith(self._last) and (data or self.offset <= log.size):
            data = data[overlap:]
        else:
            self.offset, self._partial, self._last = 0, b"", b""
            data = log.read(0, most)
        self.offset += len(data)
        self._last = (self._last + data[-_OVERLAP:])[-_OVERLAP:]
        return data

    def whole_lines(self, data: bytes, *, final: bool = False, ends: bytes = b"\n") -> bytes:
        """Returns `data` up to its last line end. The rest is held for the next call, unless it is too long."""
        data = self._partial + data
        cut = max(data.rfind(end) for end in ends) + 1
        cut = len(data) if final or len(data) - cut > limits.LOG_LINE_BYTES else cut
        self._partial = data[cut:]
        return data[:cut]

    @property
    def line_start(self) -> int:
        """The offset of what `whole_lines` is holding back."""
        return self.offset - len(self._partial)


def progress_lines(follower: Follower, data: bytes, *, final: bool) -> bytes:
    """Returns the whole lines so far, given what the follower has just read. `final`: the log will not grow."""
    # tqdm ends a line only when it draws the next, but the `]` shows that it is whole.
    bar_is_whole = data.rstrip(b" ").endswith(b"]") and b"\r" in data[data.rfind(b"\n") + 1 :]
    return follower.whole_lines(data, final=bar_is_whole or (final and not data), ends=b"\r\n")
