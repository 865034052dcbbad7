"""How a run ended with no driver watching, from what its supervisors and ranks wrote."""

from datetime import datetime
from typing import NamedTuple

from containerrun.analysis import blame, hints
from containerrun.analysis.progress import Snapshot, Tracker, saved_progress
from containerrun.analysis.training import training_failure
from containerrun.config.schema import BUILD
from containerrun.record.history import History
from containerrun.record.journal import read_journal
from containerrun.record.layout import RunDir, size_of
from containerrun.record.states import STOPPED, SUCCEEDED, Outcome, failed

_OTHER_RANKS_BYTES = 1 << 20


class Recovered(NamedTuple):
    outcome: Outcome | None
    """None if nothing says how it ended."""
    finished: set[str]
    progress: dict[str, Snapshot | None]
    at: str


def _tracker(run: RunDir, history: History, stage: str) -> Tracker:
    """What the driver had not read yet: all of the log that gives the progress, and the end of the others."""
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
    tracker = Tracker(run, stage, offsets, saved)
    tracker.look(final=True)
    return tracker


def recover(run: RunDir, history: History) -> Recovered:
    plan, finished, outcome = run.plan, set(history.finished), history.verdict
    progress, written = {}, [run.plan_file, run.events, run.heartbeat]
    for name in sorted(history.active):
        nodes = plan.nodes[:1] if name == BUILD else plan.nodes_of(plan.stage(name))
        folders = {node: run.task(history.attempt, name, node) for node in nodes}
        journals = {node: read_journal(folder) for node, folder in folders.items()}
        written += [folder.journal for folder in folders.values()]
        blamed = blame.blame(run, name, history.attempt, journals, history.stages[name].offsets, set())
        if name != BUILD:
            tracker = _tracker(run, history, name)
            progress[name] = None if plan.stage(name).background else tracker.snapshot()
            resumed_step = history.stages[name].checkpoint_step
            if failure := training_failure(run, plan.stage(name), tracker, resumed_step):
                blamed = failed(failure)
            if not blamed and all(one.succeeded and not one.signalled for one in journals.values()):
                finished.add(name)
        outcome = outcome or blamed
    if not outcome and all(stage.name in finished for stage in plan.stages):
        outcome = SUCCEEDED
    is_echo = not outcome or (outcome.failure and outcome.failure.cause == hints.PEER_LOST)
    if is_echo and run.stop_request.exists():
        outcome = STOPPED
    last = max((path.stat().st_mtime for path in written if path.exists()), default=0)
    return Recovered(
        outcome, finished, progress, datetime.fromtimestamp(last).astimezone().isoformat(timespec="milliseconds")
    )
