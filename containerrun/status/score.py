"""Gives a run's score: the last value of its objective. All that ranks, promotes or keeps runs asks here.

A name that no run has given is an error that lists those there are. No model is then replaced, and no run pruned.
Where a run has no plain `accuracy`, that name means the validation's figure, or else the test's.
"""

import math
from collections.abc import Iterable, Iterator

from containerrun.config.objective import Objective, parse
from containerrun.diagnosis.progress import Snapshot, parser_for
from containerrun.errors import Error
from containerrun.logs.files import read_range
from containerrun.logs.named import labels_in
from containerrun.record import events
from containerrun.record.layout import size_of
from containerrun.status.model import Status
from containerrun.text import suggestion

Figures = dict[str, float | None]
"""The last value of each loss and metric. None if that was not finite."""
_TAIL_BYTES = 1 << 18


def _snapshots(status: Status) -> list[Snapshot]:
    """Lists each stage's latest progress, in the order in which the stages gave it."""
    latest: dict[str, Snapshot] = {}
    ended = (event.snapshot for event in status.history.of_kind(events.StageEnded))
    for snapshot in filter(None, [*ended, status.progress]):
        latest.pop(snapshot["stage"], None)
        latest[snapshot["stage"]] = snapshot
    return list(latest.values())


def _finite(values: dict[str, float]) -> Figures:
    return {name: value if math.isfinite(value) else None for name, value in values.items()}


def _log_tails(status: Status) -> Iterator[tuple[str, bytes]]:
    ranks = {snapshot["stage"]: snapshot["rank"] for snapshot in _snapshots(status)}
    for stage, start in status.history.stages.items():
        if start.offsets and not (start.is_build or status.run.plan.stage(stage).is_beside):
            log = status.run.rank_log(stage, ranks.get(stage, min(start.offsets)))
            offset = max(0, size_of(log) - _TAIL_BYTES)
            tail = read_range(log, offset, _TAIL_BYTES)
            yield stage, tail.partition(b"\n")[2] if offset else tail


def figures_of(status: Status, objective: Objective | None = None) -> Figures:
    """Gathers the figures of all stages and evaluations. The logs are read for an objective that the run lacked."""
    figures: Figures = {}
    for snapshot in _snapshots(status):
        figures |= snapshot.get("metrics") or {}
        figures |= {name: snapshot[name] for name in ("loss", "val_loss") if name in snapshot}
    for evaluation in status.history.evaluations:
        figures |= evaluation.metrics
    is_other = objective and not objective.is_loss and objective.name != parse(status.run.plan.config.objective).name
    if objective and is_other and not objective.among(figures):
        for stage, tail in _log_tails(status):
            for reading in parser_for(status.run, stage, objective.name).read_all(tail):
                if name := objective.among(reading.metrics or ()):
                    figures |= _finite({name: (reading.metrics or {})[name]})
    return figures


def value_in(figures: Figures, objective: Objective) -> float | None:
    return figures.get(objective.among(figures) or "")


def score(status: Status, objective: Objective) -> float | None:
    """Returns the objective's last value, or None if the run gave no finite one or has diverged."""
    if status.failure and status.failure.kind == "nan":
        return None
    return value_in(figures_of(status, objective), objective)


def stated_objective(statuses: list[Status]) -> Objective | None:
    """Returns the objective of the newest run that has the key."""
    stated = (status for status in statuses if status.run.plan.config.objective)
    newest = max(stated, key=lambda status: status.history.started_at or "", default=None)
    return parse(newest.run.plan.config.objective) if newest else None


def objective_of(statuses: list[Status]) -> Objective:
    """Returns the runs' objective, or else the lowest val_loss, or else the lowest loss."""
    if stated := stated_objective(statuses):
        return stated
    return Objective("val_loss" if any(figures_of(one).get("val_loss") is not None for one in statuses) else "loss")


def best_first(statuses: list[Status], objective: Objective) -> list[Status]:
    """Sorts the runs that have a score."""
    scored = [(objective.cost(value), one) for one in statuses if (value := score(one, objective)) is not None]
    return [status for _, status in sorted(scored, key=lambda pair: pair[0])]


def not_given(name: str, statuses: list[Status], known: Iterable[str] = ()) -> str:
    """Says that no run has given a metric, and which there are."""
    names = [*known, *(name for status in statuses for name in figures_of(status))]
    tails = (tail[-4096:].decode(errors="replace") for status in statuses[:3] for _, tail in _log_tails(status))
    names = list(dict.fromkeys([*names, *(label for tail in tails for label in labels_in(tail)[-12:])]))
    have = f"There are: {', '.join(names)}." if names else "There is no metric at all."
    how = f"Have the script print `{name} 0.5`, send it to TensorBoard or W&B, or name it in progress_regex."
    return f"no run has given {name}. {have} {suggestion(name, names, how)}"


def check_given(statuses: list[Status], objective: Objective) -> None:
    """Raises Error if a run has succeeded, and yet none has given the objective."""
    if any(not status.exit_code for status in statuses) and not any(
        objective.among(figures_of(status, objective)) for status in statuses
    ):
        raise Error(f"objective: {not_given(objective.name, statuses)}")
