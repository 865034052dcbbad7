"""Sums up a log's losses, throughput and named metrics, in a form that can be stored and carried on with."""

import json
import math
import time
import zlib
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from containerrun.config.objective import Objective
from containerrun.logs.divergence import Divergence
from containerrun.logs.files import read_range
from containerrun.logs.lines import MOST_METRICS, Memory, Reading
from containerrun.logs.readings import Counted, Known, Readings

_CHECKED_BYTES = 256
_MOST_POINTS = 800
_LARGEST = 1e30  # sums and axes stay finite, whatever a diverging run prints


def capped(metrics: dict[str, float], wanted: str) -> dict[str, float]:
    """Keeps the first so many metrics, and the objective however late it came."""
    if len(metrics) <= MOST_METRICS:
        return metrics
    spared = wanted and Objective(wanted).among(metrics)
    return {name: value for at, (name, value) in enumerate(metrics.items()) if at < MOST_METRICS or name == spared}


class Point(NamedTuple):
    x: float
    mean: float
    low: float
    high: float


class _Bin(msgspec.Struct, array_like=True, gc=False):
    count: int
    x_sum: float
    y_sum: float
    low: float
    high: float

    def add(self, count: int, x_sum: float, y_sum: float, low: float, high: float) -> None:
        self.count += count
        self.x_sum += x_sum
        self.y_sum += y_sum
        if low < self.low:
            self.low = low
        if high > self.high:
            self.high = high


@dataclass
class Series:
    """Keeps a curve of any length in bounded memory.

    Values fall into bins of equal width, which doubles when there are too many. A bin keeps its extremes.
    """

    width: float = 1
    bins: dict[int, _Bin] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.bins)

    def add(self, x: float, y: float) -> None:
        """A value that is not finite is left out."""
        if not abs(y) <= _LARGEST:
            if not math.isfinite(y):
                return
            y = math.copysign(_LARGEST, y)
        if found := self.bins.get(key := int(x // self.width)):
            found.add(1, x, y, y, y)
            return
        self.bins[key] = _Bin(1, x, y, y, y)
        while len(self.bins) > _MOST_POINTS:
            old, self.bins = self.bins, {}
            self.width *= 2
            for key, bin_ in old.items():
                if (wider := self.bins.setdefault(key // 2, bin_)) is not bin_:
                    wider.add(bin_.count, bin_.x_sum, bin_.y_sum, bin_.low, bin_.high)

    def points(self) -> list[Point]:
        bins = (self.bins[key] for key in sorted(self.bins))
        return [Point(bin_.x_sum / bin_.count, bin_.y_sum / bin_.count, bin_.low, bin_.high) for bin_ in bins]


class Loss(NamedTuple):
    step: int
    value: float


@dataclass
class Losses:
    """Keeps one kind of loss. Only `last` may be NaN or infinite."""

    series: Series = field(default_factory=Series)
    first: Loss | None = None
    last: Loss | None = None
    lowest: Loss | None = None

    def add(self, step: int, value: float) -> None:
        self.last = Loss(step, value)
        if math.isfinite(value):
            self.series.add(step, value)
            if not self.lowest or value < self.lowest.value:
                self.first, self.lowest = self.first or self.last, self.last


@dataclass
class Stretch:
    """Holds a stage's progress in one attempt."""

    attempt: int
    train: Losses = field(default_factory=Losses)
    val: Losses = field(default_factory=Losses)
    rate: Series = field(default_factory=Series)
    metrics: dict[str, Series] = field(default_factory=dict)
    last_metrics: dict[str, float] = field(default_factory=dict)
    rate_count: int = 0
    token_seconds: float = 0
    """The sum of 1 / rate: a slow step lasts longer, and so must count for more."""
    first_step: int | None = None
    step: int | None = None
    total: int | None = None
    divergence: Divergence = field(default_factory=Divergence)
    has_ended: bool = True
    wanted: str = ""

    def record(self, step: int, reading: Reading) -> None:
        _, _, loss, val_loss, rate, metrics = reading
        if loss is not None:
            self.train.add(step, loss)
        # A bar shows the latest validation loss again at every step.
        if val_loss is not None and not (loss is not None and self.val.last and self.val.last.value == val_loss):
            self.val.add(step, val_loss)
        if rate:  # llm.c's first line says 0
            self.rate_count, self.token_seconds = self.rate_count + 1, self.token_seconds + 1 / rate
            self.rate.add(step, rate)
        if metrics:
            self.last_metrics = capped(self.last_metrics | metrics, self.wanted)
            for name, value in metrics.items():
                if name in self.metrics:
                    self.metrics[name].add(step, value)
                elif name in self.last_metrics:
                    self.metrics.setdefault(name, Series()).add(step, value)
        self.divergence.add(reading, step)


@dataclass
class _Counter:
    """Gives each reading its step. Steps that start again, as a bar for each epoch does, are counted on."""

    stretch: Stretch
    printed: int | None = None
    before: int = 0
    held: list[Reading] = field(default_factory=list)
    is_counted: bool = False

    def _add_counted(self, reading: Counted) -> None:
        stretch, step = self.stretch, reading.step or 0
        if not self.is_counted:  # what the log counted before the first step was something else
            self.is_counted, self.printed, self.before = True, None, 0
        if reading.is_count:
            if step < (self.printed or 0) and stretch.train.last:  # another process has begun
                self.before += self.printed or 0
            self.printed, stretch.step, stretch.total = step, self.before + step, reading.total
        self._record(self.before + step, reading)

    def add(self, reading: Reading) -> None:
        if isinstance(reading, Counted):
            self._add_counted(reading)
            return
        stretch = self.stretch
        has_loss = stretch.train.last is not None
        if reading.loss is None and has_loss and reading.is_aside(stretch.total):
            return
        if reading.step is not None and (reading.loss is not None or reading.is_training):
            if self.printed is not None and reading.step < self.printed and has_loss:
                self.before += self.printed
            self.printed = reading.step
            stretch.step = self.before + reading.step
            stretch.total = reading.total or (stretch.total if has_loss else None)
        elif reading.step is None and self.printed is None and reading.loss is not None:
            stretch.step = (stretch.step or 0) + 1  # no steps are printed, so the losses are counted
        stretch.total = stretch.total or reading.total
        step = stretch.step if reading.step is None else self.before + reading.step
        if step is None:
            # llm.c validates before it names a step.
            if reading.val_loss is not None or reading.metrics:
                self.held = [*self.held[-MOST_METRICS:], reading]
            return
        self._record(step, reading)

    def _record(self, step: int, reading: Reading) -> None:
        stretch = self.stretch
        while self.held:
            stretch.record(max(0, step - 1), self.held.pop(0))
        if reading.loss is not None and not stretch.train.last:
            stretch.first_step = step
        stretch.record(step, reading)

    def finish(self) -> None:
        for reading in self.held:
            self.stretch.record(0, reading)
        if self.before:
            self.stretch.total = None  # it was one epoch's


class _Stored(msgspec.Struct):
    """It holds none of the log's text, apart from the names of metrics."""

    start: int
    offset: int
    checksum: int
    memory: Memory
    counter: _Counter
    known: Known = msgspec.field(default_factory=Known)


class MetricsReader:
    """Sums up one attempt's readings, from their start, or from where the `stored` reader had got to."""

    def __init__(self, attempt: int, readings: Readings, stored: str = "", into: Stretch | None = None) -> None:
        self._readings, self._parser, self._log = readings, readings.parser, readings.log.path
        self._counter, self._start = _Counter(into or Stretch(attempt, wanted=self._parser.wanted)), readings.log.offset
        try:
            found = msgspec.convert(json.loads(stored), _Stored, str_keys=True)
        except (ValueError, RecursionError, msgspec.ValidationError):
            return
        if found.start == self._start and found.offset >= 0 and found.checksum == self._checksum(found.offset):
            self._counter = found.counter
            readings.go_on_from(found.offset, found.known)
            self._parser.recall(found.memory)

    def _checksum(self, offset: int) -> int:
        """Changes if the log is replaced, or is to be read in another way."""
        last_bytes = read_range(self._log, max(0, offset - _CHECKED_BYTES), min(offset, _CHECKED_BYTES))
        return zlib.crc32(
            ascii((self._parser.regex + self._parser.wanted, type(self._parser.reader).__name__, last_bytes)).encode()
        )

    def read(self, end: float = math.inf, seconds: float = math.inf) -> int:
        """Read up to that offset, for about so long at most. Returns how many bytes it read."""
        readings, deadline, count = self._readings, time.monotonic() + seconds, 0
        while True:
            self._add(readings.read(end))
            count += readings.new_bytes
            if not readings.is_behind or time.monotonic() > deadline:
                return count

    def _add(self, readings: list[Reading]) -> None:
        for reading in readings:
            self._counter.add(reading)

    @property
    def names(self) -> set[str]:
        """Lists the names of the metrics that `stored` would hold."""
        stretch = self._counter.stretch
        readings = filter(None, [*self._counter.held, stretch.divergence.first_bad, stretch.divergence.certain])
        return {*stretch.last_metrics, *(name for reading in readings for name in reading.metrics or ())}

    def stored(self) -> str:
        offset, known = self._readings.log_offset, self._readings.known
        stored = _Stored(self._start, offset, self._checksum(offset), self._parser.memory(), self._counter, known)
        return json.dumps(msgspec.to_builtins(stored), separators=(",", ":"))  # msgspec's own JSON has no NaN

    def finish(self, *, final: bool) -> Stretch:
        """Returns the sums, and ends the reading. `final`: the last line will not grow, so it counts too."""
        self._add(self._readings.read(self._readings.log.offset, final=final))
        self._counter.finish()
        return self._counter.stretch
