from typing import Any

import click

from containerrun.cli import options
from containerrun.cli.messages import Messages, result, result_json, table
from containerrun.cli.selection import select_runs
from containerrun.cli.views import step_text
from containerrun.record import index, links, notes
from containerrun.remote import known
from containerrun.remote.messages import HERE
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
    said = [detail.partition("\n")[0], (note := notes.one_line(run)) and f"note: {note}"]
    return [cell or "-" for cell in cells] + ["; ".join(filter(None, said))]


def _elsewhere(*, everything: bool, as_json: bool) -> list[tuple[str, Any]]:
    """List the runs on other machines, as rows or as JSON, each with the name of its machine."""
    listed = [(host, run) for host in known.hosts(None) for run in host.runs if everything or run.is_open]
    if not (addresses := {host.name: host.address for host, _ in listed}):
        return []
    from containerrun.cli.forwarding import ask_hosts, unreachable_json

    answers, found = ask_hosts(addresses.values(), ["ps", "--json" if as_json else "--rows", *["-a"] * everything]), []
    for name, address in addresses.items():
        if not isinstance(answer := answers[address], str):
            found += [(name, entry | {"on": name} if as_json else entry) for entry in answer]
            continue
        for run in (run for host, run in listed if host.name == name):
            row = [run.label, run.id or "-", "unreachable", *"-" * (len(_HEADER) - 4), answer]
            found.append((name, unreachable_json(name, run, answer) if as_json else row))
    return found


@click.command("ps", epilog=options.example("ps", "ps -a --json", "ps 'gpt:sweep.*'"))
@click.argument("named", nargs=-1, metavar="[RUN]...", shell_complete=options.complete_run)
@click.option("-a", "--all", "everything", is_flag=True, help="List finished runs too.")
@options.json_option
@click.option("--rows", is_flag=True, hidden=True)
@options.common
def command(named: tuple[str, ...], everything: bool, as_json: bool, rows: bool) -> None:
    """List your live runs, from every runs.toml and on every host, newest first.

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
    here: list[Any] = [status.as_json() if as_json else _row(status) for status in statuses]
    is_for_here = named or click.get_current_context().find_root().params["on"]
    elsewhere = [] if is_for_here else _elsewhere(everything=everything, as_json=as_json)
    if as_json or rows:
        result_json(here + [entry for _, entry in elsewhere])
    elif elsewhere:
        placed = [(HERE, row) for row in here] + elsewhere
        placed.sort(key=lambda entry: entry[1][1][:15], reverse=True)
        result(table([[*row[:2], name, *row[2:]] for name, row in [("ON", _HEADER), *placed]]))
    elif here:
        result(table([_HEADER, *here]))
    else:
        Messages().say("No runs yet." if everything else "No run is live. `ps -a` lists the finished ones.")
