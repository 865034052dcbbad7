"""A curve of any length, kept in bounded memory."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from typing import NamedTuple

_MOST_POINTS = 800
_LARGEST = 1e30  # sums and axes stay finite, whatever a diverging run prints


class Point(NamedTuple):
    x: float
    mean: float
    low: float
    high: float


@dataclass(slots=True)
class _Bin:
    count: int = 0
    x_sum: float = 0
    y_sum: float = 0
    low: float = math.inf
    high: float = -math.inf

    def add(self, count: int, x_sum: float, y_sum: float, low: float, high: float) -> None:
        self.count += count
        self.x_sum += x_sum
        self.y_sum += y_sum
        if low < self.low:
            self.low = low
        if high > self.high:
            self.high = high


class Series:
    """Values fall into bins of equal width, which doubles when there are too many. A bin keeps its extremes."""

    def __init__(self, width: float = 1) -> None:
        self.width = width
        self._bins: dict[int, _Bin] = {}

    def __bool__(self) -> bool:
        return bool(self._bins)

    def add(self, x: float, y: float) -> None:
        """A value that is not finite is left out."""
        if not abs(y) <= _LARGEST:
            if not math.isfinite(y):
                return
            y = math.copysign(_LARGEST, y)
        if not (found := self._bins.get(key := int(x // self.width))):
            found = self._bins[key] = _Bin()
        found.add(1, x, y, y, y)
        while len(self._bins) > _MOST_POINTS:
            old, self._bins = self._bins, {}
            self.width *= 2
            for key, bin_ in old.items():
                self._bins.setdefault(key // 2, _Bin()).add(bin_.count, bin_.x_sum, bin_.y_sum, bin_.low, bin_.high)

    def extend(self, xs: list[int], ys: list[float]) -> None:
        """As `add` of each pair. `xs` are in order, and `ys` are finite."""
        start = 0
        while start < len(xs):
            self.add(xs[start], ys[start])  # which makes the bin, and may widen them all
            key = int(xs[start] // self.width)
            end = bisect_left(xs, (key + 1) * self.width, start + 1)
            if values := ys[start + 1 : end]:
                low, high = min(values), max(values)
                if max(-low, high) <= _LARGEST:
                    self._bins[key].add(len(values), sum(xs[start + 1 : end]), sum(values), low, high)
                else:
                    end = start + 1
            start = end

    def points(self) -> list[Point]:
        bins = (self._bins[key] for key in sorted(self._bins))
        return [Point(bin_.x_sum / bin_.count, bin_.y_sum / bin_.count, bin_.low, bin_.high) for bin_ in bins]
