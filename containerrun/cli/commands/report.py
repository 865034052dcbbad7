import json
import os
import shlex
import sys
from contextlib import suppress
from importlib import import_module, metadata
from urllib.parse import unquote, urlsplit

import click

from containerrun.cli import options
from containerrun.cli.messages import result
from containerrun.cli.selection import select_runs
from containerrun.errors import Error
from containerrun.report.summary import Summary
from containerrun.status.observer import Observer


def _how_to_install() -> str:
    """From where this copy came. Never by name alone: on PyPI that would be a stranger's package."""
    pip = [sys.executable, "-m", "pip", "install"]
    with suppress(metadata.PackageNotFoundError, ValueError, KeyError):
        origin = json.loads(metadata.distribution("containerrun").read_text("direct_url.json") or "")
        if vcs := origin.get("vcs_info"):
            return shlex.join([*pip, f"containerrun[report] @ {vcs['vcs']}+{origin['url']}@{vcs['commit_id']}"])
        if (url := urlsplit(origin["url"])).scheme == "file" and os.path.exists(path := unquote(url.path)):
            return shlex.join(
                [*pip, *(["-e"] if origin.get("dir_info", {}).get("editable") else []), f"{path}[report]"]
            )
    return shlex.join([*pip, ".[report]"]) + "  # in a clone of containerrun"


def _require_extra() -> None:
    for module in ("jinja2", "matplotlib"):
        try:
            import_module(module)
        except ImportError:
            raise Error(f"report needs {module}, from the extra `report`. Install it:\n  {_how_to_install()}") from None


@click.command("report", epilog=options.example("report codegpt", "report codegpt:fast codegpt:slow -o compare.html"))
@click.argument("runs", nargs=-1, metavar="[RUN]...", shell_complete=options.complete_run)
@click.option("-o", "--output", metavar="FILE", help="Default: report.html in the first run's directory.")
@options.common
def command(runs: tuple[str, ...], output: str | None) -> None:
    """Write one self-contained HTML file with plots, and print its path. Several runs are overlaid.

    RUN is NAME, NAME:TAG, NAME:PATTERN, NAME/ID or a run directory. Left out: the one live run, else the newest.
    """
    _require_extra()
    from containerrun.report.page import render

    observer = Observer()
    chosen = select_runs(runs or [None], observer)
    path = os.path.abspath(os.path.expanduser(output)) if output else chosen[0].path / "report.html"
    page = render([Summary.of(observer.status(run), draws=True) for run in chosen])
    try:
        with open(path, "w", encoding="utf-8") as file:
            file.write(page)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}. Name another file with -o.") from None
    result(str(path))
