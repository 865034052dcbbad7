import click

from containerrun.cli import options
from containerrun.cli.messages import Messages
from containerrun.cli.selection import select_run
from containerrun.cli.starting import start_again
from containerrun.cli.watch import watch_started
from containerrun.operations.start.rerun import request_for
from containerrun.status.observer import Observer


@click.command("rerun", epilog=options.example("rerun gpt", "rerun gpt:sweep.3 --set seed=2 --tag seed2"))
@click.argument("run", shell_complete=options.complete_run)
@options.detach_option
@options.set_option
@click.option("--tag", default="rerun", show_default=True, help="The new run's tag.")
@options.queue_option
@options.busy_gpus_option
@options.overwrite_option
@options.common
def command(
    run: str, detach: bool, overrides: tuple[str, ...], tag: str, queue: bool, allow_busy_gpus: bool, overwrite: bool
) -> int:
    """Start a new run with the plan, code and image of RUN, whatever the workspace holds now.

    It warns of what it cannot restore, and exits as `up` does.
    """
    messages, origin = Messages(), select_run(run, Observer())
    request = request_for(origin, overrides, tag, overwrite=overwrite)
    new = start_again(request, messages, queue=queue, allow_busy_gpus=allow_busy_gpus)
    messages.say(f"{new.label}, a rerun of {origin.label}, is in {new.path}")
    return watch_started(new, messages, detach=detach)
