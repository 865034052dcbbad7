"""Decides that a run is lost, or else how it ended unwatched. `observer` asks once nothing of it is alive."""

from datetime import datetime
from typing import NamedTuple

from containerrun.backends.base import Gone
from containerrun.checkpoints.choosing import Checkpoints
from containerrun.diagnosis import blame, hints
from containerrun.diagnosis.hangs import ending
from containerrun.diagnosis.progress import Snapshot, Tracker, saved_progress
from containerrun.diagnosis.training import training_failure
from containerrun.machines.local import LocalMachine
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
    reasons: dict[str, str]
    """Why a finished stage had to be ended."""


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
    reasons: dict[str, str] = {}
    progress, written = {}, [run.plan_file, run.events, run.heartbeat]
    active = {name: read_journals(run, history.attempt, name) for name in sorted(history.active)}
    was_missed = any(journal.stopping == "service" for journals in active.values() for journal in journals.values())
    # The death of a service takes its clients along, so services are asked first.
    for name in sorted(active, key=lambda name: not plan.stage(name).service):
        stage, journals = plan.stage(name), active[name]
        written += [run.task(history.attempt, name, node).journal for node in journals]
        if stage.on_checkpoint:  # its failure is not the run's, and a resume evaluates what is left
            continue
        offsets = history.stages[name].offsets
        hung = ending.given_up(run, name, journals, offsets)
        blamed = failed(hung) if hung else blame.blame(run, name, history.attempt, journals, offsets, set())
        if stage.service and not (blamed and blamed.failure):
            blamed = blame.service_ending(run, stage, journals, was_missed=was_missed)
        if not (stage.is_build or stage.service):
            tracker = unread_tracker(run, history, name)
            tracker.look(final=True)
            progress[name] = None if stage.background else tracker.snapshot()
            here = {run.task(history.attempt, name, node): LocalMachine() for node in journals}
            if ending.has_stalled(journals) and ending.is_finished(
                run, stage, offsets, tracker, Checkpoints(run, history, stage), here
            ):
                blamed, reasons[name] = None, ending.reason_for_success(run, name)
            resumed_step = history.stages[name].checkpoint_step
            if failure := training_failure(run, stage, tracker, resumed_step):
                blamed = failed(failure)
            has_exited = all(journal.succeeded and not journal.signalled for journal in journals.values())
            if not blamed and (has_exited or name in reasons):
                finished.add(name)
        outcome = outcome or blamed
    if not outcome and all(stage.service or stage.name in finished for stage in plan.stages):
        outcome = SUCCEEDED
    is_echo = not outcome or (outcome.failure and outcome.failure.cause == hints.PEER_LOST)
    if is_echo and requests.is_asked_to_stop(run.stop_request):
        outcome = STOPPED
    last = max((path.stat().st_mtime for path in written if path.exists()), default=0)
    at = datetime.fromtimestamp(last).astimezone().isoformat(timespec="milliseconds")
    return Recovered(outcome, finished, progress, at, reasons)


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
    reason = gone.why_lost if outcome == LOST else next(iter(recovered.reasons.values()), None)
    return Status(run, history, outcome, reason, recovered.at)
