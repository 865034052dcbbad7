"""Examines the machines for `doctor`. A fault is a problem only where a run needs what is at fault."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from containerrun.backends.registry import scheduler_for, users_by_scheduler
from containerrun.config.merge import read_runs
from containerrun.diagnosis import hints
from containerrun.errors import Findings, NodesNotPlaced
from containerrun.machines.base import Machine
from containerrun.machines.local import LocalMachine
from containerrun.machines.ssh import SshMachine
from containerrun.nodes import probes
from containerrun.nodes.probes import OK, PROBLEM, Finding, ask
from containerrun.nodes.runtimes.registry import users_by_runtime
from containerrun.parallel import in_parallel
from containerrun.plan.draft import quick_draft
from containerrun.plan.model import Identity, Plan, Request
from containerrun.record import index
from containerrun.record.processes import this_host

Section = tuple[str, list[Finding]]


def _with_known_hint(finding: Finding) -> Finding:
    """Replace the usual advice to install the toolkit, if its error shows another fault."""
    known = hints.explain(finding.said) if finding.topic == "toolkit" else None
    return finding._replace(text=f"{finding.said} {known.hint}") if known and known.cause != "no-toolkit" else finding


def _to_run_on(machine: Machine, plans: list[Plan], *, no_file: bool = False) -> Iterator[Finding]:
    yield (gpus := ask("GPUs", partial(probes.driver, machine), [plan for plan in plans if plan.config.gpus]))
    if gpus.verdict == OK:
        yield from probes.card_health(machine, [plan for plan in plans if plan.config.gpus])
    for runtime, users in users_by_runtime(plans):
        yield from map(_with_known_hint, runtime.doctor(machine, users, has_gpus=gpus.verdict == OK, no_file=no_file))


def _folders(machine: Machine, plans: list[Plan]) -> Iterator[Finding]:
    for workspace in dict.fromkeys(plan.config.workspace for plan in plans):
        mine = [plan for plan in plans if plan.config.workspace == workspace]
        yield (found := ask("workspace", partial(probes.folder, machine, workspace), mine))
        for root in dict.fromkeys(plan.config.run_root for plan in mine if found.verdict == OK):
            users = [plan for plan in mine if plan.config.run_root == root]
            neediest = max(users, key=lambda plan: plan.config.min_free_disk)
            yield ask("disk", partial(probes.run_root, machine, neediest), users)


def _placed_on(host: str, plans: list[Plan]) -> list[Plan]:
    return [plan for plan in plans if host in scheduler_for(plan).known_hosts.names]


def _this_machine(plans: list[Plan], *, no_file: bool) -> Iterator[Finding]:
    machine = LocalMachine()
    yield from _to_run_on(machine, _placed_on("", plans), no_file=no_file)
    yield from _folders(machine, plans)
    if not plans:
        yield ask("disk", partial(probes.disk, machine, str(Path.cwd())), [])
    state = ask("state", partial(probes.disk, machine, str(index.state_folder()), 1), [], always=True)
    if state.verdict != OK:
        yield state._replace(text=f"cannot write in {index.state_folder()}. Point XDG_STATE_HOME at a writable folder.")
    yield ask("cron", partial(probes.cron, machine), [plan for plan in plans if plan.config.schedule])
    for scheduler, users in users_by_scheduler(plans):
        yield from scheduler.setup.doctor(users)


def _host(host: str, plans: list[Plan]) -> Section:
    machine, mine = SshMachine(host, ""), _placed_on(host, plans)
    try:
        ssh = ask("ssh", lambda: "logs in as " + machine.sh('echo "$(id -un)@$(uname -n)"').strip(), mine)
        return host, [ssh, *([*_to_run_on(machine, mine), *_folders(machine, mine)] if ssh.verdict == OK else [])]
    finally:
        machine.channel.close()


def _read(file: Path, only: str | None) -> tuple[list[Plan], list[Finding]]:
    whole, plans, found = Findings(), [], []
    names: list[str] = []
    with whole.collect():
        names = list(read_runs(file, whole)[1])
    if only and not whole.problems and only not in names:
        quick_draft(Request(Identity(str(file), only, None)), whole)  # raises, with the names
    found += [Finding(PROBLEM, "file", str(problem), []) for problem in whole.problems]
    for name in [] if whole.problems else [only] if only else names:
        findings = Findings()
        with findings.collect():
            plans.append(quick_draft(Request(Identity(str(file), name, None)), findings).plan())
        # A run whose nodes are started by hand is sound with --node-rank.
        problems = [str(problem) for problem in findings.problems if not isinstance(problem, NodesNotPlaced)]
        found += [Finding(PROBLEM, "run", f"{name}: {problem}", []) for problem in problems]
    return plans, found or [Finding(OK, "runs", ", ".join(plan.name for plan in plans) or "none yet", [])]


def examine(file: Path | None, only: str | None) -> Iterator[Section]:
    """Examine the file, this machine, and then each host of its runs."""
    plans: list[Plan] = []
    if file:
        plans, found = _read(file, only)
        yield str(file), found
    yield f"{this_host()} (this machine)", list(_this_machine(plans, no_file=not file))
    hosts = dict.fromkeys(host for plan in plans for host in scheduler_for(plan).known_hosts.names if host)
    yield from in_parallel(lambda host: _host(host, plans), hosts)
