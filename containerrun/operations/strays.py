"""Stops ranks that outlived their run, on a host that could not be reached when it ended."""

import time

from containerrun.errors import Error
from containerrun.machines.ssh import SshMachine
from containerrun.nodes.node import Node
from containerrun.nodes.task import Task, bare_task
from containerrun.parallel import in_parallel
from containerrun.record.journal import StopDeadline, read_journal
from containerrun.record.provenance import original_of
from containerrun.status.model import Status

_MARGIN_SECONDS = 2


def _unfinished_tasks(status: Status) -> list[Task]:
    run, history, tasks = status.run, status.history, []
    for (stage, node), started in history.tasks.items():
        task = bare_task(run, run.plan.stage(stage), history.attempt, node)
        task.process, task.endpoint = started.process, started.endpoint
        if node in history.gpus and not read_journal(task.folder).done:
            tasks.append(task)
    return tasks


def _stop(status: Status, task: Task) -> str:
    host = status.history.gpus[task.node].host
    machine = SshMachine(host, status.run.plan.uid)
    node = Node(status.run.plan, task.node, machine)
    runtime = node.runtime(task.runtime)
    try:
        node.attach(task)
        if not runtime.is_running(task):
            return ""
        node.stop(task)
        deadline = StopDeadline(task.grace + _MARGIN_SECONDS)
        while node.is_running(task) and not deadline.has_passed([read_journal(task.folder)]):
            time.sleep(0.1)
        runtime.kill(task)
    except Error as error:
        return f"Its ranks on {host} may still run: {error}"
    finally:
        machine.channel.close()
    return f"Stopped the ranks that were left on {host}."


def stop_strays(status: Status) -> list[str]:
    """Stop an ended run's ranks. Returns a line for each host that had any, or where we cannot tell."""
    # A copy's record names the original's ranks.
    if status.is_live or not status.run.plan.is_remote or original_of(status.run):
        return []
    tasks = _unfinished_tasks(status)
    return list(dict.fromkeys(filter(None, in_parallel(lambda task: _stop(status, task), tasks))))
