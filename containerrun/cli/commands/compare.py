from typing import Any

import click

from containerrun.cli import options
from containerrun.cli.messages import Messages, result, result_json, table
from containerrun.cli.selection import newest_of_each, select_runs
from containerrun.cli.views import step_text
from containerrun.config.placeholders import as_text
from containerrun.errors import Error
from containerrun.operations.prune import current_objective
from containerrun.report.differences import Versions, all_versions
from containerrun.report.export import csv_text
from containerrun.report.ranking import Ranking, figure_text, rank
from containerrun.report.seeds import Means, mean_over
from containerrun.status.observer import Observer
from containerrun.text import printable

_CELL_WIDTH = 40
_NOTE_WIDTH = 80
mean_over_option = click.option(
    "--mean-over", "over", metavar="PARAM", multiple=True, help="Average over this param, such as seed."
)


def _cell(text: str, width: int = _CELL_WIDTH) -> str:
    line = " ".join(printable(text).split()) or "-"
    return line if len(line) <= width else line[: width - 3] + "..."


def _table(ranking: Ranking, versions: list[Versions]) -> str:
    figures = ranking.known_figures
    titles = [f"last_{name}" if name in ranking.params else name for name in figures]  # a script may print its `lr`
    heading = ["run", *ranking.params, "state", "step", *titles, *(own.what for own in versions)]
    rows = [heading + ["note"] * ranking.has_notes]
    for at, entry in enumerate(ranking.entries):
        status = entry.status
        cells = [*map(as_text, entry.params.values()), status.state.value, step_text(status)]
        cells += [figure_text(name, entry.figures.get(name)) for name in figures] + [own.labels[at] for own in versions]
        rows.append([entry.short_name, *map(_cell, cells), *[_cell(entry.note, _NOTE_WIDTH)] * ranking.has_notes])
    return table(rows)


def _csv_rows(ranking: Ranking) -> list[list[Any]]:
    own = ["name", "tag", "id", "state"]
    figures = ["step", "loss", "val_loss", *ranking.metrics, "gpu_hours", "goodput", "seconds"]
    last = ["run_dir", *["note"] * ranking.has_notes]
    params = [f"params.{name}" if name in (*own, *figures, *last) else name for name in ranking.params]
    rows: list[list[Any]] = [[*own[:3], *params, "state", *figures, *last]]
    for entry in ranking.entries:
        run = entry.status.run
        start = [run.plan.name, run.plan.tag, run.id, *entry.params.values(), entry.status.state.value]
        rows.append([*start, *map(entry.figures.get, figures), str(run.path), *[entry.note] * ranking.has_notes])
    return rows


def _means_table(means: Means) -> str:
    has_names, any_left_out = any(one.name for one in means.groups), any(one.left_out for one in means.groups)
    rows = [[*["run"] * has_names, *means.params, "mean", "spread", "n", *["left out"] * any_left_out]]
    for group in means.groups:
        cells = [*[group.name] * has_names, *map(as_text, group.params.values()), *means.figures(group)]
        rows.append(list(map(_cell, cells + [str(len(group.left_out))] * any_left_out)))
    return table(rows)


def _means_csv_rows(means: Means) -> list[list[Any]]:
    own = ["metric", "mean", "spread", "n", "winner"]
    params = [f"params.{name}" if name in ("name", *own) else name for name in means.params]
    return [["name", *params, *own]] + [
        [row["name"], *row["params"].values(), *map(row.get, own)] for row in means.as_json()
    ]


@click.command(
    "compare",
    epilog=options.example("compare 'gpt:sweep.*' --mean-over seed", "compare gpt gpt:wide --sort hellaswag"),
)
@click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=options.complete_run)
@click.option("--sort", metavar="METRIC", help="Rank by this figure or param, with :min or :max if need be.")
@mean_over_option
@options.json_option
@click.option("--csv", "as_csv", is_flag=True, help="Print CSV.")
@options.common
def command(runs: tuple[str, ...], sort: str | None, over: tuple[str, ...], as_json: bool, as_csv: bool) -> None:
    """List runs best first, with the params that differ, their losses, metrics and GPU-hours.

    RUN is NAME, NAME:TAG, NAME:PATTERN, NAME/ID or a run directory. With none: the newest run of each name and tag.
    """
    if as_json and as_csv:
        raise Error("give only one of --json and --csv.")
    observer, messages = Observer(), Messages()
    statuses = observer.statuses(select_runs(runs, observer) if runs else newest_of_each())
    ranking = rank(statuses, sort, current_objective(statuses))
    means = mean_over(ranking, over) if over else None
    versions = [own for own in all_versions([entry.status for entry in ranking.entries]) if own.text]
    if as_json and means:
        result_json(means.as_json())
    elif as_json:
        labels = [{own.what: own.labels[at] for own in versions} for at in range(len(statuses))]
        pairs = zip(ranking.entries, labels, strict=True)
        result_json([entry.as_json() | {"code": None} | own for entry, own in pairs])
    elif as_csv:
        result(csv_text(_means_csv_rows(means) if means else _csv_rows(ranking)).removesuffix("\n"))
    elif means:
        messages.say(f"By the mean over {means.over} of {ranking.order_text}. The spread is the standard deviation.")
        result(_means_table(means))
    else:
        messages.say(f"By {ranking.order_text}.")
        result(_table(ranking, versions))
    if means:
        (messages.say if as_json or as_csv else result)(printable(means.verdict))
    if versions:
        messages.say(f"{' '.join(own.text for own in versions)} To see how: `containerrun diff RUN RUN`.")
    if means and (apart := [name for name in means.params if name not in ranking.params]):
        messages.say(f"Such runs are averaged apart. To pool them, add --mean-over {','.join(apart)}.")
