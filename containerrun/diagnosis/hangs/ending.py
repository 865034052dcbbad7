"""Says how a stage that hung has ended: with which failure, or as a success because its work was done."""

import glob
from collections.abc import Mapping
from itertools import pairwise
from shlex import quote

from containerrun.checkpoints.choosing import Checkpoints
from containerrun.checkpoints.reported import seen_saves
from containerrun.config.schema import Stage
from containerrun.diagnosis.blame import subject, with_hint
from containerrun.diagnosis.error_lines import read_error
from containerrun.diagnosis.hangs.culprit import RunningStage, with_culprit
from containerrun.diagnosis.hangs.stacks import read_stacks
from containerrun.diagnosis.progress import EPOCH, Snapshot, Tracker, parser_for
from containerrun.errors import Error, Findings
from containerrun.log import passed_over
from containerrun.logs.files import read_end, read_range
from containerrun.machines.base import Machine
from containerrun.nodes.activity_watch import Limits, last_sample
from containerrun.nodes.stack_requests import stacks_folder
from containerrun.plan.model import trainer_of
from containerrun.plan.secrets import lacking, load_secrets
from containerrun.record.journal import Journal
from containerrun.record.layout import RunDir, TaskFolder
from containerrun.record.states import Failure
from containerrun.record.steps import read_marks
from containerrun.text import duration
from containerrun.trainers.wholeness import is_whole

_STALL = "stall"
_TAIL_BYTES = 1 << 22


def stall_failure(run: RunDir, name: str, what: str, fix: str) -> Failure:
    log = run.rank_log(name, min(run.plan.ranks_of(run.plan.stage(name)))).relative_to(run.path)
    hint = f"It may hang in a collective call, or wait for data. If such pauses are normal, {fix}."
    return Failure(_STALL, f"the run stalled: {what}", name, hint=hint, log=str(log))


def nothing_moved(run: RunDir, name: str) -> Failure:
    limit = duration(Limits.of(run.plan.stage(name)).longest)
    return stall_failure(run, name, f"nothing moved for {limit}", "set a longer stall_timeout")


def cannot_go_on(run: RunDir, name: str, why: str, offsets: dict[int, int]) -> Failure:
    """Make the failure for a node's `crash.RANK` or `worker.RANK`."""
    plan, (kind, _, who) = run.plan, why.partition(".")
    stage, rank = plan.stage(name), int(who) if who.isdecimal() else min(offsets)
    node = next((node for node in plan.nodes if rank in plan.ranks_of(stage, node)), 0)
    log = run.rank_log(name, rank)
    found = read_error(log, offsets.get(rank, 0), parser_for(run, name))
    what = "had a fatal error and did not exit" if kind == "crash" else "was waiting for a worker that had died"
    may_quote = found.line and not lacking(plan, load_secrets(plan, Findings()))
    message = f"{subject(run, name, node, rank)} {what}" + (f": {found.line.strip()[:300]}" if may_quote else "")
    failure = Failure("exit", message, name, node, rank, log=str(log.relative_to(run.path)))
    return with_hint(failure, found.context)


def has_stalled(journals: Mapping[int, Journal]) -> bool:
    """Tell whether a node has applied the limit by itself."""
    return any(journal.stopping == _STALL for journal in journals.values())


def given_up(run: RunDir, name: str, journals: Mapping[int, Journal], offsets: dict[int, int]) -> Failure | None:
    """Find the failure for which a node's activity.sh has stopped its ranks, if one has."""
    for journal in journals.values():
        if journal.stopping.startswith(("crash.", "worker.")):
            return cannot_go_on(run, name, journal.stopping, offsets)
    return nothing_moved(run, name) if has_stalled(journals) else None


def with_last_stacks(stage: RunningStage, failure: Failure) -> Failure:
    """Name the culprit from the stacks that the nodes took as they gave up."""
    answers: dict[int, str | None] = dict.fromkeys(task.node for task in stage.tasks)
    for task in stage.tasks:
        with passed_over(Error):
            file = quote(str(stacks_folder(task.folder) / "final-hang.answer"))
            answers[task.node] = stage.machine(task.node).sh(f"cat {file}") or None
    return with_culprit(stage, failure, read_stacks(answers)) if failure.kind == _STALL else failure


def reason_for_success(run: RunDir, name: str) -> str:
    return f"{f'stage {name}' if run.plan.pipeline else 'it'} hung after its last step was saved, and had to be ended"


def _counts_the_whole_run(run: RunDir, stage: Stage, text: bytes, total: int) -> bool:
    """Tell whether the steps in a log's end count towards the run's total, and not towards an epoch's."""
    marks = [mark for (_, name), found in read_marks(run).items() if name == stage.name for mark in found]
    parser, steps, epochs = parser_for(run, stage.name), list[int](), list[bytes]()
    if any(mark.wraps for mark in marks):
        return False
    if trainer_of(stage).finds_checkpoints and not parser.is_own_only:
        return True
    for line in text.splitlines():
        if (reading := parser.read(line)) and reading.step and reading.total == total:
            steps.append(reading.step)
        epochs += EPOCH.findall(line) if not steps or steps[-1] < total else []
    # A count that has not outlived an epoch may be that epoch's own, and so may any bar's.
    may_be_an_epoch = len(set(epochs)) == 1 or (not epochs and b"%|" in text)
    return not may_be_an_epoch and all(earlier <= later for earlier, later in pairwise(steps))


def _has_saved(run: RunDir, stage: Stage, start: int, progress: Snapshot, checkpoints: Checkpoints) -> bool:
    total, files, own = progress["total"], checkpoints.listing.files, checkpoints.own()
    if any(checkpoint.step == total for checkpoint in own):
        return True
    # With no step in its name, the save must have begun after the last step was printed.
    saves = [save for save in seen_saves(run, stage, files) if save.log_size > start]
    if not saves or progress["rank"] != 0:
        return False
    begin = max(start, saves[-1].log_size - (1 << 16))
    text = read_range(run.rank_log(stage.name, 0), begin, saves[-1].log_size - begin)
    if not any(reading.step == reading.total == total for reading in parser_for(run, stage.name).read_all(text)):
        return False
    found = [file for file in files.glob(glob.escape(saves[-1].path.rstrip("/"))) if file.size]
    return bool(found) and is_whole(found[0], files) is not False


def is_finished(
    run: RunDir,
    stage: Stage,
    offsets: dict[int, int],
    tracker: Tracker,
    checkpoints: Checkpoints,
    machines: Mapping[TaskFolder, Machine],
) -> bool:
    """Tell whether a stage's last step is certain, and saved whole. Not knowing is no."""
    progress = tracker.values
    total, rank = progress.get("total"), progress.get("rank", 0)
    if not total or progress.get("step") != total or "loss" not in progress:
        return False
    text = read_end(run.rank_log(stage.name, rank), _TAIL_BYTES, offsets.get(rank, 0))
    with passed_over(Error, OSError):
        samples = [last_sample(machine, folder) for folder, machine in machines.items()]
        return (
            not any(sample.is_saving for sample in samples if sample)
            and (tracker.has_callback or _counts_the_whole_run(run, stage, text, total))
            and _has_saved(run, stage, offsets.get(0, 0), progress, checkpoints)
        )
    return False
