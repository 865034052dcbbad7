import click

from containerrun.cli import options
from containerrun.cli.messages import Messages, result, result_json, table
from containerrun.cli.selection import select_runs
from containerrun.cli.views import step_text
from containerrun.record import index, links
from containerrun.status.model import Status
from containerrun.status.observer import Observer
from containerrun.text import duration

_HEADER = ["NAME", "ID", "STATE", "STAGE", "STEP", "LOSS", "ETA", "SILENT", "TIME", "DETAIL"]


def _row(status: Status) -> list[str]:
    run, loss = status.run, (status.progress or {}).get("loss")
    times = [status.eta_seconds, status.silent_seconds, status.elapsed_seconds]
    detail = status.failure.message if status.failure else status.reason or ""
    cells = [str(run.plan.identity), run.id, status.state.value, status.stage or "", step_text(status)]
    cells += ["" if loss is None else f"{loss:.4f}", *("" if time is None else duration(round(time)) for time in times)]
    return [cell or "-" for cell in cells] + [detail.partition("\n")[0]]


@click.command("ps", epilog=options.example("ps", "ps -a --json", "ps 'gpt:sweep.*'"))
@click.argument("named", nargs=-1, metavar="[RUN]...", shell_complete=options.complete_run)
@click.option("-a", "--all", "everything", is_flag=True, help="Finished runs too.")
@options.json_option
@options.common
def command(named: tuple[str, ...], everything: bool, as_json: bool) -> None:
    """List your live runs, from every runs.toml, newest first.

    Given RUN or NAME:PATTERN, list those runs, whether live or not.
    """
    observer = Observer()
    if named:
        statuses = observer.statuses(select_runs(named, observer))
    else:
        for root in index.leave_out_hung_roots(everything=everything):
            Messages().warn(f"{root} does not answer, so the runs there are not listed. Check its file server.")
        runs = index.newest_first(index.identity_folders(None)) if everything else reversed(index.open_runs())
        statuses = observer.statuses(run for run in runs if links.identity_of(run))
        statuses = [status for status in statuses if everything or status.is_live]
    if as_json:
        result_json([status.as_json() for status in statuses])
    elif statuses:
        result(table([_HEADER, *map(_row, statuses)]))
    else:
        Messages().say("No runs yet." if everything else "No run is live. `ps -a` lists the finished ones.")
