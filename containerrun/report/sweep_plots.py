"""Draws many runs: the best few in colour over the rest in grey, and the result against each param."""

import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, NullLocator

from containerrun.config.placeholders import as_text
from containerrun.logs.metrics import Series, Stretch
from containerrun.record.states import State
from containerrun.report.curves import Curves
from containerrun.report.plots import GREY, RED, Chart, LegendKey, colour, label_steps, make_chart
from containerrun.report.ranking import RankedRun, Ranking
from containerrun.text import printable

MARKED = 3
_HALF, _THIRD = (5.35, 2.7), (3.5, 2.3)
_MOST_POINTS, _MOST_TICKS, _MOST_PARAMS = 120, 10, 12
Line = list[tuple[float, float]]


def line_of(curves: Curves, series_of: Callable[[Stretch], Series]) -> Line:
    """Smooth the kept steps to a number of points that fifty lines can afford."""
    points: Line = []
    for stretch in curves.stretches:
        if own := [(point.x, point.mean) for point in series_of(stretch).points()]:
            points = [point for point in points if point[0] < own[0][0]] + own
    size = len(points) // _MOST_POINTS + 1
    groups = (zip(*points[at : at + size], strict=True) for at in range(0, len(points), size))
    return [(statistics.fmean(xs), statistics.fmean(ys)) for xs, ys in groups]


def _fence(values: list[float]) -> tuple[float, float]:
    """Find the range of the values, less those so far out that they would flatten the others."""
    low, _, high = statistics.quantiles(values, method="inclusive") if len(values) > 4 else (0, 0, 0)
    kept = [value for value in values if low == high or low - 5 * (high - low) <= value <= high + 5 * (high - low)]
    return min(kept), max(kept)


def _set_range(axes: Axes, low: float, high: float) -> None:
    margin = (high - low) * 0.07 or abs(high) * 0.05 or 1
    axes.set_ylim(low - margin, high + margin)


def _draw_lines(
    lines: list[tuple[RankedRun, Line]], best: list[RankedRun], is_loss: bool, axes: Axes
) -> list[LegendKey]:
    legend = []
    for entry, line in lines:
        place = next((at for at, other in enumerate(best) if other is entry), None)
        look: Any = {"color": GREY, "alpha": 0.35, "linewidth": 0.8}
        if place is not None:
            look = {"color": colour(place), "linewidth": 1.3 if place else 2.4, "zorder": 9 - place}
            legend.append(LegendKey("line", colour(place), entry.short_name + " (best)" * (not place)))
        axes.plot(*zip(*line, strict=True), marker="o" if len(line) < 3 else "", markersize=3, **look)
    # Every loss starts high, and what tells the runs apart comes later.
    sound = [line for entry, line in lines if not entry.has_diverged] or [line for _, line in lines]
    shown = [[y for _, y in line[len(line) // 8 * is_loss :]] for line in sound]
    _set_range(axes, min(map(min, shown)), max(_fence([max(ys) for ys in shown])[1], *shown[0]))
    label_steps(axes)
    return legend + [LegendKey("line faded", GREY, "others")] * (len(lines) > len(legend))


def curve_charts(ranking: Ranking, curves: list[Curves | None]) -> tuple[list[Chart], list[Chart]]:
    """Draw the charts of the losses, and those of the named metrics. `curves` are in the ranking's order."""

    def chart(title: str, series_of: Callable[[Stretch], Series], *, is_loss: bool) -> list[Chart]:
        pairs = zip(ranking.entries, curves, strict=True)
        lines = [(entry, line) for entry, own in pairs if own and (line := line_of(own, series_of))]
        draw = partial(_draw_lines, lines, ranking.ranked[:MARKED], is_loss)
        return [make_chart(title, "", draw, _HALF)] if lines else []

    def named(name: str, stretch: Stretch) -> Series:
        return stretch.metrics.get(name, Series())

    losses = chart("Validation loss", lambda stretch: stretch.val.series, is_loss=True)
    losses += chart("Training loss", lambda stretch: stretch.train.series, is_loss=True)
    names = dict.fromkeys(name for own in curves if own for name in own.metrics)
    metrics = [made for name in names for made in chart(name, partial(named, name), is_loss=False)]
    first = [made for made in metrics if made.title == ranking.by]
    return first + losses, [made for made in metrics if made not in first]


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and abs(value) < 1e30


def _place_values(axes: Axes, values: list[Any]) -> list[float]:
    """Decide where each value goes. A few values get a column each, and many numbers a scale."""
    are_numbers = all(map(_is_number, values))
    distinct = list(dict.fromkeys(map(as_text, sorted(values, key=None if are_numbers else as_text))))
    if are_numbers and len(distinct) > _MOST_TICKS:
        if min(values) > 0 and max(values) / min(values) > 20:
            axes.set_xscale("log")
            axes.xaxis.set_minor_locator(NullLocator())
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
        return values
    labels = [f"{float(t):.3g}" if are_numbers and "." in t[:-6] else printable(t) or "unset" for t in distinct]
    labels = [label if len(label) <= 12 else "\N{HORIZONTAL ELLIPSIS}" + label[-11:] for label in labels]
    every = -(-len(labels) // _MOST_TICKS)
    is_crowded = len(labels[::every]) * (max(map(len, labels)) + 1) > 36
    slant: Any = {"rotation": 30, "ha": "right", "rotation_mode": "anchor", "size": 7.5} if is_crowded else {}
    axes.set_xticks(range(len(labels))[::every], labels[::every], **slant)
    axes.set_xlim(-0.5, len(labels) - 0.5)
    return [distinct.index(as_text(value)) for value in values]


def _draw_against(ranking: Ranking, param: str, axes: Axes) -> list[LegendKey]:
    entries, diverged = ranking.ranked, [entry for entry in ranking.entries if entry.has_diverged]
    results = [max(-1e30, min(1e30, entry.value(ranking.by))) for entry in entries]
    places = _place_values(axes, [entry.params[param] for entry in entries + diverged])
    crosses, edge = places[len(entries) :], 0.02 if ranking.highest_first else 0.98
    axes.plot(crosses, [edge] * len(crosses), "x", color=RED, markersize=5, transform=axes.get_xaxis_transform())
    low, high = _fence(results)
    low, high = min(low, results[0]), max(high, results[0])
    columns: dict[float, list[float]] = {}
    for at, (entry, x, y) in enumerate(zip(entries, places, results, strict=False)):
        ink = colour(at) if at < MARKED else GREY
        look: Any = {"markersize": 7 if not at else 5, "alpha": 1 if at < MARKED else 0.6, "zorder": 9 - min(at, 5)}
        look |= {} if entry.status.state == State.SUCCEEDED else {"markerfacecolor": "none"}
        axes.plot(x, max(low, min(high, y)), "^" if y > high else "v" if y < low else "o", color=ink, **look)
        columns.setdefault(x, []).append(y)
    if len(columns) < len(entries):
        medians = sorted((x, max(low, min(high, statistics.median(ys)))) for x, ys in columns.items())
        axes.plot(*zip(*medians, strict=True), ":", color=GREY, linewidth=1)
    _set_range(axes, low, high)
    return []


def param_charts(ranking: Ranking) -> list[Chart]:
    if not ranking.ranked or ranking.by in ranking.params:
        return []
    return [
        make_chart(f"{ranking.by} by {param}", "", partial(_draw_against, ranking, param), _THIRD, own_x=True)
        for param in ranking.params[:_MOST_PARAMS]
    ]
