"""Runs the user's own command beside a live run's ranks, for `exec`."""

from functools import partial

from containerrun.backends.registry import scheduler_for
from containerrun.errors import Busy, Error
from containerrun.nodes.node import Node
from containerrun.nodes.task import Task, active_tasks
from containerrun.operations.terminal.own_command import Say, checked_secrets, command_argv
from containerrun.plan import suggested
from containerrun.plan.bind import Binding
from containerrun.record.history import effective_plan
from containerrun.record.states import State
from containerrun.status.model import Status


def _live_task(status: Status, node: int) -> Task:
    """Find the foreground stage's task on that node, or else a background stage's."""
    run, history = status.run, status.history
    if node not in run.plan.nodes:
        first, last = run.plan.nodes[0], run.plan.nodes[-1]
        raise Error(
            f"--node {node}: {run.label} has {f'nodes {first} to {last}' if last > first else f'node {first}'}."
        )
    if not status.is_live:
        shell = suggested.command(run.plan.file, "shell", str(run.plan.identity))
        raise Error(f"{run.label} has ended ({status.state}). For a fresh container: `{shell}`.")
    tasks = [task for task in active_tasks(run, history) if task.node == node and (task.stage, node) in history.tasks]
    if not tasks or status.state == State.QUEUED:
        raise Busy(f"{run.label} is {status.state}, with nothing started on node {node} just now. Try again shortly.")
    return min(tasks, key=lambda task: run.plan.stage(task.stage).background)


def enter(status: Status, node_rank: int | None, command: tuple[str, ...], warn: Say) -> int:
    """Run the command on a node, and return its exit code. It ends, at the latest, with the run."""
    run, history = status.run, status.history
    plan = effective_plan(run, history)
    task = _live_task(status, plan.nodes[0] if node_rank is None else node_rank)
    facts = run.facts(history.attempt, task.stage)._replace(checkpoint=history.stages[task.stage].checkpoint or "")
    argv = command_argv(Binding(plan, plan.stage(task.stage), facts), task.node, task.gpus, command)

    def run_there(node: Node) -> int:
        node.attach(task)
        with node.named():
            return node.runtime(task.runtime).exec(task, argv, partial(checked_secrets, plan, warn))

    return scheduler_for(plan).terminal.exec(run, history, task, command, run_there)
