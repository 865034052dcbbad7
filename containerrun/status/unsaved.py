"""Counts the steps that a run has taken since the checkpoint from which it would go on."""

import os
from itertools import pairwise

from containerrun.checkpoints.choosing import Checkpoints
from containerrun.diagnosis.progress import EPOCH, Snapshot, parser_for
from containerrun.errors import Error
from containerrun.logs.files import read_range
from containerrun.record import events
from containerrun.record.history import History
from containerrun.record.layout import RunDir
from containerrun.record.steps import read_marks

_NOTICED_WITHIN_SECONDS = 3
_TAIL_BYTES = 1 << 14


def step_of(saved: events.CheckpointSaved, seconds_per_step: float | None) -> int | None:
    """Return the checkpoint's step. A number in its name counts only if the log was there when it appeared."""
    if saved.certain:
        return saved.step
    if saved.step is None or saved.log_step is None:
        return None
    slack = 1 + (_NOTICED_WITHIN_SECONDS / seconds_per_step if seconds_per_step else 0)
    return saved.step if -1 <= saved.log_step - saved.step <= slack else None


def _saved_step(run: RunDir, history: History, progress: Snapshot, checkpoint: str | None) -> int | None:
    stage = run.plan.stage(progress["stage"])
    start = history.stages[stage.name]
    is_apart = start.own_disks or (run.plan.is_remote and not os.path.exists(checkpoint or ""))
    if stage.name in history.active and is_apart:
        return None  # other hosts' disks are looked at only as the stage ends
    recorded = [event for event in history.of_kind(events.CheckpointSaved) if event.stage == stage.name]
    if saved := next((event for event in reversed(recorded) if event.path == checkpoint), None):
        return step_of(saved, progress.get("seconds_per_step"))
    if not checkpoint or (history.checkpoint and not recorded):  # there is none, or only an earlier stage's
        if start.checkpoint and not recorded:
            return start.checkpoint_step
        return None if stage.resumes_itself or recorded else 0
    try:  # it is newer than the record
        chosen = Checkpoints(run, history, stage).choose().checkpoint
    except Error:
        return None
    return chosen.step if chosen else None


def _counts_within_epochs(run: RunDir, history: History, progress: Snapshot) -> bool:
    """Tell it from the log's end, since the marks miss an epoch that passes between two of the driver's looks."""
    stage, rank, end = progress["stage"], progress.get("rank", 0), progress.get("offset", 0)
    start = max(history.stages[stage].offsets.get(rank, 0), end - _TAIL_BYTES)
    text = read_range(run.rank_log(stage, rank), start, max(0, end - start))
    if "reports" in progress or len(set(EPOCH.findall(text))) < 2:
        return False
    steps = [read.step for read in parser_for(run, stage).read_all(text) if read.step and read.loss is not None]
    return any(later < earlier for earlier, later in pairwise(steps))


def unsaved_steps(run: RunDir, history: History, progress: Snapshot | None, checkpoint: str | None) -> int | None:
    """Return None where the step, or that of the checkpoint, is not known."""
    if not progress or (step := progress.get("step")) is None or progress["stage"] not in history.stages:
        return None
    if progress["stage"] in history.finished:
        return 0
    if not (checkpoint or "loss" in progress or "reports" in progress):
        return None  # a bar may be counting anything
    marks = {attempt: found[-1] for (attempt, stage), found in read_marks(run).items() if stage == progress["stage"]}
    if any(mark.wraps for mark in marks.values()) or _counts_within_epochs(run, history, progress):
        return None  # the log counts within an epoch
    if marks and progress["stage"] in history.active and history.attempt not in marks:
        return 0  # the step is still the last attempt's
    saved = _saved_step(run, history, progress, checkpoint)
    # A script may save a step before it prints it, or print only every tenth.
    return None if saved is None else max(0, int(step) - saved)
