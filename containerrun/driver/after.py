"""Holds a run back until the run of its `--after` has succeeded, and takes that run's checkpoint."""

import time
from collections.abc import Callable

from containerrun.checkpoints.saves import saved_models
from containerrun.finish import finalize
from containerrun.record import event_log, events
from containerrun.record.after import awaited, label_of
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import STOPPED, Failure, Outcome, State, failed
from containerrun.status.model import Status
from containerrun.status.observer import Observer

_QUICKEST, _SLOWEST = 0.2, 5


def last_checkpoint(status: Status) -> str:
    """Return the run's last checkpoint or, where nothing says which files those are, the last model that it saved."""
    return status.checkpoint or next((file.path for file in reversed(saved_models(status.run))), "")


def _ending(other: RunDir, pause: Callable[[float], object]) -> Status | None:
    """Wait until the run has ended, or `pause` gives up. None if the run has been removed."""
    observer, began = Observer(), time.monotonic()
    while other.plan_file.exists():
        status = observer.status(other)
        if not status.is_live:
            if not status.history.outcome:  # it had no driver to record its checkpoint
                finalize.complete(status)
                status = observer.status(other)
            return status
        if pause(min(_SLOWEST, _QUICKEST + (time.monotonic() - began) / 20)):
            return status
    return None


def wait_for_other(run: RunDir, pause: Callable[[float], object]) -> Outcome | None:
    """Return the outcome of a run that is not to start. `pause` sleeps, and says whether to give up."""
    if not (other := awaited(run.plan, read_history(run))):
        return None
    status = _ending(other, pause)
    if status and status.is_live:
        return STOPPED
    if not status or status.state != State.SUCCEEDED:
        how = f"did not succeed ({status.state})" if status else "has been removed"
        event_log.append(run, events.CalledOff(f"not started: {label_of(other)} {how}"))
        return STOPPED
    if not (checkpoint := last_checkpoint(status)) and run.plan.uses_after_checkpoint:
        hint = f"If {other.plan.name} does save one, say where with its checkpoint_glob."
        return failed(Failure("start", f"after.checkpoint: {other.label} has succeeded with no checkpoint", hint=hint))
    event_log.append(run, events.AfterMet(run.plan.after, checkpoint))
    return None
