"""Reads how far the run is that another waits for with `--after`."""

from containerrun.plan.model import Plan
from containerrun.record import events, links
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import SUCCEEDED, State


def awaited(plan: Plan, history: History) -> RunDir | None:
    """Return the run that must still be seen to have succeeded, if any."""
    met = history.last(events.AfterMet)
    return RunDir(plan.after) if plan.after and not (met and met.run_dir == plan.after) else None


def label_of(other: RunDir) -> str:
    return other.label if links.identity_of(other) else str(other.path)


def awaited_job(plan: Plan) -> str:
    """Return the batch job of the run that the plan waits for, unless that has ended. A requeue keeps the id."""
    history = read_history(RunDir(plan.after)) if plan.after else None
    return history.slurm_job or "" if history and not history.outcome else ""


def reason(plan: Plan, history: History, state: State) -> str | None:
    """Say why a run is queued or has stopped, if that is the other run's doing."""
    if state not in (State.QUEUED, State.STOPPED) or not (other := awaited(plan, history)):
        return None
    outcome = read_history(other).outcome
    if state == State.QUEUED:
        return None if outcome else f"waits for {label_of(other)} to succeed"
    return f"not started: {label_of(other)} did not succeed" if outcome and outcome != SUCCEEDED else None
