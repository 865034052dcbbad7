"""A file that a live process keeps rewriting, and how to read its silence with no clock that hosts must share.

It is rewritten in place and opened for each look: NFS may hide a new name, a renamed file or a new time for a minute.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

_LONGEST_STEP_SECONDS = 2
_LOOK_SECONDS = 0.1


class Beat(NamedTuple):
    """Only a difference between two of them proves life."""

    text: str = ""
    modified: float = 0
    """Earlier releases wrote no text, and only touched the file."""

    @property
    def exists(self) -> bool:
        return self != Beat()

    @property
    def age(self) -> float:
        """A hint: it is too high where the writer's clock and ours differ."""
        try:
            return abs(time.time() - (float(self.text) if self.text else self.modified))
        except ValueError:
            return math.inf


def write(path: Path, text: str = "") -> None:
    """With no text, the time: it differs each time, and its width is the same, so a full disk has room for it."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(os.fsencode(text or f"{time.time():.3f}").ljust(20) + b"\n")


def read(path: Path) -> Beat:
    with suppress(OSError), path.open("rb") as file:
        return Beat(os.fsdecode(file.read()).strip(), os.fstat(file.fileno()).st_mtime)
    return Beat()


class Silence:
    """How long something has been seen not to change.

    Time in which we could not look does not count: what held us up, a file server or a suspended job, held up the
    writer too.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._seen: object = None
        self._looked_at = time.monotonic()

    def look(self, seen: object) -> bool:
        """Returns whether it has changed since an earlier look."""
        before, self._looked_at = self._looked_at, time.monotonic()
        known, self._seen = self._seen, seen
        self.seconds = self.seconds + min(self._looked_at - before, _LONGEST_STEP_SECONDS) if seen == known else 0
        return known not in (None, seen)


_still: dict[Path, object] = {}


def changes(path: Path, seconds: float, also: Callable[[], object] = lambda: None) -> bool:
    """Watch the file, and `also`, until either changes or the time is up. What was found still is not watched again."""
    silence = Silence()
    while not silence.look(seen := (read(path), also())):
        if silence.seconds >= seconds or _still.get(path) == seen:
            _still[path] = seen
            return False
        time.sleep(_LOOK_SECONDS)
    return True
