"""What `doctor` asks of which machine. A fault is a problem only where a run needs what is at fault."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import NamedTuple

from containerrun.actions import preflight
from containerrun.backends.base import in_parallel
from containerrun.config.merge import read_runs
from containerrun.errors import Error, Findings
from containerrun.nodes import probes
from containerrun.nodes.machines.base import Machine
from containerrun.nodes.machines.local import LocalMachine
from containerrun.nodes.machines.ssh import SshMachine
from containerrun.nodes.runtimes.docker.engine import Engine
from containerrun.plan.draft import Draft
from containerrun.plan.model import Identity, Plan, Request
from containerrun.record import index
from containerrun.record.processes import this_host

OK, NOTE, PROBLEM = "ok", "note", "PROBLEM"


class Finding(NamedTuple):
    verdict: str
    topic: str
    text: str
    needed_by: list[str]


Section = tuple[str, list[Finding]]


def _ask(topic: str, question: Callable[[], str], plans: list[Plan], *, always: bool = False) -> Finding:
    names = [plan.name for plan in plans]
    try:
        return Finding(OK, topic, question(), names)
    except (Error, OSError) as error:
        text = str(error).removeprefix("gpus: ").removeprefix("slurm: ")
        return Finding(PROBLEM if plans or always else NOTE, topic, text, names)


def _using(plans: list[Plan], runtime: str, *, gpus: bool = False) -> list[Plan]:
    return [plan for plan in plans if any(s.runtime == runtime and (s.gpus or not gpus) for s in plan.stages)]


def _docker(machine: Machine, context: str, plans: list[Plan], has_gpus: bool, *, always: bool) -> Iterator[Finding]:
    engines: list[Engine] = []

    def connect() -> str:
        engines.append(Engine(machine.host, context))
        return probes.docker(engines[0])

    yield (found := _ask("Docker", connect, plans, always=always))
    with_gpus = _using(plans, "docker", gpus=True)
    if found.verdict == OK and (has_gpus or with_gpus):
        yield _ask("toolkit", partial(probes.toolkit, machine, engines[0]), with_gpus, always=always)


def _to_run_on(machine: Machine, plans: list[Plan], *, no_file: bool = False) -> Iterator[Finding]:
    """Without a runs.toml, Docker counts as needed: it is the default runtime."""
    yield (gpus := _ask("GPUs", partial(probes.driver, machine), [plan for plan in plans if plan.config.gpus]))
    in_docker = _using(plans, "docker")
    for context in sorted({plan.config.docker.context for plan in in_docker}) or [""]:
        mine = [plan for plan in in_docker if plan.config.docker.context == context]
        yield from _docker(machine, context, mine, gpus.verdict == OK, always=no_file)
    if in_apptainer := _using(plans, "apptainer"):
        yield _ask("Apptainer", partial(probes.apptainer, machine), in_apptainer)


def _folders(machine: Machine, plans: list[Plan]) -> Iterator[Finding]:
    for workspace in dict.fromkeys(plan.config.workspace for plan in plans):
        mine = [plan for plan in plans if plan.config.workspace == workspace]
        yield (found := _ask("workspace", partial(probes.folder, machine, workspace), mine))
        for root in dict.fromkeys(plan.config.run_root for plan in mine if found.verdict == OK):
            users = [plan for plan in mine if plan.config.run_root == root]
            least = max(plan.config.min_free_disk for plan in users)
            yield _ask("disk", partial(probes.disk, machine, root, least), users)


def _submittable(plan: Plan) -> str:
    findings = Findings()
    preflight.check_site(plan, plan.config.gpus, {}, findings, lenient=False)
    findings.refuse()
    return " ".join([f"{plan.name}'s job is accepted.", *findings.warnings])


def _this_machine(plans: list[Plan], *, no_file: bool) -> Iterator[Finding]:
    machine, in_slurm = LocalMachine(), [plan for plan in plans if plan.config.slurm]
    yield from _to_run_on(machine, [p for p in plans if not (p.config.hosts or p.config.slurm)], no_file=no_file)
    yield from _folders(machine, plans)
    if not plans:
        yield _ask("disk", partial(probes.disk, machine, str(Path.cwd())), [])
    state = _ask("state", partial(probes.disk, machine, str(index.state_folder()), 1), [], always=True)
    if state.verdict != OK:
        yield state._replace(text=f"cannot write in {index.state_folder()}. Point XDG_STATE_HOME at a writable folder.")
    yield _ask("cron", partial(probes.cron, machine), [plan for plan in plans if plan.config.schedule])
    yield (cluster := _ask("Slurm", probes.slurm_cluster, in_slurm))
    for plan in in_slurm if cluster.verdict == OK else ():
        yield _ask("Slurm", partial(_submittable, plan), [plan])


def _host(host: str, plans: list[Plan]) -> Section:
    machine, mine = SshMachine(host, ""), [plan for plan in plans if host in plan.config.hosts]
    try:
        ssh = _ask("ssh", lambda: "logs in as " + machine.sh('echo "$(id -un)@$(uname -n)"').strip(), mine)
        return host, [ssh, *([*_to_run_on(machine, mine), *_folders(machine, mine)] if ssh.verdict == OK else [])]
    finally:
        machine.channel.close()


def _read(file: Path, only: str | None) -> tuple[list[Plan], list[Finding]]:
    whole, plans, found = Findings(), [], []
    names: list[str] = []
    with whole.collect():
        names = list(read_runs(file, whole)[1])
    if only and not whole.problems and only not in names:
        Draft(Request(Identity(str(file), only, None)), whole, lambda _: 1, lambda _: None)  # raises, with the names
    found += [Finding(PROBLEM, "file", str(problem), []) for problem in whole.problems]
    for name in [] if whole.problems else [only] if only else names:
        findings = Findings()
        with findings.collect():
            plans.append(Draft(Request(Identity(str(file), name, None)), findings, lambda _: 1, lambda _: None).plan())
        # A run whose nodes are started by hand is sound with --node-rank.
        problems = [str(problem) for problem in findings.problems if "--node-rank K" not in str(problem)]
        found += [Finding(PROBLEM, "run", f"{name}: {problem}", []) for problem in problems]
    return plans, found or [Finding(OK, "runs", ", ".join(plan.name for plan in plans) or "none yet", [])]


def examine(file: Path | None, only: str | None) -> Iterator[Section]:
    """The file, this machine, and then each host of its runs."""
    plans: list[Plan] = []
    if file:
        plans, found = _read(file, only)
        yield str(file), found
    yield f"{this_host()} (this machine)", list(_this_machine(plans, no_file=not file))
    hosts = dict.fromkeys(host for plan in plans for host in plan.config.hosts)
    yield from in_parallel(lambda host: _host(host, plans), hosts)
