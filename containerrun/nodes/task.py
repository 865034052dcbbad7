"""Defines a task, which is one node's share of one stage in one attempt."""

from msgspec import Struct

from containerrun.config.schema import Stage
from containerrun.gpu.cards import Gpu
from containerrun.nodes.stage_cards import cards_of
from containerrun.plan.bind import Binding
from containerrun.plan.model import Plan
from containerrun.plan.paths import Mount
from containerrun.record.events import Evaluating, GpusTaken
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir, TaskFolder
from containerrun.record.processes import ProcessId


class Task(Struct, kw_only=True, eq=False):
    """Describes one node's share of one stage. Under Slurm, the driver passes it to the node agent as JSON."""

    name: str
    """Unique among all runs. The task's processes carry it, and its container is named by it."""
    run_dir: str
    stage: str
    node: int
    attempt: int
    runtime: str
    image: str = ""
    gpus: list[Gpu] = []
    mounts: list[Mount] = []
    argv: list[str] = []
    grace: float = 10
    logs: list[str] = []
    files: dict[str, str] = {}
    """What must be on the node before it starts."""
    folders: list[str] = []
    endpoint: str = ""
    process: ProcessId | None = None
    """The supervisor or the container's first process, where the node can see it."""

    @property
    def folder(self) -> TaskFolder:
        return RunDir(self.run_dir).task(self.attempt, self.stage, self.node)


def task_name(plan: Plan, stage: Stage, attempt: int, node: int) -> str:
    return f"{stage.public_name or 'build_'}-{attempt}-{node}-{plan.uid}"


def bare_task(run: RunDir, stage: Stage, attempt: int, node: int) -> Task:
    """Make enough of a task to find it again, stop it and fetch its logs."""
    plan = run.plan
    logs = [run.rank_log(stage.name, rank) for rank in plan.ranks_of(stage, node)]
    logs += [] if stage.is_build else [run.reports(attempt, stage.name, rank) for rank in plan.ranks_of(stage, node)]
    logs += [] if stage.is_build else [run.launcher_log(stage.name, node)] + [run.run_meta] * (node == plan.nodes[0])
    rounds = [event.stage for event in read_history(run).of_kind(Evaluating)] if stage.on_checkpoint else []
    return Task(
        name=task_name(plan, stage, attempt, node) + f"-{rounds.count(stage.name)}" * stage.on_checkpoint,
        run_dir=str(run.path),
        stage=stage.name,
        node=node,
        attempt=attempt,
        runtime=stage.runtime,
        grace=stage.grace,
        logs=list(map(str, logs)),
    )


def taken_gpus(taken: GpusTaken) -> list[Gpu]:
    return [Gpu(number, uuid, "", "") for number, uuid in zip(taken.indexes, taken.uuids, strict=True)]


def active_tasks(run: RunDir, history: History) -> list[Task]:
    """List the tasks of the stages that have not ended, as far as the record describes them."""
    tasks = []
    for stage in (stage for stage in run.plan.all_stages if stage.name in history.active):
        for node in run.plan.nodes_of(stage):
            task = bare_task(run, stage, history.attempt, node)
            task.mounts = Binding(run.plan, stage, run.facts(history.attempt, stage.name)).view.mounts
            if started := history.tasks.get((stage.name, node)):
                task.process, task.endpoint = started.process, started.endpoint
            if taken := history.gpus.get(node):
                task.gpus = cards_of(run.plan, stage, taken_gpus(taken))
            tasks.append(task)
    return tasks
