"""Tells a reader on any host whether a run's driver is alive. A clock may save a wait, but never proves death.

The file is rewritten in place and opened for each look: NFS may hide a new name, a rename or a new time for a minute.
"""

import math
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from containerrun.record import events
from containerrun.record.history import History
from containerrun.record.layout import RunDir

SECONDS = 1
SILENT_SECONDS = 30
_WATCH_SECONDS = 4
_LATE_SECONDS = 3
_LONGEST_STEP_SECONDS = 2
_LOOK_SECONDS = 0.1


class Beat(NamedTuple):
    """One reading of a heartbeat file. Only a difference between two of them proves life."""

    text: str = ""

    @property
    def exists(self) -> bool:
        return bool(self.text)

    @property
    def age(self) -> float:
        """Estimate the seconds since it was written. That is too high where the writer's clock and ours differ."""
        try:
            return abs(time.time() - float(self.text))
        except ValueError:
            return math.inf


def write(path: Path, text: str = "") -> None:
    """Overwrite the file with the text, or else the time. The width is fixed, so a full disk has room for it."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as file:
        file.write(os.fsencode(text or f"{time.time():.3f}").ljust(20) + b"\n")


def read(path: Path) -> Beat:
    with suppress(OSError), path.open("rb") as file:
        return Beat(os.fsdecode(file.read()).strip())
    return Beat()


class Silence:
    """Measures how long something has been seen not to change.

    Time in which we could not look does not count: what held us up, a file server or a suspended job, held up the
    writer too.
    """

    def __init__(self) -> None:
        self.seconds = 0.0
        self._seen: object = None
        self._looked_at = time.monotonic()

    def look(self, seen: object) -> bool:
        """Note what is seen now, and return whether it has changed since an earlier look."""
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


def beat(run: RunDir) -> None:
    write(run.heartbeat)


def age(run: RunDir) -> float:
    """Estimate the seconds since the last beat, or before the first, since `up` last wrote. Clocks may differ."""
    if (reading := read(run.heartbeat)).text:
        return reading.age
    files = (run.events, run.heartbeat, run.plan_file)
    return time.time() - max(path.stat().st_mtime for path in files if path.exists())


def is_beating(run: RunDir, history: History) -> bool:
    """Tell whether the heartbeat is fresh or changing. It takes a few seconds to say no, the first time."""
    if age(run) < SILENT_SECONDS:
        return True
    if not read(run.heartbeat).text:
        return False
    # The beat may be an earlier driver's, while `up --resume` starts the next.
    if history.events and abs(time.time() - history.events[-1].seconds) < SILENT_SECONDS:
        return True
    return changes(run.heartbeat, _WATCH_SECONDS)


def driver_is_alive(run: RunDir, history: History) -> bool:
    """Tell whether the run has a live driver. One that is frozen on this machine counts: it may go on at any time."""
    if not (driver := history.driver):
        return False
    return driver.is_alive if driver.is_local else is_beating(run, history)


def driver_is_frozen(run: RunDir, history: History) -> bool:
    """Tell whether the driver is on this machine and is suspended: by a signal, a debugger or a frozen cgroup."""
    driver, started = history.driver, history.last(events.DriverStarted)
    if not (driver and started and started.process == driver and driver.is_alive) or age(run) < _LATE_SECONDS:
        return False
    # One that cannot write its heartbeat still takes turns on the CPU.
    return not changes(run.heartbeat, 2 * SECONDS, driver.cpu_turns) and driver.is_alive
