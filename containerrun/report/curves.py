"""Reads each stage's loss and throughput from the kept metrics and whatever its log has beyond them."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from containerrun.diagnosis.progress import WORTH_STORING_BYTES, metrics_reader, store_metrics
from containerrun.errors import Findings
from containerrun.logs.fields import METRIC_NAMES
from containerrun.logs.lines import Reading
from containerrun.logs.metrics import Losses, Stretch
from containerrun.plan.beside import trainer_for
from containerrun.plan.secrets import lacking, load_secrets
from containerrun.record import events
from containerrun.record.layout import size_of
from containerrun.record.provenance import is_ours
from containerrun.status.model import Status


@dataclass
class Curves:
    stage: str
    stretches: list[Stretch]
    checkpoint_steps: list[int]
    diverged_rank: Stretch | None
    """The last attempt of the rank that diverged, if it is not the one that gives the progress."""
    is_evaluated: bool = False
    """Whether what was measured of its checkpoints has joined these curves."""

    def losses(self, kind: str) -> Losses:
        """Sum up the `train` or `val` losses over all attempts, without their series."""
        each: list[Losses] = [getattr(stretch, kind) for stretch in self.stretches]
        return Losses(
            first=next((losses.first for losses in each if losses.first), None),
            last=next((losses.last for losses in reversed(each) if losses.last), None),
            lowest=min((losses.lowest for losses in each if losses.lowest), key=lambda loss: loss.value, default=None),
        )

    @property
    def tokens_per_second(self) -> int | None:
        count = sum(stretch.rate_count for stretch in self.stretches)
        return round(count / sum(stretch.token_seconds for stretch in self.stretches)) if count else None

    @property
    def diverged_at(self) -> int | None:
        stretches = filter(None, [*self.stretches, self.diverged_rank])
        verdicts = (stretch.divergence.verdict(ended=stretch.has_ended) for stretch in stretches)
        return next((reading.step for reading in verdicts if reading), None)

    @property
    def metrics(self) -> dict[str, float]:
        """The last value of each named metric."""
        return {name: value for stretch in self.stretches for name, value in stretch.last_metrics.items()}


def _may_store(status: Status, names: set[str]) -> bool:
    """Tell whether these metrics may be stored. A name is a rank's own text, and so may hold a secret."""
    plan, recorded = status.run.plan, (status.progress or {}).get("metrics", {})
    knows_secrets = not lacking(plan, load_secrets(plan, Findings()))
    return is_ours(status.run) and (knows_secrets or names <= {*METRIC_NAMES, *recorded})


def _stretch(status: Status, stage: str, attempt: int, rank: int, start: int, end: int | None) -> Stretch:
    """Read one attempt's part of a log. `end` is where the next one's starts, if there is one."""
    run, size = status.run, size_of(status.run.rank_log(stage, rank))
    is_growing = status.is_live and stage in status.history.active
    reader = metrics_reader(run, stage, attempt, rank, start)
    if reader.read(size if end is None else end) >= WORTH_STORING_BYTES and _may_store(status, reader.names):
        store_metrics(run, stage, attempt, rank, reader)
    stretch = reader.finish(final=not is_growing or (end is not None and end < size))
    stretch.has_ended = not is_growing or end is not None
    return stretch


class LogPart(NamedTuple):
    """One attempt's part of the log that gives a stage's progress. `end` is where the next one's starts."""

    attempt: int
    rank: int
    start: int
    end: int | None


def log_parts(status: Status, stage: str, rank: int | None = None) -> list[LogPart]:
    history = status.history
    starts = [
        (record.started.number, event.offsets)
        for record in history.attempts
        for event in record.later
        if isinstance(event, events.StageStarted) and event.stage == stage
    ]
    snapshots = [event.snapshot for event in history.of_kind(events.StageEnded) if event.stage == stage]
    if rank is None and (rank := next((one["rank"] for one in reversed(snapshots) if one), None)) is None:
        now = status.progress or {}
        rank = now["rank"] if now.get("stage") == stage else min(starts[0][1], default=0)
    offsets = [at.get(rank, 0) for _, at in starts]
    spans = zip(starts, offsets, [*offsets[1:], None], strict=True)
    return [LogPart(attempt, rank, start, end) for (attempt, _), start, end in spans]


def _stage_curves(status: Status, stage: str) -> Curves:
    history, parts = status.history, log_parts(status, stage)
    stretches = [_stretch(status, stage, *part) for part in parts]
    saved = {
        event.step
        for event in history.of_kind(events.CheckpointSaved)
        if event.stage == stage and event.step is not None
    }
    read = [
        stretch
        for stretch in stretches
        if stretch.train.last or stretch.val.last or stretch.rate_count or stretch.last_metrics
    ]
    failure, elsewhere = status.failure, None
    if (
        failure
        and (failure.kind, failure.stage) == ("nan", stage)
        and failure.rank is not None
        and failure.rank != parts[0].rank
    ):
        elsewhere = _stretch(status, stage, *log_parts(status, stage, failure.rank)[-1])
    return Curves(stage, read, sorted(saved), elsewhere)


def evaluated_readings(status: Status) -> list[tuple[int, Reading]]:
    """List what was measured of each checkpoint, by its step. Those of no known step are counted."""
    step, found = 0, dict[int, dict[str, float]]()
    for event in status.history.evaluations:
        step = step + 1 if event.step is None else event.step
        values = {name: math.nan if value is None else value for name, value in event.metrics.items()}
        found[step] = found.get(step, {}) | values
    return [
        (step, Reading(val_loss=values.pop("val_loss", None), metrics=values)) for step, values in sorted(found.items())
    ]


def read_curves(status: Status) -> list[Curves]:
    """Read each stage's curves, in order. Stages that printed no loss or metric are left out."""
    history, plan = status.history, status.run.plan
    started = [stage.name for stage in plan.stages if stage.name in history.stages and not stage.is_beside]
    each = [_stage_curves(status, stage) for stage in started]
    evaluated = [trainer_for(plan.stages, plan.stage(event.stage)).name for event in history.evaluations[-1:]]
    for joined in (curves for curves in each if curves.stage in evaluated):
        joined.is_evaluated, joined.stretches = True, joined.stretches or [Stretch(history.attempt)]
        for step, reading in evaluated_readings(status):
            begun = [stretch for stretch in joined.stretches if (stretch.first_step or 0) <= step]
            (begun or joined.stretches[:1])[-1].record(step, reading)
    return [curves for curves in each if curves.stretches]
