"""Draws means over seeds, each with its spread."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy
from matplotlib.axes import Axes

from containerrun.logs.metrics import Series, Stretch
from containerrun.report.curves import Curves
from containerrun.report.plots import GREY, Chart, LegendKey, colour, label_steps, make_chart
from containerrun.report.seeds import Group, Means
from containerrun.report.sweep_plots import MARKED, Line, line_of
from containerrun.text import printable

_SIZE = (5.35, 2.9)
_MOST_GROUPS, _LABEL_WIDTH = 12, 24


def _draw_spreads(groups: list[Group], axes: Axes) -> list[LegendKey]:
    for at, group in enumerate(groups):
        ink, values = colour(at) if at < MARKED else GREY, numpy.clip(group.values, -1e30, 1e30)
        axes.plot([at + 0.12] * len(values), values, "o", color=ink, markersize=3.5, markerfacecolor="none", alpha=0.7)
        spread = values.std(ddof=1) if len(values) > 1 else None
        axes.errorbar(at, values.mean(), spread, fmt="o", color=ink, markersize=6, capsize=4)
    # The table above has the names of the params.
    labels = [" ".join(word.rpartition("=")[2] for word in printable(group.label).split()) for group in groups]
    is_crowded = len(labels) * max(map(len, labels)) > 64
    shown = [str(at + 1) if is_crowded else label[:_LABEL_WIDTH] for at, label in enumerate(labels)]
    axes.set_xticks(range(len(groups)), shown)
    axes.set_xlim(-0.5, len(groups) - 0.5)
    axes.set_xlabel("row of the table" if is_crowded else printable(", ".join(groups[0].params)))
    return [LegendKey("dot", GREY, "one run")]


def _draw_bands(lines: list[tuple[Group, list[Line]]], axes: Axes) -> list[LegendKey]:
    legend = []
    for at, (group, own) in enumerate(lines):
        first, last = (max(line[0][0] for line in own), min(line[-1][0] for line in own)) if own else (1, 0)
        if not (steps := [x for line in own[:1] for x, _ in line if first <= x <= last]):
            continue
        each = [numpy.interp(steps, [x for x, _ in line], [y for _, y in line]) for line in own]
        mean = numpy.mean(each, axis=0)
        look: Any = {"color": colour(at), "zorder": 9 - at} if at < MARKED else {"color": GREY, "alpha": 0.35}
        axes.plot(steps, mean, marker="o" if len(steps) < 3 else "", markersize=3, **look)
        if at < MARKED:
            spread = numpy.array([statistics.stdev(ys) if len(own) > 1 else 0 for ys in numpy.transpose(each).tolist()])
            axes.fill_between(steps, mean - spread, mean + spread, color=colour(at), alpha=0.16, linewidth=0)
            legend.append(LegendKey("line", colour(at), group.label))
    label_steps(axes)
    return legend + [LegendKey("line faded", GREY, "others")] * (len(lines) > MARKED)


def charts(means: Means, curves: list[Curves | None]) -> list[Chart]:
    """Draw the result of each combination, and its mean curves. `curves` are in the order of the ranking."""
    if not (groups := [group for group in means.groups if group.values][:_MOST_GROUPS]):
        return []
    by, curves_of = means.ranking.by, dict(zip(map(id, means.ranking.entries), curves, strict=True))
    found = [make_chart(by, "mean and spread", partial(_draw_spreads, groups), _SIZE, own_x=True)]
    series: dict[str, Callable[[Stretch], Series]] = {by: lambda stretch: stretch.metrics.get(by, Series())}
    series |= {"val_loss": lambda stretch: stretch.val.series, "loss": lambda stretch: stretch.train.series}
    for name, series_of in series.items():
        own = ([curves_of[id(entry)] for entry in group.counted] for group in groups)
        lines = [[line for one in each if one and (line := line_of(one, series_of))] for each in own]
        if any(lines):
            draw = partial(_draw_bands, list(zip(groups, lines, strict=True)))
            found.append(make_chart(name, "by step", draw, _SIZE))
    return found
