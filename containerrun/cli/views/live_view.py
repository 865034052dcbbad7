"""Shows a run on a terminal as one frame that is redrawn in place, with what happens printed above it."""

import math
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from rich.console import Console
from rich.text import Text

from containerrun.cli import keyboard
from containerrun.cli.messages import Messages
from containerrun.cli.views.live_frame import TO_ASCII, Frame
from containerrun.cli.views.plain_view import EventView
from containerrun.cli.views.sweep_table import StyledLine
from containerrun.status.model import Status

_FRAME_SECONDS = 0.24
Draw = Callable[[int, int], list[Text]]
"""The lines for a width and a height."""


class LiveView(EventView):
    """Redraws a frame in place. Not with rich's Live, whose hidden cursor would stay hidden after Ctrl-Z or a kill."""

    def __init__(self, messages: Messages, seen: int) -> None:
        super().__init__(messages, seen)
        plain = bool(os.environ.get("NO_COLOR"))
        self._console = Console(stderr=True, color_system=None if plain else "standard", force_terminal=True)
        self._ascii = not sys.stderr.encoding.lower().startswith("utf")
        self._keys: ExitStack | None = None
        self._lengths: list[int] = []
        """Of the lines on the screen. The cursor is at the start of the line below them."""
        self._drawn, self._drawn_at = "", -math.inf
        self._was_suspended = False
        signal.signal(signal.SIGCONT, lambda *_: setattr(self, "_was_suspended", True))

    @staticmethod
    def _size() -> tuple[int, int]:
        with suppress(OSError):
            columns, lines = os.get_terminal_size(2)
            return columns or 80, lines or 24
        return 80, 24

    def _to_top(self) -> str:
        # A window that was made narrower has wrapped the lines.
        rows = sum(math.ceil(length / self._size()[0]) or 1 for length in self._lengths)
        return f"\r\x1b[{rows}A" if rows else "\r"

    def _write(self, text: str) -> None:
        with suppress(OSError):  # the terminal may have been closed
            sys.stderr.write(text)
            sys.stderr.flush()

    def _erase(self) -> None:
        erase = self._to_top() + "\x1b[J" if self._lengths else ""
        self._lengths, self._drawn, self._drawn_at = [], "", -math.inf
        self._write(erase)

    def _render(self, line: Text) -> str:
        with self._console.capture() as captured:
            self._console.print(line, end="", soft_wrap=True)
        return captured.get().translate(TO_ASCII) if self._ascii else captured.get()

    def _draw(self, draw: Draw) -> None:
        columns, rows = self._size()
        # Not the last column, where terminals differ on when a line wraps.
        width = max(2, columns - 1)
        lines = draw(width, max(1, rows - 1))
        for line in lines:
            line.truncate(width, overflow="ellipsis")
        frame = "".join(f"{self._render(line)}\x1b[K\n" for line in lines)
        if frame != self._drawn:
            top, self._lengths = self._to_top(), [line.cell_len for line in lines]
            self._write(f"{top}{frame}\x1b[J")
        self._drawn, self._drawn_at = frame, time.monotonic()

    def show(self, status: Status) -> None:
        def draw(width: int, height: int) -> list[Text]:
            return Frame(status, width, height).lines("Ctrl-C: stop or detach")

        self._present(self.news(status), draw, is_last=not status.is_live)

    def show_table(self, rows: Callable[[int], list[StyledLine]]) -> None:
        """Draw the lines that `rows` gives for the terminal's height."""
        self._present([], lambda _, height: [Text(line.text, line.style) for line in rows(height)])

    def _present(self, news: list[str], draw: Draw, *, is_last: bool = False) -> None:
        ours = not keyboard.in_background()
        if self._was_suspended or not ours:
            # After Ctrl-Z, what is above the cursor is the shell's and must not be drawn over.
            self._was_suspended, self._lengths = False, []
            self.pause()
        if ours and not self._keys:
            # An echoed Enter would move the frame.
            self._keys = ExitStack()
            self._keys.enter_context(keyboard.unechoed(2))
        for text in news:
            self._erase()
            self._messages.say(text)
        if ours and (is_last or time.monotonic() - self._drawn_at >= _FRAME_SECONDS):
            self._draw(draw)
        if is_last:
            self._lengths = []  # the last frame stays

    def pause(self) -> None:
        self._erase()
        keys, self._keys = self._keys, None
        if keys:
            keys.close()
