"""Holds a run's status, which is its history and what is alive now."""

import json
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

from msgspec.structs import asdict

from containerrun import errors
from containerrun.diagnosis.activity import Stalled, read_stalled, recorded_activity
from containerrun.diagnosis.error_lines import relevant_lines
from containerrun.diagnosis.progress import Snapshot, current_progress, parser_for
from containerrun.errors import Findings
from containerrun.gpu.line import waiting
from containerrun.log import passed_over
from containerrun.plan.model import JSON_FORMAT
from containerrun.plan.secrets import has_secrets, lacking, load_secrets
from containerrun.record import after, events, notes
from containerrun.record.history import History
from containerrun.record.layout import RunDir, text_of, write_whole
from containerrun.record.links import is_promoted
from containerrun.record.rescued import rescues
from containerrun.record.states import Failure, Outcome, State
from containerrun.secrets import hiding
from containerrun.text import counted

_LEFT_OUT = "(left out, since it may hold a secret that this command does not know: `containerrun logs` has it)"


def _read(run: RunDir, history: History, failure: Failure) -> list[str]:
    plan, log = run.plan, run.path / (failure.log or "")
    if lacking(plan, load_secrets(plan, Findings())):
        return [_LEFT_OUT]
    stage = failure.stage or plan.build_stage.name
    offsets = history.stages[stage].offsets if stage in history.stages else {}
    start = next((offset for rank, offset in offsets.items() if run.rank_log(stage, rank) == log), 0)
    is_build = plan.stage(stage).is_build
    lines = relevant_lines(log, start, 20) if is_build else relevant_lines(log, start, 10, parser_for(run, stage))
    return [hiding.clean(line, quoted=True) for line in lines]


def keep_failure_lines(run: RunDir, history: History, failure: Failure | None) -> None:
    """Save a failure's last lines without their secrets, which only the process that ends the run is sure to know."""
    if failure and failure.log:
        lines = _read(run, history, failure)
        if lines != [_LEFT_OUT] and (has_secrets(run.plan) or any(hiding.HIDDEN in line for line in lines)):
            with passed_over(OSError):
                write_whole(run.failure_lines(history.attempt), json.dumps(lines))


def failure_lines(run: RunDir, history: History, failure: Failure | None) -> list[str]:
    if not (failure and failure.log):
        return []
    with suppress(ValueError):
        return list(json.loads(text_of(run.failure_lines(history.attempt))))
    return _read(run, history, failure)


JSON_KEYS = {
    "format": "The version of this JSON, which is 1.",
    "name": "The run's name in `runs.toml`.",
    "tag": "Its tag.",
    "id": "Its directory's name.",
    "run_dir": "Its directory. A hook gets null for a start that was refused.",
    "stage": "The stage that is running, failed or ran last.",
    "attempt": "The attempt's number, from 1.",
    "state": "How it is.",
    "reason": "Why it is queued, unreachable, stalled or stopped, or why a success had to be ended.",
    "started_at": "When it started, in ISO 8601.",
    "ended_at": "When it ended.",
    "failure": "Why it failed.",
    "progress": "The latest `step`, `total`, `loss` and `val_loss`, and any other `metrics`.",
    "eta_seconds": "How long its remaining steps will take.",
    "silent_seconds": "How long ago a rank last printed.",
    "checkpoint": "The one that the next attempt would take or, after a success, the last.",
    "promoted": "Whether it is the promoted run.",
    "slurm_job": "The id of its Slurm job.",
    "rescued": "The models that were copied out of its containers.",
    "ended_early": "Whether it succeeded over a tenth short of its total.",
    "stalled": "The `rank`, `where` and `since` of an idle rank that the others wait for.",
    "unsaved_steps": "The steps since `checkpoint`.",
}
"""The fields of `status --json`, each with what the reference says of it."""
_EXIT_CODES = {State.SUCCEEDED: 0, State.STOPPED: errors.STOPPED, State.UNREACHABLE: errors.UNREACHABLE}


def _progress_json(progress: Snapshot, history: History) -> dict[str, Any]:
    evaluated = {name: value for event in history.evaluations for name, value in event.metrics.items()}
    shown = {name: evaluated.pop(name, progress.get(name)) for name in ("step", "total", "loss", "val_loss")}
    metrics = {name: value for name, value in (progress.get("metrics", {}) | evaluated).items() if value is not None}
    return shown | ({"metrics": metrics} if metrics else {})


@lru_cache(maxsize=1)
def _places(_second: int) -> dict[str, str]:
    """Give each queued run's place, by its plan's uid. The line is read once a second, as `ps` asks about every run."""
    return {
        place.waiter.uid: f"number {place.number} in line for {counted(place.waiter.gpus, 'GPU')}"
        for place in waiting()
    }


def _place_in_line(run: RunDir, history: History) -> str | None:
    queued = history.waiting
    if not queued or history.outcome:
        return None
    if reason := _places(int(time.monotonic())).get(run.plan.uid):
        return reason
    if queued.parallel:
        return f"its sweep runs {counted(queued.parallel, 'trial')} at a time"
    return None if not queued.process or queued.process.is_local else f"in line on {queued.process.host}"


@dataclass
class Status:
    """How a run is: what its record says, corrected by a look at what is alive."""

    run: RunDir
    history: History
    found: Outcome | None = None
    """What that look showed: a live state, or the outcome of a run that lost its driver."""
    reason: str | None = None
    """Why the run is queued, unreachable or stalled, why its sweep stopped it, or why a success had to be ended."""
    ended_at: str | None = None
    stalled: Stalled | None = None

    def __post_init__(self) -> None:
        if self.history.called_off and self.state == State.STOPPED:
            self.reason = self.history.called_off.reason
        elif waits := after.reason(self.run.plan, self.history, self.state):
            self.reason = waits
        elif not self.reason and self.state == State.SUCCEEDED:
            ends = self.history.of_kind(events.StageEnded)
            self.reason = next((end.reason for end in ends if end.succeeded and end.reason), None)
        elif not self.reason and self.state == State.RUNNING:
            self.stalled = read_stalled(self.run, self.history)
            self.reason = self.stalled.text if self.stalled else None
        elif not self.reason and not self.found:
            self.reason = _place_in_line(self.run, self.history)

    @property
    def outcome(self) -> Outcome:
        history = self.history
        return history.outcome or self.found or Outcome(State.UNREACHABLE if history.unreachable else history.phase)

    @property
    def state(self) -> State:
        return self.outcome.state

    @property
    def failure(self) -> Failure | None:
        return self.outcome.failure

    @property
    def stage(self) -> str | None:
        """The stage that failed, or else the last to start, unless that is over and a background one is awaited."""
        history = self.history
        awaited = (
            [name for name, start in history.stages.items() if name in history.active and not start.is_build]
            if self.is_live
            else []
        )
        current = awaited[-1] if awaited and history.stage not in awaited else history.stage
        return (self.failure and self.failure.stage) or current

    @property
    def is_live(self) -> bool:
        return self.state.is_live

    @property
    def exit_code(self) -> int:
        return _EXIT_CODES.get(self.state, errors.FAILED)

    @property
    def elapsed_seconds(self) -> float:
        started, ended = self.history.started_at, self.history.ended_at or self.ended_at
        now = events.seconds_of(ended) if ended else time.time()
        return max(0.0, now - events.seconds_of(started)) if started else 0

    @property
    def failure_lines(self) -> list[str]:
        """What the failed process printed last, in the attempt that failed."""
        return failure_lines(self.run, self.history, self.failure)

    @cached_property
    def progress(self) -> Snapshot | None:
        return current_progress(self.run, self.history) if self.is_live else self.history.progress

    @cached_property
    def checkpoint(self) -> str | None:
        """The checkpoint that the next attempt would take; of a run that has succeeded, its last."""
        if not (self.history.checkpoint or (self.history.active and (self.reason or not self.is_live))):
            return None
        from containerrun.checkpoints.from_record import next_checkpoint  # it reaches hosts, which `ps` need not

        return next_checkpoint(self.run, self.history)

    @cached_property
    def unsaved_steps(self) -> int | None:
        """The steps since that checkpoint, which a stop without a save would lose, or did lose."""
        if self.state == State.SUCCEEDED:
            return 0
        if not self.progress:
            return None
        from containerrun.status.unsaved import unsaved_steps  # it loads much that `ps` does not need

        return unsaved_steps(self.run, self.history, self.progress, self.checkpoint)

    @cached_property
    def ended_early(self) -> str:
        """Where a success stopped, if that is well short of its total."""
        if self.state != State.SUCCEEDED:
            return ""
        from containerrun.diagnosis.training import early_end  # it loads much that `ps` does not need

        return early_end(self.run, self.history)

    @property
    def eta_seconds(self) -> float | None:
        progress = self.progress or {}
        if self.state != State.RUNNING or any(
            progress.get(name) is None for name in ("step", "total", "seconds_per_step")
        ):
            return None
        return float(round(max(0, progress["total"] - progress["step"]) * progress["seconds_per_step"], 1))

    @property
    def silent_seconds(self) -> float | None:
        """How long ago a running rank last printed."""
        activity = recorded_activity(self.run, self.history) if self.is_live else None
        return round(activity.silent_seconds, 1) if activity else None

    def as_json(self) -> dict[str, Any]:
        run, history, progress = self.run, self.history, self.progress
        return {
            "format": JSON_FORMAT,
            "name": run.plan.name,
            "tag": run.plan.tag,
            "id": run.id,
            "run_dir": str(run.path),
            "stage": self.stage,
            "attempt": max(1, history.attempt),
            "state": self.state.value,
            "reason": self.reason,
            "started_at": history.started_at,
            "ended_at": history.ended_at or self.ended_at,
            "failure": asdict(self.failure) if self.failure else None,
            "progress": _progress_json(progress or {}, history) if progress or history.evaluations else None,
            "eta_seconds": self.eta_seconds,
            "silent_seconds": self.silent_seconds,
            "checkpoint": self.checkpoint,
            "promoted": history.promoted and is_promoted(run),
            "slurm_job": history.slurm_job,
            "rescued": rescues(run, history).saved,
            "ended_early": bool(self.ended_early),
            "stalled": self.stalled and asdict(self.stalled),
            "unsaved_steps": self.unsaved_steps,
            **({"note": note} if (note := notes.read(run)) else {}),
        }
