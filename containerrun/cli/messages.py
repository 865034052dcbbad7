"""Prints messages and progress on stderr, and results on stdout, so that no text can steer the terminal."""

import json
import os
import sys
import time
from contextlib import suppress
from typing import Any

from containerrun.cli.keyboard import can_draw
from containerrun.text import printable

_CLEAR_LINE = "\r\x1b[K"


def result(text: str) -> None:
    print(printable(text))


def result_json(value: Any) -> None:
    print(json.dumps(value, indent=2))


def table(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )


class Messages:
    """Prints to stderr. If `quiet`, warnings are held back until something fails, and the rest is dropped."""

    def __init__(self, *, quiet: bool = False) -> None:
        self.quiet = quiet
        self._warnings: list[str] = []
        self._on_terminal = can_draw()
        self._topic, self._shown_at, self._line_is_open = "", 0.0, False
        self._began = time.monotonic()

    def _write(self, text: str) -> None:
        with suppress(OSError):  # the terminal may have been closed
            sys.stderr.write(_CLEAR_LINE * self._line_is_open + text)
            sys.stderr.flush()
        self._line_is_open = False

    def say(self, text: str) -> None:
        if not self.quiet:
            self._write(printable(text) + "\n")

    def warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.append(text)
            self.say(f"warning: {text}")

    @property
    def warnings(self) -> list[str]:
        return list(self._warnings)

    def speak_up(self) -> None:
        """Stop being quiet, as something has failed, and print the warnings that were held back."""
        self.clear()
        if self.quiet:
            self.quiet = False
            for text in self._warnings:
                self.say(f"warning: {text}")

    def clear(self) -> None:
        self._write("")

    def progress(self, text: str) -> None:
        """Redraw one line on a terminal. Elsewhere, print a line for each topic and then one now and then."""
        now, topic = time.monotonic(), " ".join(text.split()[:2])
        # A shard scan is usually over before anyone could read of it.
        if self.quiet or (topic.startswith("reading") and now - self._began < 0.5):
            return
        if topic == self._topic and now - self._shown_at < (0.1 if self._on_terminal else 10):
            return
        self._topic, self._shown_at = topic, now
        if self._on_terminal:
            columns = 0
            with suppress(OSError):
                columns = os.get_terminal_size(2).columns
            self._write(" ".join(printable(text).split())[: (columns or 80) - 1])
            self._line_is_open = True
        else:
            self.say(text)
