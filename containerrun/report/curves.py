"""Reads each stage's loss and throughput from the kept metrics and whatever its log has beyond them."""

from dataclasses import dataclass

from containerrun.diagnosis.progress import WORTH_STORING_BYTES, metrics_reader, store_metrics
from containerrun.errors import Findings
from containerrun.logs.fields import METRIC_NAMES
from containerrun.logs.metrics import Losses, Stretch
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


def _stage_curves(status: Status, stage: str) -> Curves:
    history = status.history
    starts = [
        (record.started.number, event.offsets)
        for record in history.attempts
        for event in record.later
        if isinstance(event, events.StageStarted) and event.stage == stage
    ]
    snapshots = [event.snapshot for event in history.of_kind(events.StageEnded) if event.stage == stage]
    lead = next((snapshot["rank"] for snapshot in reversed(snapshots) if snapshot), None)
    if lead is None:
        now = status.progress or {}
        lead = now["rank"] if now.get("stage") == stage else min(starts[0][1])
    offsets = [at.get(lead, 0) for _, at in starts]
    stretches = [
        _stretch(status, stage, attempt, lead, start, end)
        for (attempt, _), start, end in zip(starts, offsets, [*offsets[1:], None], strict=True)
    ]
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
        and failure.rank != lead
    ):
        attempt, last_offsets = starts[-1]
        elsewhere = _stretch(status, stage, attempt, failure.rank, last_offsets.get(failure.rank, 0), None)
    return Curves(stage, read, sorted(saved), elsewhere)


def read_curves(status: Status) -> list[Curves]:
    """Read each stage's curves, in order. Stages that printed no loss or metric are left out."""
    started = [stage.name for stage in status.run.plan.stages if stage.name in status.history.stages]
    return [curves for stage in started if (curves := _stage_curves(status, stage)).stretches]
