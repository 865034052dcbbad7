import click

from containerrun.actions.stop import settle, stop
from containerrun.cli import options
from containerrun.cli.messages import Messages
from containerrun.cli.selection import select_run
from containerrun.status.observer import Observer


@click.command("down", epilog=options.example("down codegpt", "down codegpt:short"))
@options.run_argument
@options.common
def command(run: str | None) -> None:
    """Stop RUN: SIGTERM to its ranks, then SIGKILL after `grace`. It returns when nothing is left."""
    observer, messages = Observer(), Messages()
    status = observer.status(select_run(run, observer))
    if status.is_live:
        messages.progress(f"stopping {status.run.label}")
        messages.say(f"{status.run.label} {stop(observer, status.run).state}.")
    else:
        messages.say(f"{status.run.label} had already ended: {settle(observer, status).state}.")
