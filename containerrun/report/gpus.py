"""Sums up a run's GPU samples.

Use is the share of time in which a kernel ran, and is not MFU. Energy is each card's mean power times the time that
its samples cover. The samples are of the whole card, and miss a peak that falls between two of them.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path

from containerrun.gpu import samples
from containerrun.gpu.samples import Sample
from containerrun.logs.files import Follower
from containerrun.logs.metrics import Series
from containerrun.record import events
from containerrun.record.events import seconds_of
from containerrun.report.goodput import AttemptSpan
from containerrun.status.model import Status

FIELDS = ("use", "memory", "power", "temperature")
IDLE_PERCENT = 5
MOST_LINES = 8
"""With more GPUs than this, only their mean is plotted."""
_ZONE_STEP = 900


@dataclass
class Tally:
    count: int = 0
    total: float = 0
    peak: float | None = None

    def add(self, value: float) -> None:
        self.count, self.total = self.count + 1, self.total + value
        self.peak = value if self.peak is None else max(self.peak, value)

    @property
    def mean(self) -> float | None:
        return self.total / self.count if self.count else None


@dataclass
class Card:
    node: int
    index: int
    name: str
    total_memory: float | None = None
    samples: int = 0
    idle_samples: int = 0
    seconds: float = 0
    """The time that its samples cover."""
    clock: float = -math.inf
    tallies: dict[str, Tally] = field(default_factory=lambda: {name: Tally() for name in FIELDS})
    series: dict[str, Series] = field(default_factory=dict)

    @property
    def energy_wh(self) -> float | None:
        power = self.tallies["power"].mean
        return None if power is None else power * self.seconds / 3600

    @property
    def idle_seconds(self) -> float | None:
        count = self.tallies["use"].count
        return self.seconds * self.idle_samples / count if count else None


@dataclass
class Usage:
    """Holds what the cards did. The series' x is seconds since the run started."""

    cards: list[Card]
    together: dict[str, Series]
    longest_gap: float
    """Samples further apart than this have a time between them in which nothing was sampled."""


def _samples(file: Path) -> Iterator[Sample]:
    follower = Follower(file)
    while data := follower.read():
        yield from samples.parse(follower.whole_lines(data))


def _zone(status: Status, node: int, first_clock: float) -> float:
    """Work out the zone of nvidia-smi's times: sampling began as the node's GPUs were taken, or a task started."""
    starts = [
        event
        for event in status.history.events
        if isinstance(event, events.GpusTaken | events.TaskStarted) and event.node == node
    ]
    for event in starts:
        difference = first_clock - event.seconds
        zone = round(difference / _ZONE_STEP) * _ZONE_STEP
        if abs(difference - zone) < 60 and abs(zone) <= 14 * 3600:
            return zone
    offset = datetime.fromisoformat(starts[0].time).utcoffset() if starts else None
    return offset.total_seconds() if offset else 0


def read_usage(status: Status, attempts: list[AttemptSpan]) -> Usage:
    run, interval = status.run, status.run.plan.config.metrics_interval
    started = seconds_of(status.history.started_at) if status.history.started_at else 0
    usage = Usage([], {name: Series(interval) for name in FIELDS}, 3 * interval + 5)
    for node in run.plan.nodes:
        cards: dict[int, Card] = {}
        origin = None
        for sample in _samples(run.gpu_metrics(node)):
            origin = started + _zone(status, node, sample.clock) if origin is None else origin
            if not (card := cards.get(sample.number)):
                card = cards[sample.number] = Card(node, sample.number, sample.name)
                if len(usage.cards) + len(cards) <= MOST_LINES:
                    card.series = {name: Series(interval) for name in FIELDS}
            gap, card.clock = sample.clock - card.clock, sample.clock
            card.seconds += gap if 0 <= gap <= usage.longest_gap else interval
            card.samples += 1
            card.idle_samples += sample.use is not None and sample.use < IDLE_PERCENT
            card.total_memory = sample.total_memory or card.total_memory
            for name in FIELDS:
                if (value := getattr(sample, name)) is None:
                    continue
                card.tallies[name].add(value)
                for series in (usage.together, card.series):
                    if series:
                        series[name].add(sample.clock - origin, value)
        held = sum(attempt.seconds * attempt.gpus.get(node, 0) for attempt in attempts)
        # An attempt's last sample stands for a whole interval, which the attempt did not last.
        if (covered := sum(card.seconds for card in cards.values())) > held:
            for card in cards.values():
                card.seconds *= held / covered
        usage.cards += [cards[index] for index in sorted(cards)]
    return usage
