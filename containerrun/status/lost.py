"""Decides that a run is lost, or else how it ended unwatched. `observer` asks once nothing of it is alive."""

from datetime import datetime
from typing import NamedTuple

from containerrun.backends.base import Gone
from containerrun.diagnosis import blame, hints
from containerrun.diagnosis.progress import Snapshot, Tracker, saved_progress
from containerrun.diagnosis.training import training_failure
from containerrun.record import requests
from containerrun.record.history import History
from containerrun.record.journal import read_journals
from containerrun.record.layout import RunDir, size_of
from containerrun.record.states import LOST, STOPPED, SUCCEEDED, Outcome, State, failed
from containerrun.status.model import Status

_OTHER_RANKS_BYTES = 1 << 20


class Recovered(NamedTuple):
    outcome: Outcome | None
    """None if nothing says how it ended."""
    finished: set[str]
    progress: dict[str, Snapshot | None]
    at: str


def unread_tracker(run: RunDir, history: History, stage: str) -> Tracker:
    """Make a tracker for what the driver had not read: all of the log with the progress, and the end of the others."""
    offsets, saved = dict(history.stages[stage].offsets), saved_progress(run, history)
    saved = saved if saved and saved["stage"] == stage else None
    lead = saved["rank"] if saved else min(offsets)
    for rank, offset in offsets.items():
        unread = (
            size_of(run.rank_log(stage, rank)) - _OTHER_RANKS_BYTES
            if rank != lead
            else saved["offset"] - 4096
            if saved
            else 0
        )
        offsets[rank] = max(offset, unread)
    return Tracker(run, stage, history.attempt, offsets, saved)


def recover(run: RunDir, history: History) -> Recovered:
    plan, finished, outcome = run.plan, set(history.finished), history.verdict
    progress, written = {}, [run.plan_file, run.events, run.heartbeat]
    for name in sorted(history.active):
        stage, journals = plan.stage(name), read_journals(run, history.attempt, name)
        written += [run.task(history.attempt, name, node).journal for node in journals]
        blamed = blame.blame(run, name, history.attempt, journals, history.stages[name].offsets, set())
        if not stage.is_build:
            tracker = unread_tracker(run, history, name)
            tracker.look(final=True)
            progress[name] = None if stage.background else tracker.snapshot()
            resumed_step = history.stages[name].checkpoint_step
            if failure := training_failure(run, stage, tracker, resumed_step):
                blamed = failed(failure)
            if not blamed and all(journal.succeeded and not journal.signalled for journal in journals.values()):
                finished.add(name)
        outcome = outcome or blamed
    if not outcome and all(stage.name in finished for stage in plan.stages):
        outcome = SUCCEEDED
    is_echo = not outcome or (outcome.failure and outcome.failure.cause == hints.PEER_LOST)
    if is_echo and requests.is_asked_to_stop(run.stop_request):
        outcome = STOPPED
    last = max((path.stat().st_mtime for path in written if path.exists()), default=0)
    return Recovered(
        outcome, finished, progress, datetime.fromtimestamp(last).astimezone().isoformat(timespec="milliseconds")
    )


def status_when_gone(run: RunDir, history: History, gone: Gone) -> Status:
    """Work out how a run ended, once nothing of it is alive.

    A success that the supervisors recorded stands. Otherwise the scheduler's word comes before theirs.
    """
    recovered = recover(run, history)
    outcome = SUCCEEDED if recovered.outcome == SUCCEEDED else gone.ending or recovered.outcome or LOST
    if outcome == STOPPED and not gone.sigterm_means_stop:
        outcome = LOST
    if outcome == LOST and not gone.is_certain:
        return Status(run, history, Outcome(State.UNREACHABLE), gone.why_lost)
    history.progress = recovered.progress.get(history.stage or "") or history.progress
    return Status(run, history, outcome, gone.why_lost if outcome == LOST else None, recovered.at)
