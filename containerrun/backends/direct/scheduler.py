"""Places a run on this machine or on `hosts`, and finds its tasks there once its driver is gone."""

import signal
from pathlib import Path

from containerrun.backends.base import UNWATCHED, Alive, Executor, Gone, Placement, Scheduler, gone_with_its_host
from containerrun.backends.direct.capabilities import DirectGpus, DirectHosts, DirectSetup, DirectTerminal
from containerrun.backends.direct.executor import DirectExecutor
from containerrun.backends.direct.host_checks import check_nodes
from containerrun.backends.direct.node_set import NodeSet
from containerrun.errors import Error, Findings
from containerrun.gpu.cards import GpuRequest, GpusBusy, Wanted
from containerrun.log import passed_over
from containerrun.nodes import waiting_room
from containerrun.nodes.node import Node
from containerrun.nodes.stop_order import tasks_to_stop
from containerrun.nodes.task import Task, active_tasks
from containerrun.plan.data.shards import Scan
from containerrun.plan.model import Plan
from containerrun.record import requests
from containerrun.record.history import History
from containerrun.record.layout import RunDir
from containerrun.record.states import State


class DirectScheduler(Scheduler):
    tasks_outlive_driver = True
    setup = DirectSetup()

    def __init__(self, plan: Plan, peer: Scheduler | None = None) -> None:
        super().__init__(plan, peer)
        self._nodes = NodeSet(plan)
        self.gpus: DirectGpus = DirectGpus(self._nodes)
        self.known_hosts = DirectHosts(self._nodes)
        self.terminal = DirectTerminal(self._nodes)
        self._last_stop: tuple[int, bool] | None = None

    def check(self, gpus: Wanted, scans: dict[str, Scan], findings: Findings, *, lenient: bool) -> None:
        check_nodes(self._nodes, gpus, scans, findings, lenient=lenient)

    def dry_run(self, gpus: GpuRequest, findings: Findings) -> Placement:
        nodes, config = self._nodes, self.plan.config
        placement = Placement([], {}, config.hosts)
        if nodes.is_remote and findings.unchecked:  # asking again would only wait for a host that is down
            return placement
        for stage in nodes.first.container_stages:
            with passed_over(Error):
                if image := nodes.first.runtime(stage.runtime).find_image(stage):
                    placement.images[image.name] = image
        with passed_over(Error):
            try:
                for free, count in nodes.on_each(lambda node: node.free_gpus(gpus))[:1] if gpus.wanted else ():
                    placement.gpus.extend(free[:count])
            except GpusBusy as busy:
                findings.warn(str(busy))
        return placement._replace(shared=config.nodes == 1 or (nodes.is_remote and nodes.seems_shared()))

    def executor(self, run: RunDir) -> Executor:
        return DirectExecutor(run, self._nodes, self.gpus.request)

    def _is_running(self, node: Node, task: Task) -> bool:
        node.attach(task)
        if not task.process:  # the driver may have been killed between starting the supervisor and recording that
            node.find_supervisor(task)
        return node.is_running(task)

    def describe(self, run: RunDir, history: History) -> Alive | Gone:
        """It also brings back the logs of nodes that need syncing."""
        if not self.plan.config.hosts and (gone := gone_with_its_host(history, run)):
            return gone
        tasks = active_tasks(run, history)

        def look(node: Node) -> list[Task]:
            mine = [task for task in tasks if task.node == node.rank]
            if mine and not self._nodes.knows_who_shares:
                self._nodes.find_who_shares(run, node)
            return [task for task in mine if self._is_running(node, task)]

        is_running = any(self._nodes.on_each(look))
        self._nodes.knows_who_shares = True
        return UNWATCHED if is_running else Gone()

    def cancel(self, run: RunDir, history: History, state: State, *, overdue: bool) -> bool:
        if history.driver and history.driver.is_alive:
            if history.waiting:  # in a process of its own, as an earlier release left it
                history.driver.send(signal.SIGTERM)
                history.driver.send(signal.SIGCONT)
            return False
        if history.waiting:
            return False
        tasks = tasks_to_stop(run, history, at_once=overdue or state == State.UNREACHABLE)

        def stop_on(node: Node) -> None:
            for task in (task for task in tasks if task.node == node.rank):
                with passed_over(Error):
                    if self._is_running(node, task):
                        node.stop(task)

        if (stop := (len(tasks), requests.is_asked_to_hurry(run.stop_request))) != self._last_stop:
            self._last_stop = stop
            self._nodes.on_each(stop_on)
        return state == State.UNREACHABLE and (overdue or bool(self.plan.config.hosts))

    def cleanup(self, run: RunDir, history: History) -> None:
        if history.waiting:  # nothing of it has started
            waiting_room.withdraw(Path(history.waiting.entry))
            return
        executor = self.executor(run)
        executor.attach(tasks := active_tasks(run, history))
        for task in tasks:
            # The driver may have died while its container was being created.
            if not task.process and (image := history.images.get(self.plan.stage(task.stage).image_name)):
                node = self._nodes[task.node]
                task.image = image.ids.get(node.host_name, image.id)
                with passed_over(Error):
                    node.runtime(task.runtime).forestall(task)
        executor.close()
