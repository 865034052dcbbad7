"""What a user would see of a command in a pseudo-terminal."""

import re
import time

import pexpect
import pyte

from support.waiting import PATIENCE_S


class Screen:
    def __init__(self, child: pexpect.spawn) -> None:
        self.child, self.raw, self.ended = child, "", False
        child.delaybeforesend = None
        rows, columns = child.getwinsize()
        self.grid = pyte.Screen(columns, rows)
        self._stream = pyte.Stream(self.grid)

    @property
    def lines(self) -> list[str]:
        return [line.rstrip() for line in self.grid.display]

    @property
    def text(self) -> str:
        return "\n".join(self.lines)

    def _read(self) -> None:
        try:
            data = self.child.read_nonblocking(1 << 16, 0.2)
            self.raw += data
            self._stream.feed(data)
        except pexpect.TIMEOUT:
            pass
        except pexpect.EOF:
            self.ended = True

    def shows(self, *patterns: str) -> str:
        """Wait until all the regular expressions match at once, and return that screen."""
        __tracebackhide__ = True
        deadline = time.monotonic() + PATIENCE_S
        while missing := [pattern for pattern in patterns if not re.search(pattern, self.text, re.MULTILINE)]:
            assert not self.ended and time.monotonic() < deadline, f"{missing} never appeared:\n{self.text}"
            self._read()
        return self.text

    def exit_code(self) -> int:
        deadline = time.monotonic() + PATIENCE_S
        while not self.ended:
            assert time.monotonic() < deadline, f"it is still running:\n{self.text}"
            self._read()
        self.child.wait()
        return self.child.exitstatus if self.child.signalstatus is None else -self.child.signalstatus

    def resize(self, columns: int, rows: int) -> None:
        self.grid.resize(rows, columns)
        self.child.setwinsize(rows, columns)
