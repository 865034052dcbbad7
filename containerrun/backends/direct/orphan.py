"""The tasks of a run whose driver is gone."""

import time
from contextlib import suppress

from containerrun.backends.direct.executor import DirectExecutor
from containerrun.config.schema import BUILD
from containerrun.errors import Error
from containerrun.nodes.node import Node
from containerrun.nodes.task import Task, bare_task
from containerrun.record.history import History
from containerrun.record.layout import RunDir


def active_tasks(run: RunDir, history: History) -> list[Task]:
    plan = run.plan
    tasks = []
    for stage in history.active:
        for node in plan.nodes[:1] if stage == BUILD else plan.nodes_of(plan.stage(stage)):
            task = bare_task(run, stage, history.attempt, node)
            if started := history.tasks.get((stage, node)):
                task.process, task.endpoint = started.process, started.endpoint
            tasks.append(task)
    return tasks


class Orphan:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._executor = DirectExecutor(run.plan)
        self._looked_at_sharing = False

    def _is_running(self, node: Node, task: Task) -> bool:
        if self._run.plan.config.slurm:
            lease = task.folder.lease
            return not task.folder.gone.exists() and lease.exists() and time.time() - lease.stat().st_mtime < 30
        if task.endpoint:
            node.runtime(task.runtime).endpoint = task.endpoint
        if not task.process:
            # The driver may have been killed between starting the supervisor and recording that.
            node.find_supervisor(task)
        return node.is_running(task)

    def running_tasks(self, history: History) -> list[Task]:
        """It also brings back the logs of nodes that need syncing. Raises Unreachable."""
        tasks = active_tasks(self._run, history)

        def look(node: Node) -> list[Task]:
            if not (mine := [task for task in tasks if task.node == node.rank]):
                return []
            if not self._looked_at_sharing:
                self._executor.find_who_shares(self._run, node)
            return [task for task in mine if self._is_running(node, task)]

        running = [task for found in self._executor.on_each(look) for task in found]
        self._looked_at_sharing = True
        return running

    def stop(self, history: History) -> None:
        tasks = active_tasks(self._run, history)

        def stop_on(node: Node) -> None:
            for task in tasks:
                with suppress(Error):
                    if task.node == node.rank and self._is_running(node, task) and not self._run.plan.config.slurm:
                        node.stop(task)

        self._executor.on_each(stop_on)
