"""Reading logs of any size and any bytes, without reading more than is needed."""

import os
from pathlib import Path

from containerrun import limits
from containerrun.text import printable

_BLOCK = 1 << 16


def read_range(path: Path, start: int, most: int) -> bytes:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return b""
    try:
        return os.pread(descriptor, min(most, max(0, os.fstat(descriptor).st_size - start)), start)
    finally:
        os.close(descriptor)


def read_end(path: Path, most: int, not_before: int = 0) -> bytes:
    try:
        return read_range(path, max(not_before, path.stat().st_size - most), most)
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
    return [printable(line.decode(errors="replace")) for line in shown]


class Follower:
    """Gives what has been added to a file since it was last asked."""

    def __init__(self, path: Path, offset: int = 0) -> None:
        self.path, self.offset = path, offset
        self._partial = b""

    def read(self, most: int = 1 << 18) -> bytes:
        data = read_range(self.path, self.offset, most)
        self.offset += len(data)
        return data

    def whole_lines(self, data: bytes, *, final: bool = False, ends: bytes = b"\n") -> bytes:
        """`data` up to its last line end. The rest is held for the next call, unless it is too long."""
        data = self._partial + data
        cut = max(data.rfind(end) for end in ends) + 1
        cut = len(data) if final or len(data) - cut > limits.LOG_LINE_BYTES else cut
        self._partial = data[cut:]
        return data[:cut]
