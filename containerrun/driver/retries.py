"""Counts the retries that a run has used, and chooses the pause before the next."""

import time

from containerrun.config.schema import Stage
from containerrun.record import events
from containerrun.record.history import History

_PAUSE_SECONDS = 10.0


def retries_used(history: History) -> int:
    """Count the retries since the run last got further."""
    return sum(map(events.announces_retry, history.since_headway()))


def _failed_at_once(stage: Stage, history: History) -> bool:
    """Tell whether the last attempt was short, and neither took a step nor saved."""
    began = history.attempts[-1].started
    since = history.events[history.events.index(began) :]
    if any(isinstance(event, events.CheckpointSaved) and event.further for event in since):
        return False
    ends = [event for event in history.of_kind(events.StageEnded) if event.stage == stage.name]
    before, now = [None, None, *((end.snapshot or {}).get("step") for end in ends)][-2:]
    if now and now != before and ends[-1] in since:
        return False
    return time.time() - began.seconds < _PAUSE_SECONDS


def pause_before_retry(stage: Stage, history: History) -> float:
    """Choose the pause. What fails at once, or again, may be meeting an outage that needs time to pass."""
    if stage.retry_delay is not None:
        return stage.retry_delay
    return _PAUSE_SECONDS if retries_used(history) or _failed_at_once(stage, history) else 0.0
