"""Renders the report as one HTML file that has no script and loads nothing."""

from collections import Counter
from datetime import datetime

import jinja2
from markupsafe import Markup

from containerrun.config.objective import Objective
from containerrun.config.placeholders import as_text
from containerrun.record import notes
from containerrun.report import plots, seed_plots, settings, sweep_plots
from containerrun.report.curves import read_curves
from containerrun.report.differences import Versions, all_versions
from containerrun.report.goodput import PARTS
from containerrun.report.ranking import Ranking, figure_text
from containerrun.report.seeds import Means
from containerrun.report.summary import Summary, loss_text, position, stage_rows
from containerrun.status.score import score
from containerrun.text import duration, printable


def _headline_figures(summary: Summary, objective: Objective | None) -> dict[str, str]:
    """Pick the run's figures, and those of its last stage that printed a loss."""
    figures: dict[str, str] = {}
    if objective and not objective.is_loss and (value := score(summary.status, objective)) is not None:
        figures[objective.name] = figure_text(objective.name, value)
    for curves in summary.curves[-1:]:
        step, total = position(curves)
        figures |= {"step": f"{step:,}" + (f" / {total:,}" if total else "")} if step is not None else {}
        for label, kind in (("loss", "train"), ("val loss", "val")):
            figures |= {label: loss_text(last)} if (last := curves.losses(kind).last) else {}
        figures |= {"tokens/s": f"{rate:,}"} if (rate := curves.tokens_per_second) else {}
    return figures | {"running time": summary.time_text} | dict(summary.gpu_rows())


def _moment(when: float | str | None) -> str:
    if when is None:
        return ""
    parsed = datetime.fromisoformat(when) if isinstance(when, str) else datetime.fromtimestamp(when)
    return parsed.astimezone().strftime("%Y-%m-%d %H:%M:%S %Z")


def _as_text(value: object) -> object:
    """Replace what escaping lets through: control characters, text that reverses itself, and broken UTF-8."""
    return value if isinstance(value, Markup) else printable(str(value))


def _template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("containerrun.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "moment": _moment, "colour": plots.colour, "stage_rows": stage_rows}
    environment.filters |= {"as_text": as_text, "note": notes.read}
    return environment.get_template(name, globals={"unset": settings.UNSET, "now": datetime.now().timestamp()})


def _doubts(versions: list[Versions]) -> list[str]:
    return [f"The {own.what} may differ: {own.unknown[0]}." for own in versions if own.unknown]


def render(summaries: list[Summary], objective: Objective | None = None) -> str:
    statuses = [summary.status for summary in summaries]
    versions = all_versions(statuses)
    figures = [_headline_figures(summary, objective) for summary in summaries]
    differing, shared = settings.compare(statuses, versions)
    return _template("page.html").render(
        summaries=summaries,
        figures=figures,
        figure_names=list({name: None for names in sorted(figures, key=len, reverse=True) for name in names}),
        charts=plots.charts(summaries),
        doubts=_doubts(versions),
        differing=differing,
        shared=shared,
    )


def render_sweep(title: str, ranking: Ranking, means: Means | None = None) -> str:
    """Render the page for more runs than there are colours. Of a pipeline, it draws the last stage with curves."""
    statuses = [entry.status for entry in ranking.entries]
    curves = [next(reversed(read_curves(status)), None) for status in statuses]
    versions = all_versions(statuses)
    losses, metrics = ([], []) if means else sweep_plots.curve_charts(ranking, curves)
    differing, shared = settings.compare(statuses, versions)
    endings: dict[str, list[str]] = {}
    for entry in (entry for entry in ranking.entries if entry.status.exit_code and not entry.status.is_live):
        status = entry.status
        why = status.failure.message if status.failure else status.reason or status.state.value
        endings.setdefault(why, []).append(entry.short_name)
    hours = sum(entry.figures["gpu_hours"] or 0 for entry in ranking.entries)
    return _template("sweep.html").render(
        title=title,
        ranking=ranking,
        means=means,
        mean_charts=seed_plots.charts(means, curves) if means else [],
        versions=[own for own in versions if own.text],
        doubts=_doubts(versions),
        ranked=len(ranking.ranked),
        marked=0 if means else sweep_plots.MARKED,
        states=Counter(status.state.value for status in statuses),
        gpu_hours=figure_text("gpu_hours", hours or None),
        figures=["step", *(name for name in ranking.known_figures if name != "step")],
        figure_text=figure_text,
        parts=PARTS,
        losses=losses,
        against=[] if means else sweep_plots.param_charts(ranking),
        metrics=metrics,
        endings=endings,
        differing=differing,
        shared=shared,
    )
