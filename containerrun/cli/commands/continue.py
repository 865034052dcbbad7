import click

from containerrun.cli import options
from containerrun.cli.messages import Messages
from containerrun.cli.selection import select_runs
from containerrun.cli.starting import start_again
from containerrun.cli.watch import watch_started
from containerrun.operations.start.continuing import best_of, checkpoint_of
from containerrun.operations.start.rerun import request_for
from containerrun.record.states import State
from containerrun.status.observer import Observer


@click.command("continue", epilog=options.example("continue gpt --set steps=20000", "continue 'gpt:sweep.*' -d"))
@click.argument("run", shell_complete=options.complete_run)
@options.args_argument
@options.detach_option
@options.set_option
@click.option("--tag", default="continued", show_default=True, help="The new run's tag.")
@options.queue_option
@options.busy_gpus_option
@options.overwrite_option
@options.common
def command(
    run: str,
    args: tuple[str, ...],
    detach: bool,
    overrides: tuple[str, ...],
    tag: str,
    queue: bool,
    allow_busy_gpus: bool,
    overwrite: bool,
) -> int:
    """Start a new run from the last checkpoint of RUN, with its code and settings.

    NAME:PATTERN takes the best by the objective. ARGS come after those that RUN had. It exits as `up` does.
    """
    messages, observer = Messages(), Observer()
    statuses = observer.statuses(select_runs([run], observer))
    best = best_of(statuses)
    checkpoint, origin = checkpoint_of(best, observer), best.run
    if len(statuses) > 1:
        live = sum(status.is_live for status in statuses)
        unfinished = f", of which {live} have not ended" if live else ""
        messages.say(f"{origin.label} is the best of {len(statuses)} runs{unfinished}.")
    if best.state == State.SUCCEEDED and not (overrides or args):
        messages.warn(f"{origin.label} has reached its end, so there may be no steps left. Give it more with --set.")
    request = request_for(origin, overrides, tag, overwrite=overwrite)
    request = request._replace(from_checkpoint=checkpoint, args=(*request.args, *args))
    new = start_again(request, messages, queue=queue, allow_busy_gpus=allow_busy_gpus)
    messages.say(f"{new.label} continues from {checkpoint}, and is in {new.path}")
    return watch_started(new, messages, detach=detach)
