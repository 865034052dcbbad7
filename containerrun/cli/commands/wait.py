import click

from containerrun.cli import options
from containerrun.cli.messages import Messages
from containerrun.cli.selection import select_run
from containerrun.cli.views.plain_view import EventView
from containerrun.cli.watch import watch
from containerrun.status.observer import Observer


@click.command("wait", epilog=options.example("wait codegpt && ./evaluate.sh"))
@options.run_argument
@options.common
def command(run: str | None) -> int:
    """Wait for RUN to end, and exit with its outcome, as `up` does."""
    observer, messages = Observer(), Messages()
    first = observer.status(select_run(run, observer))
    return watch(observer, first.run, EventView(messages, len(first.history.events)), messages, may_stop=False)
