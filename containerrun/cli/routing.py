"""Decides on which machine a command runs: by `--on`, by the run's `on`, or by where the run that it names is."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

from containerrun.cli import options
from containerrun.cli.selection import adhoc_folder, index_folders
from containerrun.config import kinds
from containerrun.config.merge import load_run, read_runs
from containerrun.config.schema import CLUSTERS
from containerrun.config.sent import root_of
from containerrun.errors import Error, Findings
from containerrun.plan.model import Identity, Request
from containerrun.record import index
from containerrun.record.layout import RunDir
from containerrun.remote import known
from containerrun.remote.messages import HERE
from containerrun.status.observer import Observer


def _checked(host: str, key: str) -> str:
    try:
        return str(kinds.HOST.read(host))
    except Error as error:
        raise Error(f"{key}: {error}") from None


def _given() -> str | None:
    given = click.get_current_context().find_root().params.get("on")
    return None if given is None else "" if given == HERE else _checked(given, "--on")


def _set_in_file(file: Path, name: str, overrides: Sequence[str] = (), *, to_cluster: bool = True) -> str:
    """Return where runs.toml puts a run. What is wrong with the file is left to the command."""
    try:
        table = load_run(file, name, overrides, Findings())
    except Error:
        return ""
    on = table.get("on") and _given() is None and not root_of(str(file))
    if not on and table.keys().isdisjoint(CLUSTERS):
        return ""
    from containerrun.backends import transports  # a run on this machine need not load these
    from containerrun.plan.draft import quick_draft

    if not on and not any(transports.has_transport(key) for key in table):
        return ""
    draft = quick_draft(Request(Identity(str(file), name, None), tuple(overrides)), Findings())
    if on and (host := str(draft.scope.fill(table["on"], "on"))) != HERE:
        return _checked(host, "on")
    return transports.address_of(draft.plan_for_hooks().config) if to_cluster else ""


def _set_for_all(file: Path | None, *, to_cluster: bool = True) -> str:
    """Return the place that all runs of the file share, if they do."""
    with suppress(Error):
        if file:
            defaults, runs = read_runs(file, Findings())
            if any(not table.keys().isdisjoint({"on", *CLUSTERS}) for table in (defaults, *runs.values())):
                places = {_set_in_file(file, name, to_cluster=to_cluster) for name in runs}
                return places.pop() if len(places) == 1 else ""
    return ""


def _known_runs(reference: str | None, file: Path | None) -> list[tuple[str, known.KnownRun]]:
    """List the runs that a reference may mean, each with its address, newest last. With no hosts there is no need."""
    runs = [(host.address, run) for host in known.hosts(file) for run in host.runs]
    runs += [("", run) for run in known.runs_in(index_folders(file))] if runs else []
    runs = [(address, run) for address, run in runs if not reference or run.matches(reference)]
    label = (reference or "").partition("/")[0]
    return sorted([found for found in runs if found[1].label == label] or runs, key=lambda found: found[1].started)


def _where_live(runs: list[tuple[str, known.KnownRun]]) -> set[str]:
    return {address for address, run in runs if run.is_open and (address or _is_live(run))}


def _is_live(run: known.KnownRun) -> bool:
    return os.path.exists(f"{run.path}/plan.json") and Observer().status(RunDir(run.path)).is_live


def _place_of(reference: str | None, file: Path | None) -> str:
    """Find the machine that has the live run, else the newest, else the one that runs.toml names."""
    if reference and os.path.isfile(os.path.join(reference, "plan.json")):
        return ""
    if runs := _known_runs(reference, file):
        live = _where_live(runs)
        if live - {""} and len(live | {runs[-1][0]}) > 1:  # a run may have ended since its host was last asked
            from containerrun.cli.forwarding import ask_hosts

            ask_hosts(live - {""}, ["ps", "--rows"])
            live = _where_live(runs := _known_runs(reference, file) or runs)
        if len(live) > 1:
            raise Error(f"runs are live {_listed(sorted(live))}. Name one, or its machine with --on.")
        return live.pop() if live else runs[-1][0]
    name = (reference or "").partition("/")[0].partition(":")[0]
    address = _set_in_file(file, name) if file and name else "" if reference else _set_for_all(file)
    ran_here = address and any(run.matches(reference or "*") for run in known.runs_in(index_folders(file)))
    return "" if ran_here else address


def _listed(addresses: list[str]) -> str:
    names = {host.address: host.name for host in known.hosts(None)}
    return " and ".join(f"on {names.get(address, address)}" if address else "here" for address in addresses)


def address_for(references: Sequence[str | None]) -> str:
    """Return the address of the machine that has these runs, or nothing for this one."""
    if (given := _given()) is not None:
        return given
    file = options.optional_config_file()
    places = sorted({_place_of(reference, file) for reference in references or [None]})
    if len(places) > 1:
        raise Error(f"these runs are {_listed(places)}, and a command runs on one machine. Choose it with --on.")
    return places[0]


def references_in(params: dict[str, Any]) -> list[str] | None:
    """List the RUN arguments of a command, or return None if it takes none."""
    for key in ("run", "runs", "named"):
        if key in params:
            return list(filter(None, params[key] if isinstance(params[key], tuple) else [params[key]]))
    return None


def address_of_command(ctx: click.Context) -> str:
    """Return where this command must run, or nothing for this machine."""
    params, command = ctx.params, ctx.command.name
    if command in ("init", "fetch", "resolve") or ctx.invoked_subcommand:
        return ""
    if given := _given():
        return given
    if command == "run" or (command == "ps" and not params["named"]):
        return ""
    if (references := references_in(params)) is not None:
        return address_for(references)
    if not (file := options.optional_config_file()) or params.get("host"):
        return ""
    # A cluster has no cron. This machine's runs `up`, which forwards itself.
    to_cluster = not (ctx.parent and ctx.parent.command.name == "schedule")
    if not params.get("name"):
        return _set_for_all(file, to_cluster=to_cluster)
    name, overrides = params["name"].partition(":")[0], params.get("overrides", ())
    if params.get("resume") and given is None:
        label = str(options.request_of(params["name"], tag=params["tag"]).identity)
        if any(run.label == label for host in known.hosts(file) for run in host.runs):
            return address_for([label])
    address = _set_in_file(file, name, overrides, to_cluster=to_cluster)
    return address or (_host_of_awaited(file, params["after"]) if params.get("after") and given is None else "")


def _host_of_awaited(file: Path, reference: str) -> str:
    """Return the ssh host of the run that `--after` names. A cluster takes only the runs that have its table."""
    address = _place_of(reference, file) if known.hosts(file) else ""
    return address if any(host.name == address for host in known.hosts(file)) else ""


def left_out_of(ctx: click.Context, address: str) -> str:
    """Say which machines have runs that a `compare` of all runs, made at that address, does not list."""
    if ctx.command.name != "compare" or ctx.params["runs"] or _given() is not None:
        return ""
    if not (file := options.optional_config_file()):
        return ""
    if not (others := sorted({place for place, _ in _known_runs(None, file)} - {address})):
        return ""
    flag = "--on HOST" if any(others) else f"--on {HERE}"
    return f"These are only the runs {_listed([address])}. There are more {_listed(others)}, which `{flag}` lists."


def note_runs(path: str) -> None:
    """Tell the machine that forwarded this command which runs its files have here. `path` lists the files."""

    def folders(file: str) -> list[Path]:
        if file:
            return index_folders(Path(file))
        return [folder for own in adhoc_folder(None).resolve().glob("*.toml") for folder in index.identity_folders(own)]

    with suppress(OSError, ValueError):
        files = json.loads(Path(path).read_bytes())
        Path(path).write_text(json.dumps({file: known.runs_in(folders(file)) for file in files}))
