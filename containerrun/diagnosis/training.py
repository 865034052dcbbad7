"""Finds what exit codes need not show: training that diverged, started over or ended early."""

import math
from functools import lru_cache
from itertools import pairwise

from containerrun.checkpoints.reported import seen_saves
from containerrun.config.schema import Stage
from containerrun.diagnosis import hints
from containerrun.diagnosis.blame import subject
from containerrun.diagnosis.progress import EPOCH, Snapshot, Tracker, parser_for
from containerrun.logs.files import read_end, read_range
from containerrun.logs.lines import Reading
from containerrun.plan.model import trainer_of
from containerrun.plan.usage import takes_checkpoint_itself
from containerrun.record import events
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir, size_of, text_of
from containerrun.record.states import Failure
from containerrun.record.steps import read_marks
from containerrun.trainers.files import LocalFiles

NOT_RESUMED = "not-resumed"
_LOOK_BACK_BYTES = 1 << 16
_TAIL_BYTES, _HEAD_BYTES = 1 << 20, 1 << 16


def _step_at_last_save(run: RunDir, stage: Stage, attempt: int) -> int:
    """Find the step that the log showed when an earlier attempt last began to save, or 0 if that is not known."""
    saves = [save for save in seen_saves(run, stage, LocalFiles()) if save.attempt < attempt and save.log_size]
    if not (ends := [save.log_size for save in saves if not save.path.endswith("/")]):
        return 0
    try:
        with run.rank_log(stage.name, 0).open("rb") as log:
            start = log.seek(max(0, ends[-1] - _LOOK_BACK_BYTES))
            text = log.read(ends[-1] - start)
    except OSError:
        return 0
    readings = [reading for reading in parser_for(run, stage.name).read_all(text) if reading.step]
    steps = [reading.step or 0 for reading in readings]
    may_count_within_epochs = any(a > b for a, b in pairwise(steps)) or b"epoch" in text.lower()
    return 0 if not steps or may_count_within_epochs or readings[-1].total == steps[-1] else steps[-1]


@lru_cache(maxsize=8)
def _own_resumption(run: RunDir, name: str, _: Tracker, named_step: int | None) -> tuple[int, int]:
    """Return the step that a self-resuming script had saved, and the first step that it ever printed."""
    history, stage = read_history(run), run.plan.stage(name)
    starts = [start for start in history.of_kind(events.StageStarted) if start.stage == name]
    marks = [mark for (n, of), found in read_marks(run).items() if of == name and n < history.attempt for mark in found]
    if len(starts) < 2 or not marks or any(mark.wraps for mark in marks):
        return 0, 0
    # A program that is not Python is not seen to save, but its checkpoint's name may have the step.
    is_seen = any(save.attempt < history.attempt for save in seen_saves(run, stage, LocalFiles()))
    saved = _step_at_last_save(run, stage, history.attempt) if is_seen else named_step
    # The marks may count every step, and the log only every hundredth.
    head = parser_for(run, name).read_all(read_range(run.rank_log(name, 0), 0, _HEAD_BYTES))
    printed = next((reading.step for reading in head if reading.step and reading.loss is not None), 0)
    return saved or 0, max(printed, min(mark.lowest for mark in marks))


def _not_resumed(run: RunDir, stage: Stage, tracker: Tracker, resumed_step: int | None) -> Failure | None:
    if not (lowest := tracker.lowest_step):
        return None
    # The hook has passed the checkpoint, and a script's second training starts at 1.
    if tracker.has_callback and not (stage.resumes_itself or takes_checkpoint_itself(run.plan, stage)):
        return None
    hint = "The script ignores the checkpoint. Name the words by which it takes one in resume_args."
    is_known = trainer_of(stage).finds_checkpoints or run.plan.assumed_for(stage).likely_trainer
    # Only a trainer's own lines are known to count in the same steps as its checkpoints.
    if not (is_known and "?P<step>" not in stage.progress_regex):
        if not stage.resumes_itself or tracker.is_counted:  # it is counted only from a step that is known
            return None
        resumed_step, first = _own_resumption(run, stage.name, tracker, resumed_step)
        resumed_step = resumed_step if lowest <= first else None
        hint = "The script did not find its own checkpoint. Mend that, or take resumes_itself out."
    if not resumed_step or lowest >= resumed_step:
        return None
    return Failure(
        "start",
        f"the checkpoint was of step {resumed_step}, but training started again at step {lowest}",
        stage.name,
        hint=hint,
        cause=NOT_RESUMED,
        log=str(run.rank_log(stage.name, tracker.values.get("rank", 0)).relative_to(run.path)),
    )


def _diverged(run: RunDir, stage: str, rank: int, reading: Reading) -> Failure:
    plan = run.plan
    node = next((node for node in plan.nodes if rank in plan.ranks_of(plan.stage(stage), node)), 0)
    who, step = subject(run, stage, node, rank), "" if reading.step is None else f" at step {reading.step}"
    if reading.loss == 0:
        norm = (reading.metrics or {}).get("grad_norm", math.nan)
        message = f"the gradient norm of {who} became {norm}{step}, and its loss reads 0"
    else:
        message = f"the loss of {who} became {reading.val_loss if reading.loss is None else reading.loss}{step}"
    return Failure(
        "nan",
        message,
        stage,
        node,
        rank,
        hint="The run diverged. Lower the learning rate or check the data; fail_on_nan = false lets it go on.",
        log=str(run.rank_log(stage, rank).relative_to(run.path)),
    )


def training_failure(run: RunDir, stage: Stage, tracker: Tracker, resumed_step: int | None) -> Failure | None:
    if tracker.diverged and stage.fail_on_nan:
        return _diverged(run, stage.name, *tracker.diverged)
    # The process that was refused may be one whose exit code its parent ignores.
    if tracker.has_ended and (refusal := text_of(run.refusal(stage.name)).partition("\n")[0]):
        hint = hints.signature(hints.WOULD_OVERWRITE).hint
        return Failure("exit", refusal, stage.name, hint=hint, cause=hints.WOULD_OVERWRITE)
    return _not_resumed(run, stage, tracker, resumed_step)


def _is_certainly_short(steps: list[int], total: int, epochs: set[int], *, counts_all_epochs: bool) -> bool:
    """Tell whether a log's last `steps` end well short of `total`. `epochs` are those that it names among them."""
    restarts = any(later < earlier for earlier, later in pairwise(steps))
    # A count that has not outlived an epoch may be that epoch's own.
    if not steps or (not counts_all_epochs and (restarts or len(epochs) == 1)):
        return False
    # A script that prints every so many steps may take that many more, and may count from 0.
    stride = next((steps[-1] - step for step in reversed(steps) if step < steps[-1]), 0)
    return steps[-1] + stride + 1 < 0.9 * total


def _last_steps(run: RunDir, stage: str, rank: int, start: int, total: int) -> tuple[list[int], set[int]]:
    """Read the last steps of that total in a log, from an offset on, and the epochs that it names among them."""
    log, parser = run.rank_log(stage, rank), parser_for(run, stage)
    steps, epochs, epoch = list[int](), set[int](), None
    if size_of(log) - start > _TAIL_BYTES:
        with log.open("rb") as head:
            head.seek(start)
            epoch = -1 if EPOCH.search(head.read(_HEAD_BYTES)) else None
    for line in read_end(log, _TAIL_BYTES, start).splitlines():
        if named := EPOCH.findall(line):
            epoch = int(named[-1])
        if (reading := parser.read(line)) and reading.step is not None and reading.total == total:
            steps.append(reading.step)
            epochs |= {epoch} if epoch is not None else set()
    return steps, epochs


def _stage_is_short(run: RunDir, history: History, progress: Snapshot) -> bool:
    name, rank, step, total = progress["stage"], progress.get("rank", 0), progress.get("step"), progress.get("total")
    if step is None or not total or step >= 0.9 * total or not progress.keys() & {"loss", "val_loss"}:
        return False
    steps, epochs = list[int](), set[int]()
    # An attempt that goes on from the last checkpoint may have no step left to take.
    for start in reversed(history.of_kind(events.StageStarted)):
        if start.stage == name and not steps:
            steps, epochs = _last_steps(run, name, rank, start.offsets.get(rank, 0), total)
    is_known = trainer_of(run.plan.stage(name)).finds_checkpoints and not parser_for(run, name).is_own_only
    steps = steps or [step] * is_known
    return _is_certainly_short(steps, total, epochs, counts_all_epochs=is_known)


def early_end(run: RunDir, history: History) -> str:
    """Say where a successful run stopped, if that is over a tenth short of a total that is certain."""
    ended = [event.snapshot for event in history.of_kind(events.StageEnded) if event.snapshot]
    last = {progress.get("stage"): progress for progress in [*ended, history.progress] if progress}
    for name, progress in last.items():
        if name in history.stages and _stage_is_short(run, history, progress):
            what = f"stage {name}" if run.plan.pipeline else "it"
            return f"{what} exited 0 at step {progress['step']} of {progress['total']}"
    return ""
