"""Ranks runs, best first, for `compare` and for a sweep's report."""

import math
import re
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from containerrun.config.objective import Objective, words_of
from containerrun.config.placeholders import as_text
from containerrun.errors import Error
from containerrun.plan.model import Plan
from containerrun.record import notes
from containerrun.report.goodput import Goodput, gpu_hours, read_attempts, read_goodput, running_seconds
from containerrun.status import score
from containerrun.status.model import Status

LOSSES = ("val_loss", "loss")
_ALWAYS = (*LOSSES, "step", "gpu_hours", "goodput", "seconds")
_MORE_IS_BETTER = re.compile(
    r"(?i)(^|[\W_])(acc(uracy)?\d*|top\d|hellaswag|mfu|goodput|f1|auc|auroc|map|m?iou|bleu|rouge\w*|psnr|ssim"
    r"|precision|recall|reward|score|core|step|tokens_per_second)($|[\W_])"
)


@dataclass
class RankedRun:
    status: Status
    params: dict[str, Any]
    """Those that differ between the runs."""
    figures: dict[str, float | None]
    goodput: Goodput
    short_name: str = ""
    """With the id only where another of the runs has the same name and tag."""

    @property
    def has_diverged(self) -> bool:
        return bool(self.status.failure and self.status.failure.kind == "nan")

    @cached_property
    def note(self) -> str:
        return notes.read(self.status.run)

    def value(self, name: str) -> Any:
        """Look up a figure, or else a param."""
        return self.figures[name] if name in self.figures else self.params.get(name)

    def as_json(self) -> dict[str, Any]:
        return self.status.as_json() | {
            "params": self.params,
            "metrics": {name: value for name, value in self.figures.items() if name not in _ALWAYS[2:]},
            "gpu_hours": self.figures["gpu_hours"],
            "running_seconds": self.figures["seconds"],
            "goodput": self.goodput.as_json(),
        }


class Ranking(NamedTuple):
    entries: list[RankedRun]
    by: str
    highest_first: bool
    params: list[str]
    metrics: list[str]
    """The named metrics that any of the runs has."""

    @property
    def ranked(self) -> list[RankedRun]:
        """The runs that have a result to be ranked by."""
        return [entry for entry in self.entries if entry.value(self.by) is not None and not entry.has_diverged]

    @property
    def has_notes(self) -> bool:
        return any(entry.note for entry in self.entries)

    @property
    def known_figures(self) -> list[str]:
        """The figures that are worth a column."""
        names = ["loss", "val_loss", *self.metrics, "gpu_hours", "goodput", *["seconds"] * (self.by == "seconds")]
        values = {name: {entry.figures.get(name) for entry in self.entries} - {None} for name in names}
        return [name for name in names if name == self.by or values[name] - ({0} if name == "gpu_hours" else set())]

    @property
    def order_text(self) -> str:
        return f"{self.by}, {'highest' if self.highest_first else 'lowest'} first"


def _overrides(plan: Plan) -> dict[str, str]:
    return {key.strip(): text for key, _, text in (override.partition("=") for override in plan.overrides)}


def _differing_params(plans: list[Plan]) -> list[dict[str, Any]]:
    """Find each run's values of the params that differ, and of the other keys that were given with --set."""
    params = {name: None for plan in plans for name in plan.config.params}
    keys = {key: None for plan in plans for key in _overrides(plan) if key.removeprefix("params.") not in params}

    def values(plan: Plan) -> dict[str, Any]:
        typed = _overrides(plan)
        found = {name: plan.values.get(name) if name in plan.config.params else None for name in params}
        # The settings leave out a key that is at its default.
        found |= {key: plan.settings.get(key, typed.get(key)) for key in keys}
        return found | {"ARGS": plan.args or None}

    each = list(map(values, plans))
    differing = [name for name in each[0] if len({as_text(own[name]) for own in each}) > 1] if each else []
    return [{name: own[name] for name in differing} for own in each]


def _entry(status: Status, params: dict[str, Any], objective: Objective) -> RankedRun:
    progress, attempts = status.progress or {}, read_attempts(status)
    goodput = read_goodput(status, attempts)
    own = score.figures_of(status, objective)
    figures = {
        **own,
        **{name: own.get(name) for name in LOSSES},
        "step": progress.get("step"),
        "gpu_hours": gpu_hours(attempts),
        "seconds": running_seconds(attempts),
        "goodput": goodput.fraction,
    }
    return RankedRun(status, params, figures, goodput)


def _asked(sort: str, objective: Objective | None, params: list[str]) -> Objective:
    """Read --sort. With no direction, that is the objective's, or else what the name suggests."""
    by, colon, direction = sort.partition(":")
    by = by.removeprefix("metrics.")
    if colon and direction not in ("min", "max"):
        raise Error(f"--sort: write {by}:min for the lowest first, or {by}:max for the highest.")
    if not colon and objective and objective.among([by]):
        return Objective(by, objective.maximize)
    return Objective(by, direction == "max" if colon else by not in params and bool(_MORE_IS_BETTER.search(by)))


def _column(entries: list[RankedRun], objective: Objective) -> str | None:
    """Name the objective's column. Where runs spell it in different ways, each one's value is copied there."""
    name = objective.among(name for entry in entries for name in entry.figures)
    for entry in entries if name else ():
        entry.figures.setdefault(name or "", score.value_in(entry.figures, objective))
    return name


def rank(statuses: list[Status], sort: str | None = None, objective: Objective | None = None) -> Ranking:
    """Sort the runs by their objective, or by a figure or a param. Those that lack it or diverged go last."""
    decided = [status for status in statuses if not status.history.is_undecided]
    found = _differing_params([status.run.plan for status in decided])
    names, params = list(found[0]) if found else [], dict(zip(map(id, decided), found, strict=True))
    asked = _asked(sort, objective, names) if sort else objective or score.objective_of(statuses)
    is_metric = asked.name not in (*names, *_ALWAYS) and bool(words_of(asked.name))
    sought = asked if is_metric else Objective()
    entries = [_entry(status, params.get(id(status), dict.fromkeys(names)), sought) for status in statuses]
    runs_of = Counter(str(status.run.plan.identity) for status in statuses)
    for entry in entries:
        identity = str(entry.status.run.plan.identity)
        entry.short_name = identity if runs_of[identity] == 1 else entry.status.run.label
    column = asked.name if sort and asked.name in names else _column(entries, asked)
    if sort and not column:
        raise Error(f"--sort: {score.not_given(asked.name, statuses, [*_ALWAYS, *names])}")
    if objective and not sort:
        score.check_given(statuses, objective)
    by, highest_first = column or asked.name, asked.maximize
    metrics = list({name: None for entry in entries for name in entry.figures if name not in _ALWAYS})
    metrics.sort(key=lambda name: name != by)
    having = [entry for entry in entries if entry.value(by) is not None]

    def order(entry: RankedRun) -> tuple[float, str]:
        value = entry.value(by)
        return (value, "") if isinstance(value, int | float) else (math.inf, as_text(value))

    having.sort(key=order, reverse=highest_first)
    having.sort(key=lambda entry: entry.has_diverged and by not in names)
    return Ranking(having + [entry for entry in entries if entry.value(by) is None], by, highest_first, names, metrics)


def figure_text(name: str, value: float | None) -> str:
    if value is None:
        return ""
    if name == "goodput":
        return f"{value:.0%}"
    if name == "step":
        return f"{value:.0f}"
    return f"{value:.4f}" if name in LOSSES and 1e-3 <= abs(value) < 1e5 else f"{value:.4g}"
