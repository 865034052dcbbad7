import csv
import sys
from typing import Any

import click

from containerrun.cli import options
from containerrun.cli.messages import Messages, result, result_json, table
from containerrun.cli.selection import newest_of_each, select_runs
from containerrun.cli.views import step_text
from containerrun.config.placeholders import as_text
from containerrun.errors import Error
from containerrun.report.differences import CodeVersions, code_versions
from containerrun.report.ranking import Ranking, figure_text, rank
from containerrun.status.observer import Observer
from containerrun.text import printable

_CELL_WIDTH = 40


def _cell(text: str) -> str:
    line = " ".join(printable(text).split()) or "-"
    return line if len(line) <= _CELL_WIDTH else line[: _CELL_WIDTH - 3] + "..."


def _table(ranking: Ranking, code: CodeVersions) -> str:
    figures = ranking.known_figures
    rows = [["run", *ranking.params, "state", "step", *figures, *["code"] * bool(code.text)]]
    for entry, label in zip(ranking.entries, code.labels, strict=True):
        status = entry.status
        cells = [*map(as_text, entry.params.values()), status.state.value, step_text(status)]
        cells += [figure_text(name, entry.figures.get(name)) for name in figures] + [label] * bool(code.text)
        rows.append([entry.short_name, *map(_cell, cells)])
    return table(rows)


def _csv_cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value
    text = printable(as_text(value))
    return f"'{text}" if text.startswith("\t") or text.lstrip().startswith(("=", "+", "-", "@")) else text


def _write_csv(ranking: Ranking) -> None:
    own = ["name", "tag", "id", "state"]
    figures = ["step", "loss", "val_loss", *ranking.metrics, "gpu_hours", "goodput", "seconds"]
    params = [f"params.{name}" if name in (*own, *figures, "run_dir") else name for name in ranking.params]
    rows: list[list[Any]] = [[*own[:3], *params, "state", *figures, "run_dir"]]
    for entry in ranking.entries:
        run = entry.status.run
        start = [run.plan.name, run.plan.tag, run.id, *entry.params.values(), entry.status.state.value]
        rows.append([*start, *map(entry.figures.get, figures), str(run.path)])
    csv.writer(sys.stdout, lineterminator="\n").writerows(map(_csv_cell, row) for row in rows)


@click.command("compare", epilog=options.example("compare 'gpt:sweep.*'", "compare gpt gpt:wide --sort hellaswag"))
@click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=options.complete_run)
@click.option("--sort", metavar="METRIC", help="A figure or a param; add :min or :max. Default: val_loss, else loss.")
@options.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.common
def command(runs: tuple[str, ...], sort: str | None, as_json: bool, as_csv: bool) -> None:
    """List runs best first, with the params that differ, their losses, metrics and GPU-hours.

    RUN is NAME, NAME:TAG, NAME:PATTERN, NAME/ID or a run directory. With none: the newest run of each name and tag.
    """
    if as_json and as_csv:
        raise Error("give only one of --json and --csv.")
    observer = Observer()
    ranking = rank(observer.statuses(select_runs(runs, observer) if runs else newest_of_each()), sort)
    code = code_versions([entry.status for entry in ranking.entries])
    if as_json:
        pairs = zip(ranking.entries, code.labels, strict=True)
        result_json([entry.as_json() | {"code": label if code.text else None} for entry, label in pairs])
    elif as_csv:
        _write_csv(ranking)
    else:
        Messages().say(f"By {ranking.order_text}.")
        result(_table(ranking, code))
    if code.text:
        Messages().say(f"{code.text} To see how: `containerrun diff RUN RUN`.")
