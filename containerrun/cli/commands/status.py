import click

from containerrun.cli import options
from containerrun.cli.messages import result, result_json
from containerrun.cli.selection import select_run
from containerrun.cli.views.explain import explain
from containerrun.status.observer import Observer


@click.command("status", epilog=options.example("status codegpt", "status codegpt/20260301_030000 --json"))
@options.run_argument
@options.json_option
@options.common
def command(run: str | None, as_json: bool) -> None:
    """Say how RUN is going, or why it ended.

    RUN is NAME, NAME:TAG, NAME/ID or a run directory. Left out, it is the one live run, else the newest.
    """
    observer = Observer()
    status = observer.status(select_run(run, observer))
    if as_json:
        result_json(status.as_json())
    else:
        result(explain(status))
