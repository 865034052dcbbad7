"""Records when each step was seen, for goodput, since the ranks' logs have no times."""

import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from containerrun.log import passed_over
from containerrun.record.layout import RunDir, text_of

PAUSE_SECONDS = 1.0
"""A shorter pause cannot be told from the driver's own rhythm."""
_THINNING = 200


class Mark(NamedTuple):
    """A line of the file."""

    time: float
    attempt: int
    stage: str
    step: int
    """Counted on, where the log starts again with each epoch."""
    lowest: int
    """The first step that this attempt printed."""
    stride: int
    """The steps between two of its lines, or 0 until that is known."""
    wraps: int
    """How often the log has started again."""


class StepLog:
    """Keeps a mark for each two-hundredth of the time so far, and one on either side of every pause."""

    def __init__(self, run: RunDir, attempt: int, stage: str) -> None:
        self._file, self._attempt, self._stage = run.steps, attempt, stage
        self._began = self._looked_at = time.time()
        self._last: Mark | None = None
        self._written: Mark | None = None
        self._before = self._wraps = 0
        self._usual_gap = 0.0
        self._is_counted = False

    def note(self, step: int | None, lowest: int | None, stride: int, log: Path, is_counted: bool = False) -> None:
        if is_counted and not self._is_counted:  # what the log counted before the first step was something else
            self._last, self._before, self._wraps, self._is_counted = None, 0, 0, True
        earliest, self._looked_at = self._looked_at, time.time()
        last, when = self._last, self._looked_at
        if not step or (last and self._before + step == last.step):
            return
        with suppress(OSError):  # closer to the truth than our look, unless it is another machine's clock
            when = written if earliest <= (written := log.stat().st_mtime) < when else when
        if last and self._before + step < last.step:
            self._before, self._wraps = last.step, self._wraps + 1
        lowest = last.lowest if last else lowest or step
        mark = Mark(round(when, 3), self._attempt, self._stage, self._before + step, lowest, stride, self._wraps)
        gap = when - last.time if last else 0
        is_pause = gap > 2 * self._usual_gap + PAUSE_SECONDS / 2
        self._usual_gap += (min(gap, 2 * self._usual_gap + 1) - self._usual_gap) / 4
        if is_pause:
            self.flush()
        self._last = mark
        if is_pause or not self._written or when - self._written.time > (when - self._began) / _THINNING:
            self.flush()

    def flush(self) -> None:
        if self._last and self._last != self._written:
            self._written = self._last
            with passed_over(OSError), self._file.open("a") as file:
                file.write("\t".join(map(str, self._last)) + "\n")


def read_marks(run: RunDir) -> dict[tuple[int, str], list[Mark]]:
    """Read the marks, by attempt and stage. A torn line is skipped."""
    marks: dict[tuple[int, str], list[Mark]] = {}
    for line in text_of(run.steps).split("\n")[:-1]:
        with suppress(ValueError, TypeError):
            when, attempt, stage, *numbers = line.split("\t")
            mark = Mark(float(when), int(attempt), stage, *map(int, numbers))
            marks.setdefault((mark.attempt, stage), []).append(mark)
    return marks
