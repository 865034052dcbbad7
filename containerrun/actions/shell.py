"""`shell` and `exec`: the user's own command, with a run's image, mounts, user and environment."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from shlex import join, quote
from typing import TYPE_CHECKING, cast

from msgspec.structs import replace

from containerrun.actions import preflight
from containerrun.backends.direct.executor import machine_for
from containerrun.config.placeholders import Late
from containerrun.config.schema import BUILD
from containerrun.driver.attempt import stage_gpus
from containerrun.errors import Busy, Error, Findings
from containerrun.finalize.promotion import previous_checkpoint, seen_shards
from containerrun.gpu.cards import Gpu
from containerrun.nodes.machines.interactive import has_terminal, run_here, run_on
from containerrun.nodes.node import Node
from containerrun.nodes.runtimes import apptainer
from containerrun.nodes.runtimes.base import RUN_VARIABLE
from containerrun.nodes.runtimes.docker.request import ORIGIN_LABEL, UID_LABEL
from containerrun.nodes.task import container_name, rank_environment, task_name
from containerrun.plan.bind import BASH, Binding, Facts
from containerrun.plan.make import load_secrets
from containerrun.plan.model import Plan, Request
from containerrun.plan.paths import Mount
from containerrun.plan.shards import Progress
from containerrun.record import events
from containerrun.record.history import effective_plan
from containerrun.record.processes import this_host
from containerrun.record.states import State
from containerrun.status.model import Status

if TYPE_CHECKING:
    from containerrun.nodes.runtimes.docker.runtime import DockerRuntime

Say = Callable[[str], None]
_ANY_SHELL = ["sh", "-c", "command -v bash >/dev/null && exec bash; exec sh"]
_THROUGH_SLURM = "CONTAINERRUN_THROUGH_SLURM"
# What stops `up`, but not a look around.
_HARMLESS = ("data", "nodes:")


def _argv(binding: Binding, node: int, gpus: list[Gpu], command: tuple[str, ...]) -> list[str]:
    """The command under the node's environment. It is no rank, so it cannot take a real one's place."""
    env, defaults = rank_environment(binding, gpus)
    if gpus and binding.stage.runtime == "docker":  # Docker tells only a container's first process
        env["NVIDIA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in gpus)
    first = (binding.plan.ranks_of(binding.stage, node) or [0])[0]
    env |= binding.environment(binding.scope(rank=first, local_rank=0, node_rank=node), node)
    exports = [f"export {name}={quote(value)}" for name, value in env.items() if not isinstance(value, Late)]
    own_shell = binding.stage.runtime == "host" and not binding.plan.config.hosts and os.environ.get("SHELL")
    words = binding.with_prelude(list(command) or ([own_shell] if own_shell else _ANY_SHELL))
    lines = [f"cd {quote(binding.view.workspace)} || exit", *defaults, *exports]
    if binding.stage.prelude.strip():
        lines.append(f'command -v bash >/dev/null || {{ shift {len(BASH)}; set -- sh -ec "$@"; }}')
    return ["sh", "-c", "\n".join([*lines, 'exec "$@"']), "containerrun", *words]


def _run_beside(node: Node, binding: Binding, mounts: list[Mount], argv: list[str], env: dict[str, str]) -> int:
    """For the runtimes whose containers cannot be entered, and need not be: they share the host's processes."""
    if isinstance(runtime := node.runtime(binding.stage.runtime), apptainer.ApptainerRuntime):
        image, root = runtime.image_file(binding.stage), node.machine.user_ids()[0] == 0
        argv = apptainer.exec_argv(node.plan, mounts, image, gpus=bool(binding.stage.gpus), root=root) + argv
        env = {name: env[name] for name in env.keys() & {RUN_VARIABLE}} | apptainer.passed_in(env)
    return run_on(node.machine, argv, env)


def _secrets(plan: Plan, warn: Say) -> dict[str, str]:
    findings = Findings()
    secrets = load_secrets(plan, findings)
    findings.refuse()
    for warning in findings.warnings:
        warn(warning)
    return secrets


def _plan_for_shell(request: Request, progress: Progress) -> Plan:
    findings = Findings()
    draft = preflight.new_draft(request, findings, progress)
    plan = draft.plan()
    findings.problems = [problem for problem in findings.problems if not str(problem).startswith(_HARMLESS)]
    findings.refuse()
    if plan.config.slurm and not preflight.in_allocation():
        raise Error(
            f"{plan.name} runs under Slurm, and a shell here would not be on one of its nodes. Get a node with "
            f"`srun --pty [OPTIONS] containerrun shell {plan.name}`, or stay here with --set slurm=false --set gpus=0."
        )
    with suppress(Error):  # a shell is where one goes to mend the record
        plan = draft.select_shards(plan, seen_shards(plan))
    return replace(plan, train_tokens=draft.train_tokens, previous_checkpoint=previous_checkpoint(plan))


def _take_gpus(node: Node, *, share: bool) -> list[Gpu]:
    stage, config = node.plan.main_stage, node.plan.config
    if not stage.gpus:
        return []
    try:
        node.claim_gpus(stage.gpus if isinstance(stage.gpus, list) else config.gpus, share=share)
    except Busy as busy:
        holders = str(busy).partition("\n")[2]
        ways = "Share them with --allow-busy-gpus, go without with --set gpus=0, or enter a live run with `exec`."
        raise Busy(f"gpus: too few are free. {ways}\n{holders}".strip()) from None
    return stage_gpus(stage, node.gpus)


def shell(request: Request, command: tuple[str, ...], progress: Progress, ready: Say, warn: Say, *, share: bool) -> int:
    """A fresh container like the main stage's, on the first node. It holds its GPUs as a run does.

    `ready` is told where it is, just before the command starts.
    """
    plan = _plan_for_shell(request, progress)
    stage, config, findings = plan.main_stage, plan.config, Findings()
    secrets = _secrets(plan, warn)
    node = Node(plan, 0, machine_for(config, 0, False, plan.uid))
    binding, runtime = Binding(plan, stage, Facts()), node.runtime(stage.runtime)

    def exists(path: str) -> bool:
        return bool(node.machine.sh(join(["test", "-e", path]) + " && echo yes; true"))

    try:
        with node.named():
            if not exists(config.workspace):
                raise Error(f"workspace: {config.workspace} does not exist. Create it, or point `workspace` at it.")
            # Before the first run there is no run_root, and a shell makes none.
            mounts = [one for one in binding.view.mounts if one.source != config.run_root or exists(one.source)]
            runtime.check(stage, findings)
            findings.refuse()
            image = node.get_image(stage, progress)
            gpus = _take_gpus(node, share=share)
            ready(f"on {node.machine.host or this_host()}" + (f", in {image.name}" if image.name else ""))
            argv = _argv(binding, 0, gpus, command)
            if stage.runtime != "docker":
                return _run_beside(node, binding, mounts, argv, secrets)
            from containerrun.nodes.runtimes.docker.interactive import idle_container, run_inside

            docker = cast("DockerRuntime", runtime)
            wanted = docker.request(f"a shell in {config.workspace}", image.id, mounts, [gpu.uuid for gpu in gpus])
            wanted["environment"] = secrets | wanted["environment"]
            # It is no run's container, so nothing that tidies up after runs may take it.
            del wanted["labels"][UID_LABEL], wanted["labels"][ORIGIN_LABEL], wanted["environment"][RUN_VARIABLE]
            with idle_container(docker, wanted) as name:
                return run_inside(docker.engine, name, argv)
    finally:
        node.machine.release()


def _live_stage(status: Status, node: int) -> str:
    """The foreground stage, or else a background one, that has a job on the node."""
    run, history = status.run, status.history
    if node not in run.plan.nodes:
        first, last = run.plan.nodes[0], run.plan.nodes[-1]
        raise Error(
            f"--node {node}: {run.label} has {f'nodes {first} to {last}' if last > first else f'node {first}'}."
        )
    if not status.is_live:
        raise Error(
            f"{run.label} has ended ({status.state}). For a fresh container: `containerrun shell {run.plan.name}`."
        )
    names = [stage for stage, number in history.tasks if number == node and stage in history.active]
    if not names or status.state == State.QUEUED:
        raise Busy(f"{run.label} is {status.state}, with nothing started on node {node} just now. Try again shortly.")
    return str(max(names, key=lambda name: name == BUILD or not run.plan.stage(name).background))


def _through_slurm(status: Status, node: int, host: str, command: tuple[str, ...]) -> int:
    job = status.history.of_kind(events.AllocationEntered)[-1].job
    argv = ["srun", f"--jobid={job}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}"]
    argv += ["--job-name=exec", "--export=ALL", "--quiet", "--cpu-bind=none", "--mpi=none", "--chdir=/"]
    argv += ["--pty"] * has_terminal()
    words = ["exec", str(status.run.path), "--node", str(node), "--", *command]
    return run_here([*argv, sys.executable, "-m", "containerrun", *words], {_THROUGH_SLURM: "1"})


def enter(status: Status, node_rank: int | None, command: tuple[str, ...], warn: Say) -> int:
    """Run the command beside a live run's ranks. It ends, at the latest, with the run."""
    run, history = status.run, status.history
    plan = effective_plan(run, history)
    number = plan.nodes[0] if node_rank is None else node_rank
    name = _live_stage(status, number)
    stage = plan.main_stage if name == BUILD else plan.stage(name)
    site = history.gpus[number]
    node = Node(plan, number, machine_for(plan.config, number, plan.node_rank is not None, plan.uid))
    came_through_slurm = os.environ.pop(_THROUGH_SLURM, "")
    if not node.machine.host and site.host != this_host():
        if plan.config.slurm and not came_through_slurm:
            return _through_slurm(status, number, site.host, command)
        raise Error(f"{run.label} runs on {site.host}. Run this command there.")
    held = [Gpu(index, uuid, "", "") for index, uuid in zip(site.indexes, site.uuids, strict=True)]
    facts = run.facts(history.attempt, name)._replace(checkpoint=history.stages[name].checkpoint or "")
    binding = Binding(plan, stage, facts)
    argv = _argv(binding, number, stage_gpus(stage, held), command)
    with node.named():
        if stage.runtime != "docker":
            return _run_beside(
                node, binding, binding.view.mounts, argv, _secrets(plan, warn) | {RUN_VARIABLE: plan.uid}
            )
        from containerrun.nodes.runtimes.docker.interactive import run_inside

        docker = cast("DockerRuntime", node.runtime("docker"))
        docker.endpoint = history.tasks[name, number].endpoint
        return run_inside(docker.engine, container_name(plan, task_name(plan, name, history.attempt, number)), argv)
