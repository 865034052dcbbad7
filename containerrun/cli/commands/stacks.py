import click

from containerrun.cli import options
from containerrun.cli.messages import Messages, result, result_json
from containerrun.cli.selection import select_run
from containerrun.diagnosis.hangs import verdict
from containerrun.operations.stacks import live_stacks
from containerrun.status.observer import Observer


@click.command("stacks", epilog=options.example("stacks codegpt", "stacks codegpt --json"))
@options.run_argument
@options.json_option
@options.common
def command(run: str | None, as_json: bool) -> None:
    """Show where each rank of the live RUN is now, with alike ranks grouped. The ranks go on.

    Python ranks give their stacks. Of other programs, it shows what /proc does.
    """
    observer = Observer()
    stacks = live_stacks(observer.status(select_run(run, observer)))
    if as_json:
        result_json(verdict.as_json(stacks))
    else:
        result(verdict.as_text(stacks, is_hung=False))
    if any(rank.main.name.startswith("python") and not rank.where and rank.main.state in "RS" for rank in stacks.ranks):
        Messages().warn(
            "a Python rank gave no stack. That needs `stacks = true`, Python 3.7 or later without -I, -E or -S, "
            "and a PYTHONPATH that no Makefile or program has replaced."
        )
