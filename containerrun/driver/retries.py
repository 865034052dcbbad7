"""Counts the retries that a run has used."""

from containerrun.record import events
from containerrun.record.history import History


def retries_used(history: History) -> int:
    """Count them since the run last got further: a new checkpoint, a finished stage, or a resume."""
    used = 0
    for event in history.events:
        match event:
            case events.Resumed() | events.CheckpointSaved(further=True) | events.StageEnded(succeeded=True):
                used = 0
            case events.AttemptEnded() if event.retry_in is not None:
                used += 1
    return used
