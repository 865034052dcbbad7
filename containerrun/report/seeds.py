"""Averages a ranking over seeds, and calls a winner only where its lead is larger than the spread.

The winner must lead each other row by more than their two spreads together, with all its runs succeeded and none live.
Runs whose code or packages differ get rows of their own, unless `code` or `packages` is averaged over too.
"""

import re
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from containerrun.config.placeholders import as_text
from containerrun.errors import Error
from containerrun.record.states import State
from containerrun.report.differences import all_versions
from containerrun.report.ranking import RankedRun, Ranking, figure_text
from containerrun.text import some, suggestion


@dataclass
class Group:
    """The runs that differ only in the params that are averaged over."""

    name: str
    params: dict[str, Any]
    counted: list[RankedRun] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    left_out: list[RankedRun] = field(default_factory=list)
    """Those that have not succeeded or lack the figure. A run that was cut short says nothing about its end."""

    @property
    def mean(self) -> float | None:
        return statistics.mean(self.values) if self.values else None

    @property
    def spread(self) -> float | None:
        """The sample's standard deviation."""
        return statistics.stdev(self.values) if len(self.values) > 1 else None

    @property
    def label(self) -> str:
        return " ".join(filter(None, [self.name, *(f"{key}={as_text(value)}" for key, value in self.params.items())]))


class Means(NamedTuple):
    groups: list[Group]
    """Best first."""
    ranking: Ranking
    over: str
    params: list[str]

    def _doubt(self) -> str:
        if len(having := [group for group in self.groups if group.values]) < 2:
            return "fewer than two combinations have a result"
        best, *others = having
        if lone := [group.label for group in having[:2] if group.spread is None]:
            return f"{some(lone)} has only one result, so its spread is not known"
        for other in others:
            lead, spread = abs((best.mean or 0) - (other.mean or 0)), (best.spread or 0) + (other.spread or 0)
            if lead <= spread:
                return f"{best.label} leads {other.label} by {lead:.3g}, which is within the spread ({spread:.3g})"
        if any(entry.status.is_live for group in self.groups for entry in group.left_out):
            return "some runs have not ended"
        return f"{best.label} has the best mean, but not all of its runs gave a result" * bool(best.left_out)

    @property
    def winner(self) -> Group | None:
        return None if self._doubt() else self.groups[0]

    @property
    def verdict(self) -> str:
        if doubt := self._doubt():
            return f"Too close to call: {doubt}." if "within" in doubt else f"Too soon to call: {doubt}."
        return f"The winner is {self.groups[0].label}: its lead is larger than the spread."

    def figures(self, group: Group) -> list[str]:
        """Format a group's mean, spread and number."""
        spread = "" if group.spread is None else f"{group.spread:.3g}"
        return [figure_text(self.ranking.by, group.mean), spread, str(len(group.values))]

    def as_json(self) -> list[dict[str, Any]]:
        winner = self.winner
        return [
            {"name": (group.counted + group.left_out)[0].status.run.plan.name, "params": group.params}
            | {"metric": self.ranking.by, "mean": group.mean, "spread": group.spread, "n": len(group.values)}
            | {"winner": group is winner, "runs": [entry.status.run.label for entry in group.counted]}
            | {"left_out": [entry.status.run.label for entry in group.left_out]}
            for group in self.groups
        ]


def _with_derived(over: list[str], ranking: Ranking) -> set[str]:
    """Add the params that are worked out from these, such as `out = "model-${seed}"`."""
    found = list(over)
    for name in found:  # which grows
        uses = re.compile(rf"\$\{{[^}}]*\b{re.escape(name)}\b")
        texts = (pair for entry in ranking.entries for pair in entry.status.run.plan.config.params.items())
        found += {key for key, text in texts if key not in found and uses.search(as_text(text))}
    return set(found)


def _version_labels(ranking: Ranking) -> dict[str, list[str]]:
    """Label the runs by their code and packages, where those differ. Data may well go with the seed or the fold."""
    found = all_versions([entry.status for entry in ranking.entries])
    known = (own for own in found if own.what == "code" or (own.what == "packages" and not own.unknown))
    return {own.what: own.labels for own in known if own.files and own.what not in ranking.params}


def mean_over(ranking: Ranking, typed: Sequence[str]) -> Means:
    over = [name.strip().removeprefix("params.") for text in typed for name in text.split(",")]
    versions = _version_labels(ranking)
    for name in (name for name in over if name not in (*ranking.params, "code", "packages")):
        have = f"They differ in: {', '.join(ranking.params)}." if ranking.params else "They differ in no param."
        raise Error(f"--mean-over: these runs do not differ in {name}. {suggestion(name, ranking.params, have)}")
    if ranking.by in ranking.params:
        raise Error(f"--mean-over needs a figure to average, and {ranking.by} is a param. Give --sort a metric.")
    averaged = _with_derived(over, ranking)
    params = [name for name in (*ranking.params, *versions) if name not in averaged]
    has_several_names = len({entry.status.run.plan.name for entry in ranking.entries}) > 1
    groups: dict[tuple[str, ...], Group] = {}
    for at, entry in enumerate(ranking.entries):
        if entry.status.history.is_undecided:
            continue
        values = entry.params | {what: labels[at] for what, labels in versions.items()}
        name, own = entry.status.run.plan.name * has_several_names, {key: values[key] for key in params}
        group = groups.setdefault((name, *map(as_text, own.values())), Group(name, own))
        if entry.status.state == State.SUCCEEDED and (value := entry.value(ranking.by)) is not None:
            group.counted.append(entry)
            group.values.append(value)
        else:
            group.left_out.append(entry)
    sign = -1 if ranking.highest_first else 1
    ordered = sorted(groups.values(), key=lambda group: (not group.values, sign * (group.mean or 0)))
    return Means(ordered, ranking, ", ".join(over), params)
