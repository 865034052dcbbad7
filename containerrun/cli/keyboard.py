"""Tells whether the terminal is ours, keeps typed keys off the screen, and asks for one key."""

import os
import sys
import termios
from collections.abc import Iterator
from contextlib import contextmanager, suppress


def can_draw() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown", "")


def in_background(descriptor: int = 2) -> bool:
    """Say whether the shell has given the terminal to another job, as after `&` or `bg`."""
    try:
        return os.tcgetpgrp(descriptor) != os.getpgrp()
    except OSError:
        return False  # not our controlling terminal, so there is no job control


@contextmanager
def unechoed(descriptor: int) -> Iterator[None]:
    """Have keys arrive one at a time, without being shown; Ctrl-C still works. Those left unread are dropped."""
    before = None
    try:
        with suppress(termios.error):
            before, modes = termios.tcgetattr(descriptor), termios.tcgetattr(descriptor)
            modes[3] &= ~(termios.ECHO | termios.ICANON)
            modes[6][termios.VMIN], modes[6][termios.VTIME] = 1, 0
            termios.tcsetattr(descriptor, termios.TCSANOW, modes)
        yield
    finally:
        if before and not in_background(descriptor):
            with suppress(termios.error):
                termios.tcsetattr(descriptor, termios.TCSANOW, before)
                termios.tcflush(descriptor, termios.TCIFLUSH)


def ask(question: str, keys: str) -> str:
    """Wait for one of the keys and return it. It is empty after Ctrl-C or Ctrl-D, or if the terminal has gone."""
    answer = ""
    with suppress(OSError, KeyboardInterrupt), unechoed(0):
        try:
            os.write(2, question.encode())
            while not answer and (key := os.read(0, 1)) not in (b"", b"\x04"):
                answer = key.decode().lower() if key.lower() in keys.encode() else ""
        finally:
            os.write(2, f"{answer}\n".encode())
    return answer
