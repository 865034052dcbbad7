import click

from containerrun.cli import options
from containerrun.cli.messages import Messages
from containerrun.cli.selection import select_runs
from containerrun.cli.watch import stop_all
from containerrun.status.observer import Observer


@click.command("down", epilog=options.example("down codegpt", "down codegpt:short", "down 'codegpt:sweep.*'"))
@options.run_argument
@click.option("--now", is_flag=True, help="Do not ask the ranks to save first.")
@click.option("--after-checkpoint", is_flag=True, help="Stop right after the next checkpoint, as for llm.c.")
@options.common
def command(run: str | None, now: bool, after_checkpoint: bool) -> int:
    """Stop RUN: ask its ranks to save, then send SIGTERM, and SIGKILL after `grace`. It returns when nothing is left.

    A checkpoint that is being saved is waited for, unless you press Ctrl-C or run `down` again.
    NAME:PATTERN stops each matching tag's run.
    """
    if now and after_checkpoint:
        raise click.UsageError("--now and --after-checkpoint contradict each other. Give one.")
    observer = Observer()
    return stop_all(
        observer, select_runs([run], observer), Messages(), saves_first=not now, after_next=after_checkpoint
    )
