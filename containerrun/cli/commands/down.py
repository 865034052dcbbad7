import click

from containerrun.cli import options
from containerrun.cli.messages import Messages
from containerrun.cli.selection import select_runs
from containerrun.cli.watch import stop_all
from containerrun.status.observer import Observer


@click.command("down", epilog=options.example("down codegpt", "down codegpt:short", "down 'codegpt:sweep.*'"))
@options.run_argument
@click.option("--now", is_flag=True, help="Do not ask the ranks to save first.")
@options.common
def command(run: str | None, now: bool) -> int:
    """Stop RUN: ask its ranks to save, then send SIGTERM, and SIGKILL after `grace`. It returns when nothing is left.

    A checkpoint that is being saved is waited for, unless you press Ctrl-C or run `down` again.
    NAME:PATTERN stops each matching tag's run.
    """
    observer = Observer()
    return stop_all(observer, select_runs([run], observer), Messages(), saves_first=not now)
