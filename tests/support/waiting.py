"""Waiting on conditions."""

import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")

# Generous, as it only bounds a failing test: nothing here asserts speed.
PATIENCE_S = 120.0


def wait_until(
    condition: Callable[[], T], what: str | Callable[[], str] = "a condition", timeout_s: float = PATIENCE_S
) -> T:
    """Return the first true value of `condition`. A file that is not there yet counts as false."""
    __tracebackhide__ = True
    deadline = time.monotonic() + timeout_s
    pause = 0.02
    while True:
        try:
            if value := condition():
                return value
        except FileNotFoundError:
            pass
        if time.monotonic() > deadline:
            raise AssertionError(f"waited {timeout_s:g} s for {what() if callable(what) else what}")
        time.sleep(pause)
        pause = min(pause * 1.5, 0.5)
