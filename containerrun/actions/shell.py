"""`shell`: the user's own command in a fresh container like a run's."""

from shlex import join

from msgspec.structs import replace

from containerrun.actions import preflight
from containerrun.actions.own_command import Say, checked_secrets, command_argv
from containerrun.backends.registry import scheduler_for
from containerrun.errors import Error, Findings, StartProblem
from containerrun.finalize.promotion import previous_checkpoint, seen_shards
from containerrun.gpu import cards
from containerrun.gpu.cards import Gpu, GpuRequest, GpusBusy
from containerrun.log import passed_over
from containerrun.nodes.node import Node
from containerrun.nodes.task import Task
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.model import Plan, Request
from containerrun.plan.shards import Progress


def _plan_for_shell(request: Request, progress: Progress) -> Plan:
    findings = Findings()
    draft = preflight.new_draft(request, findings, progress)
    plan = draft.plan()
    findings.problems = [problem for problem in findings.problems if not isinstance(problem, StartProblem)]
    findings.refuse()
    with passed_over(Error):  # a shell is where one goes to mend the record
        plan = draft.select_shards(plan, seen_shards(plan))
    return replace(plan, train_tokens=draft.train_tokens, previous_checkpoint=previous_checkpoint(plan))


def _take_gpus(node: Node, *, share: bool) -> list[Gpu]:
    stage, config = node.plan.main_stage, node.plan.config
    if not stage.gpus:
        return []
    try:
        node.take_gpus(GpuRequest(stage.gpus if isinstance(stage.gpus, list) else config.gpus, share))
    except GpusBusy as busy:
        ways = "Share them with --allow-busy-gpus, go without with --set gpus=0, or enter a live run with `exec`."
        raise busy.reworded("\n  ".join([f"gpus: too few are free. {ways}", *busy.lines])) from None
    return cards.for_stage(stage.gpus, node.gpus)


def shell(request: Request, command: tuple[str, ...], progress: Progress, ready: Say, warn: Say, *, share: bool) -> int:
    """A fresh container like the main stage's, on the first node. It holds its GPUs as a run does.

    `ready` is told where it is, just before the command starts.
    """
    plan = _plan_for_shell(request, progress)
    stage, config, findings = plan.main_stage, plan.config, Findings()
    node, secrets = scheduler_for(plan).shell_node(), checked_secrets(plan, warn)
    binding, runtime = Binding(plan, stage, Facts()), node.runtime(stage.runtime)

    def exists(path: str) -> bool:
        return bool(node.machine.sh(join(["test", "-e", path]) + " && echo yes; true"))

    try:
        with node.named():
            if not exists(config.workspace):
                raise Error(f"workspace: {config.workspace} does not exist. Create it, or point `workspace` at it.")
            # Before the first run there is no run_root, and a shell makes none.
            mounts = [mount for mount in binding.view.mounts if mount.source != config.run_root or exists(mount.source)]
            runtime.check(stage, findings)
            findings.refuse()
            image = node.get_image(stage, progress)
            gpus = _take_gpus(node, share=share)
            ready(f"on {node.host_name}" + (f", in {image.name}" if image.name else ""))
            task = Task(
                name=f"shell-{plan.uid}", run_dir="", stage=stage.name, node=0, attempt=0, runtime=stage.runtime
            )
            task.image, task.mounts, task.gpus = image.id, mounts, gpus
            return runtime.shell(task, command_argv(binding, 0, gpus, command), lambda: secrets)
    finally:
        node.machine.release()
