"""Runs the user's own command in a fresh container like a run's, for `shell`.

It holds its cards as a run does, and neither builds nor needs the data. It gets no RANK, so that a script cannot join
live ranks by accident. For a Slurm run it must be started inside an allocation.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import count
from shlex import join
from typing import NamedTuple

from msgspec.structs import replace

from containerrun.backends.registry import scheduler_for
from containerrun.config.schema import Stage
from containerrun.errors import Error, Findings, StartProblem
from containerrun.finish.promotion import previous_checkpoint, seen_shards
from containerrun.gpu import cards
from containerrun.gpu.cards import Gpu, GpuRequest, GpusBusy
from containerrun.log import passed_over
from containerrun.nodes.node import Node
from containerrun.nodes.runtimes.base import Image
from containerrun.nodes.task import Task
from containerrun.operations.start.planning import new_draft
from containerrun.operations.terminal.own_command import Say, checked_secrets, command_argv
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan, Request


class Session(NamedTuple):
    node: Node
    image: Image
    gpus: list[Gpu]
    run: Callable[[list[str]], int]
    """Runs an argv on the terminal, in a fresh container, and returns its exit code."""

    @property
    def where(self) -> str:
        return f"on {self.node.host_name}" + (f", in {self.image.name}" if self.image.name else "")


def plan_for_shell(request: Request, progress: Progress) -> Plan:
    findings = Findings()
    draft = new_draft(request, findings, progress)
    plan = draft.plan()
    findings.problems = [problem for problem in findings.problems if not isinstance(problem, StartProblem)]
    findings.refuse()
    with passed_over(Error):  # a shell is where one goes to mend the record
        plan = draft.select_shards(plan, seen_shards(plan))
    return replace(plan, train_tokens=draft.train_tokens, previous_checkpoint=previous_checkpoint(plan))


def _take_gpus(node: Node, stage: Stage, *, share: bool) -> list[Gpu]:
    config = node.plan.config
    if not stage.gpus:
        return []
    try:
        node.take_gpus(GpuRequest(stage.gpus if isinstance(stage.gpus, list) else config.gpus, share))
    except GpusBusy as busy:
        ways = "Share them with --allow-busy-gpus, go without with --set gpus=0, or enter a live run with `exec`."
        raise busy.reworded("\n  ".join([f"gpus: too few are free. {ways}", *busy.lines])) from None
    return cards.for_stage(stage.gpus, node.gpus)


@contextmanager
def open_session(
    plan: Plan, stage: Stage, progress: Progress, warn: Say, *, share: bool, makes_run_root: bool = False
) -> Iterator[Session]:
    """Get the stage's image on the first node, and hold its GPUs there as a run does."""
    config, findings = plan.config, Findings()
    node, secrets = scheduler_for(plan).terminal.shell_node(), checked_secrets(plan, warn)
    view, runtime = Binding(plan, stage, Facts()).view, node.runtime(stage.runtime)

    def exists(path: str) -> bool:
        return bool(node.machine.sh(join(["test", "-e", path]) + " && echo yes; true"))

    try:
        with node.named():
            if not exists(config.workspace):
                raise Error(f"workspace: {config.workspace} does not exist. Create it, or point `workspace` at it.")
            # Before the first run there is no run_root, and a shell makes none.
            mounts = [m for m in view.mounts if m.source != config.run_root or makes_run_root or exists(m.source)]
            runtime.check(stage, findings)
            findings.refuse()
            image = node.get_image(stage, progress)
            gpus, numbers = _take_gpus(node, stage, share=share), count()

            def run(argv: list[str]) -> int:
                name = f"shell-{plan.uid}" + (f"-{number}" if (number := next(numbers)) else "")
                task = Task(name=name, run_dir="", stage=stage.name, node=0, attempt=0, runtime=stage.runtime)
                task.image, task.mounts, task.gpus = image.id, mounts, gpus
                return runtime.shell(task, argv, lambda: secrets)

            yield Session(node, image, gpus, run)
    finally:
        node.machine.release()


def shell(request: Request, command: tuple[str, ...], progress: Progress, ready: Say, warn: Say, *, share: bool) -> int:
    """Run the command in a container like the main stage's. `ready` is told where, just before it starts."""
    plan = plan_for_shell(request, progress)
    with open_session(plan, plan.main_stage, progress, warn, share=share) as session:
        ready(session.where)
        return session.run(command_argv(Binding(plan, plan.main_stage, Facts()), 0, session.gpus, command))
