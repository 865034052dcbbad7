"""When each attempt ran, and how many GPUs it held."""

import time
from dataclasses import dataclass, field

from containerrun.record.events import seconds_of
from containerrun.record.history import Failure
from containerrun.status.model import Status

# What the next driver, or a later command, writes: it does not show that the attempt was still running.
_AFTERWARDS = ("resumed", "submitted", "driver")


@dataclass
class AttemptSpan:
    number: int
    cause: str
    start: float
    end: float
    state: str = "lost"
    failure: Failure | None = None
    gpus: dict[int, int] = field(default_factory=dict)
    """How many it held on each node."""

    @property
    def seconds(self) -> float:
        return max(0.0, self.end - self.start)


def read_attempts(status: Status) -> list[AttemptSpan]:
    attempts: list[AttemptSpan] = []
    current: AttemptSpan | None = None
    for event in status.history.events:
        kind, moment = event["event"], seconds_of(event.get("at") or event["time"])
        if kind == "attempt":
            attempts.append(current := AttemptSpan(event["number"], event["cause"], moment, moment))
        elif not current or kind in _AFTERWARDS:
            current = None
        elif kind == "gpus":
            current.gpus[event["node"]] = len(event["uuids"])
        else:
            current.end = moment
            if kind in ("attempt_ended", "ended"):
                current.state, current.failure = event["state"], Failure.load(event.get("failure"))
            elif kind == "requeued":
                current.state = "requeued"
            if kind in ("ended", "requeued") or "retry_in" in event:
                current = None
    if current and status.state != "queued":
        current.state, current.failure = status.state, status.failure
        current.end = seconds_of(status.ended_at) if status.ended_at else time.time() if status.is_live else current.end
    return attempts
