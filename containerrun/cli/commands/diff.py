import click

from containerrun.cli import options
from containerrun.cli.messages import result, result_json
from containerrun.cli.selection import select_run
from containerrun.report import differences, settings
from containerrun.report.differences import Part
from containerrun.status.observer import Observer
from containerrun.text import printable

_MOST_SHOWN = 50


def _section(name: str, part: Part) -> list[str]:
    lines = part.differences[:_MOST_SHOWN]
    lines += [f"and {more:,} more, which --json lists" for more in [len(part.differences) - len(lines)] if more]
    lines += [f"cannot tell: {why}" for why in part.unknown]
    alike = f"{name}: no difference" + " in what the command, params, [data] and requires name" * (name == "data")
    return [f"{name}:", *(f"  {line}" for line in lines)] if lines else [alike]


@click.command("diff", epilog=options.example("diff gpt:a gpt:b", "diff gpt/20260301_030000 gpt"))
@click.argument("runs", nargs=2, metavar="RUN RUN", shell_complete=options.complete_run)
@options.json_option
@options.common
def command(runs: tuple[str, str], as_json: bool) -> None:
    """Say what differs between two runs: their settings, code, packages and data.

    RUN is NAME, NAME:TAG, NAME/ID or a run directory.
    """
    observer = Observer()
    first, second = observer.statuses([select_run(reference, observer) for reference in runs])
    rows, _ = settings.compare([first, second])
    code, patch = differences.code(first, second)
    parts = {
        "settings": Part([f"{row.key}: {' -> '.join(row.values)}" for row in rows], []),
        "code": code,
        "packages": differences.packages(first, second),
        "data": differences.data(first, second),
    }
    if as_json:
        found = {name: part._asdict() for name, part in parts.items()}
        result_json({"runs": [first.run.label, second.run.label], **found, "patch": printable("\n".join(patch))})
        return
    sections = [line for name, part in parts.items() for line in _section(name, part)]
    result("\n".join([f"{first.run.label} -> {second.run.label}", *sections, *[""] * bool(patch), *patch]))
