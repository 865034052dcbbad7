import click

from containerrun.cli import options
from containerrun.cli.messages import Messages, result
from containerrun.cli.selection import select_runs
from containerrun.errors import Failed, Findings
from containerrun.operations import prune
from containerrun.status.observer import Observer
from containerrun.text import size


@click.command("rm", epilog=options.example("rm gpt/20260301_030000", "rm 'gpt:sweep.*' --force"))
@click.argument("runs", nargs=-1, required=True, metavar="RUN...", shell_complete=options.complete_run)
@click.option("--force", "-f", is_flag=True, help="Remove even those that `prune` would spare.")
@options.common
def command(runs: tuple[str, ...], force: bool) -> None:
    """Remove finished runs with all their files, unless `prune` would spare them. A live run is never removed.

    A finished trial that a success of its sweep has beaten is not spared for being the last of its own tag.

    RUN is NAME, NAME:TAG, NAME:PATTERN, NAME/ID or a run directory.
    """
    observer, findings = Observer(), Findings()
    for removal in prune.named_runs(select_runs(runs, observer), observer, findings, force=force):
        try:
            removal.remove()
            result(f"removed {removal.what} ({size(removal.size or 0)})")
        except OSError as error:
            findings.add(Failed(f"cannot remove {removal.what}: {error}"))
    for warning in findings.warnings:
        Messages().warn(warning)
    findings.refuse()
