"""Draws the report's charts as SVG. Legends are left to the page, where text wraps and can be selected."""

import io
import math
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from itertools import pairwise
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullLocator

from containerrun.logs.metrics import Point, Series
from containerrun.record import events
from containerrun.record.events import seconds_of
from containerrun.report.curves import Curves
from containerrun.report.gpus import MOST_LINES
from containerrun.report.summary import Summary

_COLOURS = ("#2f6fde", "#e8710a", "#18a06a", "#c4409b", "#7c5cdb", "#0fa3b8", "#b59a00", "#a0603c", "#d93a3a")
GREY, RED = "#7d8694", "#d93a3a"
_STYLE: Any = {
    "svg.fonttype": "none",
    "svg.hashsalt": "containerrun",
    "text.parse_math": False,
    "font.size": 9,
    "lines.linewidth": 1.4,
    "axes.grid": True,
    "grid.alpha": 0.18,
    **{f"axes.spines.{side}": False for side in ("top", "right", "left")},
    **dict.fromkeys(("xtick.major.size", "ytick.major.size"), 0),
    **dict.fromkeys(("text.color", "axes.labelcolor", "axes.edgecolor", "xtick.color", "ytick.color"), GREY),
    "grid.color": GREY,
}
_GPU_CHARTS = (
    ("use", "GPU use", "%", 1),
    ("memory", "GPU memory", "GiB", 1024),
    ("power", "GPU power", "W", 1),
    ("temperature", "GPU temperature", "\N{DEGREE SIGN}C", 1),
)
_MOST_MARKS, _MOST_LABELS = 200, 12


class LegendKey(NamedTuple):
    """An entry of a legend. `shape` is a class in the page's style sheet."""

    shape: str
    colour: str
    text: str


class Chart(NamedTuple):
    title: str
    unit: str
    svg: str
    legend: list[LegendKey]
    wide: bool


def colour(number: int) -> str:
    return _COLOURS[number % len(_COLOURS)]


def _tick(value: float, _: object) -> str:
    for unit, suffix in ((1e9, "G"), (1e6, "M")):
        if unit <= abs(value) < unit * 1000:
            return f"{value / unit:.7g}{suffix}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e6 else f"{value:.6g}"


def make_chart(
    title: str, unit: str, draw: Callable[[Axes], list[LegendKey]], size: tuple[float, float], *, own_x: bool = False
) -> Chart:
    """Draw one chart. With `own_x`, `draw` labels the x axis itself."""
    # The user's own matplotlibrc might hand labels to LaTeX. Glyphs are the browser's business, not matplotlib's.
    with matplotlib.rc_context(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        matplotlib.rcdefaults()
        matplotlib.rcParams.update(_STYLE)
        figure = Figure(figsize=size)
        width, height = size
        axes = figure.add_axes((0.72 / width, 0.42 / height, 1 - 0.9 / width, 1 - 0.5 / height))
        legend = list(dict.fromkeys(draw(axes)))
        for axis in (axes.yaxis,) if own_x else (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(_tick))
        svg = io.StringIO()
        figure.savefig(
            svg, format="svg", transparent=True, metadata=dict.fromkeys(("Creator", "Date", "Format", "Type"))
        )
    text = svg.getvalue()
    return Chart(title, unit, text[text.index("<svg") :], legend, width > 8)


def label_steps(axes: Axes) -> None:
    axes.set_xlabel("step")
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def _line(axes: Axes, points: list[Point], ink: str, alpha: float = 1) -> None:
    """Draw the means over a band from the lowest value to the highest."""
    if not points:
        return
    x, mean, low, high = zip(*points, strict=True)
    axes.plot(x, mean, color=ink, alpha=alpha, marker="o" if len(points) < 3 else "", markersize=3)
    if low != high:
        axes.fill_between(x, low, high, color=ink, alpha=0.16 * alpha, linewidth=0)


def _checkpoints(axes: Axes, places: list[float], ink: str) -> list[LegendKey]:
    places = places[::-1][:: len(places) // _MOST_MARKS + 1]
    axes.plot(places, [0.02] * len(places), "^", color=ink, markersize=5, transform=axes.get_xaxis_transform())
    return [LegendKey("triangle", GREY, "checkpoint")] if places else []


def _rules(axes: Axes, marks: list[tuple[float, str]], ink: str, style: str = "--") -> None:
    """Draw vertical lines. A label that would run into the one before is left out."""
    left, right = axes.get_xlim()
    taken = -math.inf
    for x, text in sorted(marks)[-_MOST_MARKS:]:
        axes.axvline(x, color=ink, linestyle=style, linewidth=0.9)
        if len(marks) <= _MOST_LABELS and x - taken > (right - left) / 35:
            taken, place = x, axes.get_xaxis_transform()
            axes.text(x, 0.98, text[:24], transform=place, rotation=90, va="top", ha="right", size=8, color=ink)


def _by_step(axes: Axes, curves: Curves, ink: str, series: Iterable[Series], *, dots: bool = False) -> list[LegendKey]:
    """Draw each attempt's series. The steps that a later attempt took again are faded."""
    legend = []
    for number, line in enumerate(series):
        later = [stretch.first_step for stretch in curves.stretches[number + 1 :] if stretch.first_step is not None]
        points, cut = line.points(), min(later, default=math.inf)
        kept = [point for point in points if point.x < cut]
        redone = points[len(kept) :]
        for part, alpha in ((kept, 1.0), (kept[-1:] + redone if redone else [], 0.3)):
            if dots and part:
                x, y = [point.x for point in part], [point.mean for point in part]
                look: Any = {"markersize": 4.5 if len(points) < 100 else 2, "markerfacecolor": "white", "alpha": alpha}
                axes.plot(x, y, "o:", color=ink, linewidth=0.9, zorder=3, **look)
            else:
                _line(axes, part, ink, alpha)
        legend += [LegendKey("line faded", GREY, "steps that were taken again")] if redone else []
    return legend


def _step_marks(axes: Axes, runs: list[tuple[Summary, str, Curves]]) -> list[LegendKey]:
    legend = []
    for _, ink, curves in runs:
        legend += _checkpoints(axes, list(curves.checkpoint_steps), ink)
        starts = [
            (stretch.first_step, f"attempt {stretch.attempt}") for stretch in curves.stretches if stretch.attempt > 1
        ]
        marks = [(float(step), text) for step, text in starts if step is not None]
        _rules(axes, marks, ink if len(runs) > 1 else GREY)
        if curves.diverged_at is not None:
            _rules(axes, [(curves.diverged_at, "diverged")], ink if len(runs) > 1 else RED, "-")
    label_steps(axes)
    return legend


def _stage_charts(runs: list[tuple[Summary, str, Curves]], suffix: str, overlaid: bool) -> list[Chart]:
    names = [LegendKey("line", ink, summary.status.run.label) for summary, ink, _ in runs if overlaid]

    def loss(axes: Axes) -> list[LegendKey]:
        legend, values = list(names), list[float]()
        for _, ink, curves in runs:
            train, val = (
                [stretch.train.series for stretch in curves.stretches],
                [stretch.val.series for stretch in curves.stretches],
            )
            val_ink = ink if overlaid else colour(1)
            legend += [LegendKey("line", GREY if overlaid else ink, "train")] if any(train) else []
            legend += [LegendKey("dot", GREY if overlaid else val_ink, "validation")] if any(val) else []
            legend += _by_step(axes, curves, ink, train) + _by_step(axes, curves, val_ink, val, dots=True)
            values += [
                value for series in train + val for point in series.points() for value in (point.low, point.high)
            ]
        if values and min(values) > 0 and (spread := max(values) / min(values)) > 10:
            axes.set_yscale("log")
            axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if spread < 1000 else (1,), numticks=10))
            axes.yaxis.set_minor_locator(NullLocator())
            axes.set_ylabel("log scale")
        return legend + _step_marks(axes, runs)

    def rate(axes: Axes) -> list[LegendKey]:
        for _, ink, curves in runs:
            _by_step(axes, curves, ink, [stretch.rate for stretch in curves.stretches])
        _step_marks(axes, runs)
        axes.set_ylim(0, axes.get_ylim()[1] * 1.1)
        return names

    def metric(name: str, axes: Axes) -> list[LegendKey]:
        for _, ink, curves in runs:
            _by_step(axes, curves, ink, [stretch.metrics.get(name, Series()) for stretch in curves.stretches])
        _step_marks(axes, runs)
        return names

    charts = [make_chart(f"Loss{suffix}", "", loss, (11, 3.3))]
    if any(curves.tokens_per_second for _, _, curves in runs):
        charts.append(make_chart(f"Throughput{suffix}", "tokens/s", rate, (11, 1.8)))
    for name in dict.fromkeys(name for _, _, curves in runs for name in curves.metrics):
        charts.append(make_chart(f"{name}{suffix}", "", partial(metric, name), (5.35, 2.2)))
    return charts


def _over_time(axes: Axes, series: Series, gap: float, ink: str, x_unit: float, y_unit: float) -> None:
    """Draw the samples as a line, which is broken where nothing was sampled."""
    points = series.points()
    cuts = [at for at in range(1, len(points)) if points[at].x - points[at - 1].x > gap + 2 * series.width]
    for start, end in pairwise([0, *cuts, len(points)]):
        _line(axes, [Point(x / x_unit, *(y / y_unit for y in ys)) for x, *ys in points[start:end]], ink)


def _time_marks(axes: Axes, summary: Summary, ink: str, unit: float) -> list[LegendKey]:
    history = summary.status.history
    origin = seconds_of(history.started_at) if history.started_at else 0
    marks = [((attempt.start - origin) / unit, f"attempt {attempt.number}") for attempt in summary.attempts[1:]]
    if (plan := summary.status.run.plan).pipeline:
        named = {stage.name for stage in plan.stages if not stage.background}
        starts = [event for event in history.of_kind(events.StageStarted) if event.stage in named]
        marks += [((event.seconds - origin) / unit, event.stage) for event in starts]
    _rules(axes, marks, ink)
    return _checkpoints(
        axes, [(event.seconds - origin) / unit for event in history.of_kind(events.CheckpointSaved)], ink
    )


def _gpu_chart(summaries: list[Summary], name: str, title: str, unit: str, y_unit: float) -> Chart:
    longest = max(summary.status.elapsed_seconds for summary in summaries)
    x_unit, x_name = (3600, "hours") if longest > 3 * 3600 else (60, "minutes") if longest > 180 else (1, "seconds")

    def draw(axes: Axes) -> list[LegendKey]:
        legend = []
        for number, summary in enumerate(summaries):
            usage, run = summary.usage, summary.status.run
            if len(summaries) > 1:
                lines = [(usage.together[name], colour(number), run.label)]
            elif len(usage.cards) > MOST_LINES:
                lines = [(usage.together[name], colour(0), f"mean and range of {len(usage.cards)} GPUs")]
            else:
                label = "node {0.node} GPU {0.index}" if len(run.plan.nodes) > 1 else "GPU {0.index}"
                lines = [(card.series[name], colour(at), label.format(card)) for at, card in enumerate(usage.cards)]
            for series, ink, text in lines:
                _over_time(axes, series, usage.longest_gap, ink, x_unit, y_unit)
                legend += [LegendKey("line", ink, text)] if series else []
        for number, summary in enumerate(summaries):
            if summary.usage.together[name]:
                legend += _time_marks(axes, summary, colour(number) if len(summaries) > 1 else GREY, x_unit)
        axes.set_xlabel(f"{x_name} since the start")
        axes.set_xlim(left=0)
        axes.set_ylim(0, 104 if name == "use" else max(1, axes.get_ylim()[1] * 1.1))
        return legend

    return make_chart(title, unit, draw, (5.35, 2.2))


def charts(summaries: list[Summary]) -> list[Chart]:
    stages: dict[str, list[tuple[Summary, str, Curves]]] = {}
    for number, summary in enumerate(summaries):
        for curves in summary.curves:
            stages.setdefault(curves.stage, []).append((summary, colour(number), curves))
    named = any(summary.status.run.plan.pipeline for summary in summaries)
    found = []
    for stage, runs in stages.items():
        found += _stage_charts(runs, f": {stage}" if named else "", len(summaries) > 1)
    for name, title, unit, y_unit in _GPU_CHARTS:
        if any(summary.usage.together[name] for summary in summaries):
            found.append(_gpu_chart(summaries, name, title, unit, y_unit))
    return found
