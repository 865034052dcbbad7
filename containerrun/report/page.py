"""The report: one HTML file that has no script and loads nothing."""

from datetime import datetime

import jinja2
from markupsafe import Markup

from containerrun.report import plots, settings
from containerrun.report.summary import Summary, loss_text, position, stage_rows
from containerrun.text import duration, printable


def _headline_figures(summary: Summary) -> dict[str, str]:
    """Those of the last stage that printed a loss, and the run's."""
    figures: dict[str, str] = {}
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
    """Escaping stops markup. This stops control characters, text that reverses itself, and bytes that are no UTF-8."""
    return value if isinstance(value, Markup) else printable(str(value))


def render(summaries: list[Summary]) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("containerrun.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"duration": duration, "moment": _moment, "colour": plots.colour, "stage_rows": stage_rows}
    figures = [_headline_figures(summary) for summary in summaries]
    differing, shared = settings.compare([summary.status for summary in summaries])
    return environment.get_template("page.html").render(
        summaries=summaries,
        figures=figures,
        figure_names=list({name: None for names in sorted(figures, key=len, reverse=True) for name in names}),
        charts=plots.charts(summaries),
        differing=differing,
        shared=shared,
        unset=settings.UNSET,
        now=datetime.now().timestamp(),
    )
