"""Keeps when each rank last showed a sign of life, and how fast the steps go. Nothing else times a running stage."""

import time
from collections import deque
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import msgspec

from containerrun.record.history import History
from containerrun.record.layout import RunDir, text_of

_HELD_UP_SECONDS = 5
_PACE_READINGS, _MUCH_SLOWER, _SLOW_SECONDS = 15, 1.8, 10


@dataclass
class Activity:
    """When one rank last printed anything, and when it last made progress, by its stage's clock."""

    printed_at: float = 0.0
    progress_at: float = 0.0
    step: int = 0


class Pace:
    """Measures the seconds a step takes, as a median: an evaluation or a save is only one reading of several."""

    def __init__(self) -> None:
        self._last: tuple[float, int] | None = None
        self._recent: deque[float] = deque(maxlen=_PACE_READINGS)
        self._history: deque[float] = deque(maxlen=40 * _PACE_READINGS)
        self._slow_since: float | None = None

    def add(self, now: float, step: int) -> tuple[float, float] | None:
        """Return the usual pace and the present one, once that has been much slower for a while."""
        last = self._last
        if last and step == last[1]:
            return None
        self._last = now, step
        if not last or step < last[1]:
            return None
        self._recent.append((now - last[0]) / (step - last[1]))
        present = median(self._recent)
        if len(self._history) < _PACE_READINGS or present < _MUCH_SLOWER * median(self._history):
            self._history.append(self._recent[-1])
            self._slow_since = None
            return None
        self._slow_since = self._slow_since or now
        return (median(self._history), present) if now - self._slow_since >= _SLOW_SECONDS else None


class StageActivity:
    """Holds the activity of a stage's ranks. A stage is as active as its most active rank: llm.c's others are silent.

    Its clock starts at 0, and counts only the time in which the driver was watching. Whatever held the driver up, a
    file server or a suspended job, may have held up the ranks.
    """

    def __init__(self, ranks: Iterable[int]) -> None:
        self.ranks = {rank: Activity() for rank in ranks}
        self.now = self.moved_at = 0.0
        self.longest_pause = 0.0
        """Between two signs of progress, since the first step."""
        self.has_stepped = False
        self.slowdown: tuple[float, float] | None = None
        """The usual seconds a step and the present ones, from when steps first became much slower."""
        self._pace, self._ticked_at = Pace(), time.monotonic()

    def tick(self, monotonic: float) -> None:
        passed, self._ticked_at = monotonic - self._ticked_at, monotonic
        if 0 < passed <= _HELD_UP_SECONDS:
            self.now += passed

    def note_movement(self) -> None:
        """Note that the ranks have got on, though not by a step. Output alone is not that: it may be a logger's."""
        self.moved_at = self.now

    def note_output(self, rank: int) -> None:
        self.ranks[rank].printed_at = self.now

    def note_progress(self, rank: int, step: int | None, *, is_counted: bool = False) -> None:
        """Note a sign of progress. `step` is the stage's, or None if training has yet to begin.

        `is_counted`: the rank's optimizer has stepped, though the script may not have named that step.
        """
        is_repeat = step and step == self.ranks[rank].step and not is_counted  # a logger may repeat a line for ever
        if step is None or is_repeat:
            return
        if self.has_stepped:  # start-up says nothing of the steps' pace
            self.longest_pause = max(self.longest_pause, self.now - self.progress_at)
        self.ranks[rank].progress_at = self.moved_at = self.now
        self.ranks[rank].step, self.has_stepped = step, True
        if step and not self.slowdown:
            self.slowdown = self._pace.add(self.now, step)

    @property
    def printed_at(self) -> float:
        return max((rank.printed_at for rank in self.ranks.values()), default=0.0)

    @property
    def progress_at(self) -> float:
        return max((rank.progress_at for rank in self.ranks.values()), default=0.0)

    @property
    def silent_seconds(self) -> float:
        return self.now - self.printed_at

    @property
    def still_seconds(self) -> float:
        return self.now - self.moved_at


def recorded_activity(run: RunDir, history: History) -> StageActivity | None:
    """Rebuild the running ranks' activity for a reader that has not watched, from when their logs were written."""
    logs = [run.rank_log(stage, rank) for stage in history.active for rank in history.stages[stage].offsets]
    times = [log.stat().st_mtime for log in logs if log.exists()]
    activity = StageActivity([])
    activity.now = time.time()
    activity.ranks = {number: Activity(min(written, activity.now)) for number, written in enumerate(times)}
    return activity if times else None


class Stalled(msgspec.Struct, frozen=True):
    """Says which idle rank the others wait for. With no rank, they all wait for each other."""

    rank: int | None
    where: str | None
    since: str

    @property
    def text(self) -> str:
        who = "each other" if self.rank is None else f"rank {self.rank}, which is idle"
        return f"stalled: the ranks wait for {who}" + (f" at {self.where}" if self.where else "")


def stalled_file(run: RunDir, attempt: int, stage: str) -> Path:
    return run.task(attempt, stage, 0).path.with_name("stalled.json")


def read_stalled(run: RunDir, history: History) -> Stalled | None:
    for stage in history.active:
        with suppress(msgspec.DecodeError):
            return msgspec.json.decode(text_of(stalled_file(run, history.attempt, stage)), type=Stalled)
    return None
