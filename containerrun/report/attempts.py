"""When each attempt ran, and how many GPUs it held."""

import time
from dataclasses import dataclass, field

from containerrun.record import events
from containerrun.record.events import seconds_of
from containerrun.record.history import AttemptRecord
from containerrun.record.states import Failure, State
from containerrun.status.model import Status


@dataclass
class AttemptSpan:
    number: int
    cause: str
    start: float
    end: float
    state: State = State.LOST
    failure: Failure | None = None
    gpus: dict[int, int] = field(default_factory=dict)
    """How many it held on each node."""
    is_over: bool = False
    """Whether the record shows its end."""

    @property
    def seconds(self) -> float:
        return max(0.0, self.end - self.start)


def _span(record: AttemptRecord) -> AttemptSpan:
    started = record.started
    span = AttemptSpan(started.number, started.cause, started.seconds, started.seconds)
    for event in record.later:
        if isinstance(event, events.GpusTaken):
            span.gpus[event.node] = len(event.uuids)
            continue
        span.end = seconds_of(event.at) if isinstance(event, events.RunEnded) and event.at else event.seconds
        if isinstance(event, events.Ending):
            span.state, span.failure = event.outcome
        elif isinstance(event, events.Requeued):
            span.state = State.REQUEUED
        is_retried = isinstance(event, events.AttemptEnded) and event.retry_in is not None
        if is_retried or isinstance(event, events.RunEnded | events.Requeued):
            span.is_over = True
            break
    return span


def running_seconds(attempts: list[AttemptSpan]) -> float:
    return round(sum(attempt.seconds for attempt in attempts), 3)


def gpu_hours(attempts: list[AttemptSpan]) -> float:
    return round(sum(attempt.seconds * sum(attempt.gpus.values()) for attempt in attempts) / 3600, 8)


def read_attempts(status: Status) -> list[AttemptSpan]:
    records = status.history.attempts
    spans = list(map(_span, records))
    # Once another driver has come, the status is no longer about the last attempt.
    is_current = records and records[-1].later == status.history.since(events.AttemptStarted)
    if is_current and not spans[-1].is_over and status.state != State.QUEUED:
        last = spans[-1]
        last.state, last.failure = status.outcome
        last.end = seconds_of(status.ended_at) if status.ended_at else time.time() if status.is_live else last.end
    return spans
