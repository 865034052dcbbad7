import os
import sys
from importlib import import_module

import click

from containerrun.cli import options
from containerrun.cli.commands.compare import mean_over_option
from containerrun.cli.messages import result
from containerrun.cli.selection import is_pattern, select_runs
from containerrun.errors import Error
from containerrun.extras import how_to_install
from containerrun.operations.prune import current_objective
from containerrun.report.ranking import rank
from containerrun.report.seeds import mean_over
from containerrun.report.summary import Summary
from containerrun.secrets import hiding
from containerrun.status.observer import Observer
from containerrun.text import some


def _require_extra() -> None:
    for module in ("jinja2", "matplotlib"):
        try:
            import_module(module)
        except ImportError:
            fix = how_to_install("report")
            raise Error(f"report needs {module}, from the extra `report`. Install it:\n  {fix}") from None


def write_page(page: str, output: str) -> None:
    path = os.path.abspath(os.path.expanduser(output))
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}. Name another file with -o.") from None
    result(path)


@click.command(
    "report",
    epilog=options.example(
        "report codegpt", "report 'gpt:sweep.*'", "report codegpt:fast codegpt:slow -o compare.html"
    ),
)
@click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=options.complete_run)
@click.option("-o", "--output", metavar="FILE", help="Write here, or to stdout for -. Default: RUN_DIR/report.html.")
@click.option("--sort", metavar="METRIC", help="Rank the runs by this, as `compare` does.")
@mean_over_option
@options.common
def command(runs: tuple[str, ...], output: str | None, sort: str | None, over: tuple[str, ...]) -> None:
    """Write one self-contained HTML file with plots, and print its path. Runs are overlaid; a pattern's are ranked.

    RUN is NAME, NAME:TAG, NAME:PATTERN, NAME/ID or a run directory. Left out: the one live run, else the newest.
    """
    _require_extra()
    from containerrun.report.page import render, render_sweep

    observer = Observer()
    chosen = select_runs(runs or [None], observer)
    statuses = observer.statuses(chosen)
    objective = current_objective(statuses)
    if sort or over or (len(chosen) > 1 and any(map(is_pattern, runs))):
        ranking = rank(statuses, sort, objective)
        page = render_sweep(some(list(runs)) or chosen[0].label, ranking, mean_over(ranking, over) if over else None)
    else:
        page = render([Summary.of(status) for status in statuses], objective)
    if output == "-":
        sys.stdout.buffer.write(hiding.clean(page).encode())
    else:
        write_page(hiding.clean(page), output or str(chosen[0].path / "report.html"))
