"""Puts a run's status and events into words."""

import math
import os
import re
import time
from contextlib import suppress

from containerrun.checkpoints.choosing import Checkpoints
from containerrun.cli.views import step_text
from containerrun.code import outputs
from containerrun.code.model import CODE_CHANGED
from containerrun.diagnosis import hints
from containerrun.diagnosis.training import NOT_RESUMED
from containerrun.errors import Error
from containerrun.gpu import samples
from containerrun.logs.files import read_end
from containerrun.plan.suggested import start_command
from containerrun.plan.usage import can_resume, first_to_resume
from containerrun.record import events, links, notes
from containerrun.record.events import Event
from containerrun.record.layout import RunDir
from containerrun.record.rescued import rescues
from containerrun.record.states import State
from containerrun.status.model import Status
from containerrun.text import counted, duration, pace_text, printable, some

_SAMPLING_ROUND_SECONDS = 5
_TIME_OPTION = re.compile(r"--time[= ]|-t")


def _gets_checkpoint(status: Status) -> bool:
    """Tell whether a key, or the hook of a trainer that the ranks were seen to use, passes the checkpoint on."""
    run = status.run
    if any(can_resume(run.plan, stage) for stage in run.plan.stages):
        return True
    with suppress(Error, OSError):
        return any(Checkpoints(run, status.history, stage).can_resume() for stage in run.plan.stages)
    return False


def _progress_text(status: Status) -> str:
    progress, parts = status.progress or {}, [f"step {step}" for step in [step_text(status)] if step]
    evaluated = {name: value for event in status.history.evaluations for name, value in event.metrics.items()}
    progress = progress | {"val_loss": evaluated.pop("val_loss", progress.get("val_loss"))}
    metrics = (progress.get("metrics") or {}) | evaluated
    parts += [
        f"{name.replace('_', ' ')} {progress[name]:.4f}"
        for name in ("loss", "val_loss")
        if progress.get(name) is not None
    ]
    parts += [f"{printable(name)} {value:.4g}" for name, value in metrics.items() if value is not None]
    parts += [f"{duration(eta)} to go" for eta in [status.eta_seconds] if eta is not None]
    if status.is_live and status.eta_seconds is None and (pace := progress.get("seconds_per_step")):
        parts.append(pace_text(pace))
    return ", ".join(parts)


def unsaved_text(status: Status) -> str:
    """Say how many steps a stop would lose, or lost. Empty if none, or if that is not known."""
    if not (count := status.unsaved_steps):
        return ""
    steps = f"{counted(count, 'step')} since {'the checkpoint' if status.checkpoint else 'the start'}"
    is_training = status.is_live and status.state != State.QUEUED
    return f"{steps}, which a stop without a save would lose" if is_training else f"lost {steps}"


def _requeued_text(status: Status) -> str:
    if not (requeues := status.history.of_kind(events.Requeued)):
        return ""
    ago = duration(max(0, time.time() - requeues[-1].seconds))
    return f"{f'{len(requeues)} times, last ' * (len(requeues) > 1)}{ago} ago: {requeues[-1].reason}"


def _attempt_text(status: Status) -> str:
    if (history := status.history).attempt < 2:
        return ""
    start = history.stages.get(history.stage or "")
    if not (start and start.checkpoint and start in history.since(events.AttemptStarted)):
        return str(history.attempt)
    return f"{history.attempt}, from {start.checkpoint}"


def resume_command(run: RunDir, checkpoint: str = "") -> str:
    return start_command(run.plan, "up", *(["--from-checkpoint", checkpoint] if checkpoint else ["--resume"]))


def _minutes(limit: str) -> float:
    """Read a Slurm time limit: M, M:S, H:M:S, D-H, D-H:M or D-H:M:S. Any other form gives 0."""
    if not (found := re.fullmatch(r"(?:(\d+)-)?(\d+(?::\d+){0,2})", limit)):
        return 0
    parts = [int(part) for part in found[2].split(":")]
    units = (60, 1, 1 / 60) if found[1] or len(parts) == 3 else (1, 1 / 60)
    return int(found[1] or 0) * 1440 + sum(part * unit for part, unit in zip(parts, units, strict=False))


def _factor(status: Status) -> float:
    """Choose how much to raise a time limit: twofold, or more if the steps so far call for it."""
    progress, saved = status.progress or {}, status.history.checkpoint
    step, total = progress.get("step"), progress.get("total")
    start = status.history.stages.get(status.history.stage or "")
    if not (step and total and (done := step - ((start and start.checkpoint_step) or 0)) > 0):
        return 2
    return float(max(2, 1.25 * (total - ((saved and saved.step) or 0)) / done))


def _raised_limit(status: Status) -> str | None:
    """Return the KEY=VALUE that raises the time limit which ended the run, or None if no limit of ours did."""
    failure, settings = status.failure, status.run.plan.settings
    if not failure or failure.kind not in ("timeout", "stall"):
        return None
    if failure.cause == hints.TIME_LIMIT:
        if not status.history.slurm_job or any(map(_TIME_OPTION.match, settings.get("slurm.options", []))):
            return None  # the limit is not ours to set
        minutes = _minutes(settings.get("slurm.time", "")) or status.elapsed_seconds / 60
        return f"slurm.time={math.ceil(max(1, minutes) * _factor(status))}"
    name = "timeout" if failure.kind == "timeout" else "stall_timeout"
    key = next((key for key in (f"stages.{failure.stage}.{name}", name) if settings.get(key)), None)
    if not key or isinstance(settings[key], str):
        return None
    return f"{key}={math.ceil(settings[key] * (_factor(status) if name == 'timeout' else 2))}s"


def _ways_on(status: Status) -> list[tuple[str, str | None]]:
    run, checkpoint, failure = status.run, status.history.checkpoint, status.failure
    if status.is_live or status.state == State.SUCCEEDED or (failure and failure.kind == "nan"):
        return []
    # --from-checkpoint is for one stage of a pipeline, which must not be given another's weights.
    loader = first_to_resume(run.plan)
    own = status.checkpoint if checkpoint and loader and loader.name == checkpoint.stage else None
    path = own if checkpoint else run.plan.from_checkpoint
    new_run = resume_command(run, path) if path else None
    if failure and failure.cause == NOT_RESUMED:
        # As things are, --resume would fail again, and a change of resume_args needs --allow-changes.
        return [("to check", start_command(run.plan, "plan")), ("once mended", new_run)]
    if failure and failure.cause in (hints.SHARD_ON_RESUME, hints.NO_CHECKPOINT, hints.WOULD_OVERWRITE, CODE_CHANGED):
        return []  # the hint or the message has the ways on
    latest = links.linked(run.path.parent, links.LATEST, run.plan.identity)
    if latest and latest.id != run.id:
        return [("to continue", new_run)]  # --resume would continue the later run
    hit_a_limit = failure and (
        failure.kind in ("stall", "timeout") or failure.cause in (hints.GPU_MEMORY, hints.HOST_MEMORY)
    )
    if not (failure and hit_a_limit):
        # --resume alone would run the frozen code again, mistake and all.
        frozen = run.plan.config.snapshot and failure and failure.kind in ("exit", "signal", "build")
        mended = start_command(run.plan, "up", "--resume", "--new-code") if frozen else None
        return [("to continue", resume_command(run)), ("after an edit", mended)]
    limit = _raised_limit(status)
    changed = start_command(run.plan, "up", "--resume", *(["--set", limit] if limit else ["--allow-changes"]))
    if limit and failure.cause == hints.TIME_LIMIT:
        return [("to continue", changed), ("same limit", resume_command(run) if checkpoint else None)]
    afresh = new_run or "start a new run, or go on in this one"
    return [("to continue", resume_command(run)), ("with changes", afresh), ("in this run", changed)]


def last_gpu_sample(run: RunDir, node: int) -> list[str]:
    """Read the latest row of each GPU that the run still had, from the node's metrics file."""
    cards = samples.latest(read_end(run.gpu_metrics(node), 1 << 13))
    newest = max((card.clock for card in cards.values()), default=0)

    def shown(value: float | None, unit: str) -> str:
        return "[N/A]" if value is None else f"{value:g} {unit}"

    return [
        f"GPU {number}: {shown(card.use, '%')} used, {shown(card.memory, 'MiB')} of {shown(card.total_memory, 'MiB')}, "
        f"{shown(card.power, 'W')}, {shown(card.temperature, 'C')}"
        for number, card in cards.items()
        if newest - card.clock < _SAMPLING_ROUND_SECONDS
    ]


def event_text(run: RunDir, event: Event) -> str | None:
    """Say what someone who is watching should be told of an event, if anything."""
    match event:
        case events.Submitted():
            return f"submitted {run.plan.config.cluster.title()} job {event.job}"
        case events.Requeued():
            return f"{event.reason}; it continues when job {event.job} starts again"
        case events.DriverStarted(adopted=True):
            return "its driver had died, and a new one has taken over"
        case events.Evaluating():
            return f"starting stage {event.stage}, for {event.checkpoint}"
        case events.StageStarted(evaluates=False):
            what = f"starting stage {event.stage}" if run.plan.pipeline else "starting the ranks"
            return "building" if event.is_build else what + f", from {event.checkpoint}" * bool(event.checkpoint)
        case events.StageEnded(cached=True):
            return "the build is cached"
        case events.AttemptEnded(failure=failure, retry_in=delay) if failure and delay is not None:
            return f"{failure.message}; retrying in {duration(delay)}"
        case events.NodeUnreachable():
            return f"{run.plan.node_name(event.node)} cannot be reached; reconnecting"
        case events.NodeReachable():
            return f"{run.plan.node_name(event.node)} can be reached again"
        case events.Warned():
            return f"warning: {event.message}"
        case events.GpusGivenUp():
            return "gave up the GPUs, since no stage that is left uses them"
        case events.Note():
            return event.message
    return None


def hook_problem(status: Status) -> str | None:
    ends = status.history.of_kind(events.HookEnded) if status.history.hook_started else []
    return f"{ends[-1].problem}: see {status.run.hook_log}" if ends and ends[-1].problem else None


def explain(status: Status) -> str:
    """Say on one screen how the run is going or how it ended. A failure ends with its lines and the log's path."""
    run, history, failure = status.run, status.history, status.failure
    headline = f"{run.label} {'is ' if status.is_live or status.state == 'lost' else ''}{status.state}"
    is_back_in_line = status.state == State.QUEUED and history.attempt > 0
    when = "again after" if is_back_in_line else "for" if status.is_live else "after"
    headline += f" {when} {duration(status.elapsed_seconds)}"
    rows = [("reason", status.reason), ("stage", status.stage if run.plan.pipeline else None)]
    rows += [
        (
            "unreachable",
            ", ".join(run.plan.node_name(node) for node in sorted(history.unreachable)) if status.is_live else "",
        )
    ]
    rows += [("attempt", _attempt_text(status)), ("requeued", _requeued_text(status))]
    rows += [("Slurm job" if status.run.plan.config.cluster == "slurm" else "job", history.slurm_job)]
    rows += [("progress", _progress_text(status)), ("checkpoint", status.checkpoint)]
    rows.append(("unsaved", unsaved_text(status)))
    saved, lost = rescues(run, history)
    rows += [("rescued", printable(some(saved)) + ", from outside the container's mounts" if saved else None)]
    rows += [("lost", printable(some(lost)) + ": could not be copied out of the container" if lost else None)]
    if (silent := status.silent_seconds) and silent > 10:
        rows.append(("silent for", duration(silent)))
    if status.is_live and history.verdict and history.verdict.failure:
        rows.append(("last failure", history.verdict.failure.message))
    rows += [("ended early", status.ended_early), ("note", notes.one_line(run))]
    if history.passed_over:
        rows.append(("promoted", f"no: {history.passed_over}"))
    elif status.state == State.SUCCEEDED and (run.plan.config.promote_if or run.plan.uses_previous_checkpoint):
        rows.append(("promoted", "yes" if history.promoted else None))
    if status.state != State.SUCCEEDED:
        sample = last_gpu_sample(run, (failure and failure.node) or run.plan.nodes[0])
        rows += [("" if number else "last sample", line) for number, line in enumerate(sample)]
    rows += [("warning", event.message) for event in history.of_kind(events.Warned)[-3:]]
    rows += [("hook", hook_problem(status)), ("run directory", str(run.path))]
    rows.append(("outputs", outputs.place_of_outputs(run, is_live=status.is_live)))
    ways_on = _ways_on(status)
    is_known = status.checkpoint or history.checkpoint or run.plan.from_checkpoint
    if ways_on and step_text(status) and not (is_known or any(stage.resumes_itself for stage in run.plan.stages)):
        rows.append(("checkpoint", "none is known, so the training would start from its beginning"))
    elif ways_on and history.checkpoint and not _gets_checkpoint(status):
        rows.append(("note", "nothing gives the script its checkpoint. Set resume_args, or resumes_itself"))
    rows += ways_on
    lines = [headline, *(f"  {label + ':' if label else '':15}{value}" for label, value in rows if value)]
    if failure:
        lines += ["", failure.message + ("" if failure.message.endswith((".", "!", "?")) else ".")]
        lines += [f"hint: {failure.hint}"] if failure.hint else []
        if failure.log:
            lines += [f"  | {line}" for line in status.failure_lines] or ["  (it printed nothing)"]
            lines.append(f"log: {os.path.join(run.path, failure.log)}")
    return "\n".join(lines)
