"""Runs tasks on nodes that the driver reaches itself."""

import os
import time
from collections.abc import Callable
from functools import partial
from shlex import quote

from containerrun.backends.base import Executor, Poll, Site, TaskEnd
from containerrun.backends.direct.health import DirectHealth
from containerrun.backends.direct.node_set import NodeSet
from containerrun.backends.direct.remote import DirectRemote
from containerrun.errors import Error, Unreachable
from containerrun.gpu.cards import GpuRequest
from containerrun.log import passed_over
from containerrun.machines import gpu_health
from containerrun.machines.channel import hang_up_on
from containerrun.machines.ssh import SshMachine
from containerrun.nodes.node import Node
from containerrun.nodes.task import Task
from containerrun.nodes.task_ending import stop_own_containers
from containerrun.nodes.task_files import SCRIPTS
from containerrun.parallel import in_parallel
from containerrun.record import event_log, events
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir
from containerrun.record.privacy import making_like
from containerrun.secrets.references import Secrets


def _has_cards(node: Node) -> tuple[int, bool]:
    return node.rank, bool(node.gpus) or gpu_health.has_cards(node.machine)


class DirectExecutor(Executor):
    def __init__(self, run: RunDir, nodes: NodeSet, gpus: GpuRequest) -> None:
        self._run, self.nodes, self._gpus, self.is_remote = run, nodes, gpus, nodes.is_remote
        self.remote: DirectRemote = DirectRemote(run, nodes)
        self.health: DirectHealth = DirectHealth(run, self.remote, gpus)
        self._is_spread_by_hand = nodes.plan.is_spread_by_hand
        self._ends: dict[Task, int] = {}
        self._attached: list[Task] = []
        """Those that are not yet followed."""

    def _free_port(self) -> int:
        # Nodes that are started by hand cannot tell each other of a port.
        return 29500 if self._is_spread_by_hand else self.nodes.first.machine.free_ports(1)[0]

    def _prepare_node(self, history: History, attempt: int, node: Node) -> None:
        run = self._run
        self.nodes.find_who_shares(run, node)
        if attempt > 1 and not history.active:  # an adopted attempt's ranks go on
            node.clear(run.plan.uid, wait=False)
            node.fetch_old_logs(run)
        node.prepare(history, self._gpus, exact_images=True)
        if node.gpus and self.nodes.plan.config.gpu_health:
            self.health.watch(attempt, node, has_ranks=bool(history.active))
        if machine := node.sync_machine:
            machine.sh(making_like(run.path))
            machine.put({run.private / name: text for name, text in SCRIPTS.items()} | {run.git_ignore: "*\n"}, [])
            first = quote(str(run.private / f"first{attempt}"))
            node.takes_copies = int(machine.sh(f"ln -s {node.rank} {first} 2>/dev/null; readlink {first}")) == node.rank

    def _master_addr(self) -> str:
        config, first = self.nodes.plan.config, self.nodes.first
        if config.nodes == 1:
            return config.master_addr or "127.0.0.1"
        if not config.master_addr and isinstance(first.machine, SshMachine):
            return first.machine.address()
        return config.master_addr or config.hosts[0].rpartition("@")[2]

    def _addresses(self) -> dict[int, str]:
        plan = self.nodes.plan
        apart = [self.nodes[plan.span_of(stage).start] for stage in plan.stages if stage.own_node]
        return {node.rank: node.machine.address() for node in apart if isinstance(node.machine, SshMachine)}

    def prepare(self, attempt: int) -> Site:
        self.health.check_before_retry(attempt)
        self.nodes.on_each(partial(self._prepare_node, read_history(self._run), attempt))
        self.health.start_sampling()
        return Site(
            self._master_addr(),
            shared=not (self.remote.needs_sync() or self._is_spread_by_hand),
            gpus={node.rank: node.gpus for node in self.nodes},
            images={node.rank: node.images for node in self.nodes},
            hosts={node.rank: node.host_name for node in self.nodes},
            has_cards=dict(self.nodes.on_each(_has_cards)),
            ports=iter(self._free_port, None),  # each is chosen only when its stage starts
            addresses=self._addresses(),
        )

    def _follow(self, task: Task) -> None:
        if watcher := self.remote.watchers.get(task.node):
            watcher.follow(task)
        elif task.process:
            # An older kernel has no pidfd, and nor has conda's Python. The next poll then sees the end.
            with passed_over(OSError, AttributeError):
                self._ends[task] = os.pidfd_open(task.process.pid)

    def attach(self, tasks: list[Task]) -> None:
        for task in tasks:
            self.nodes[task.node].attach(task)
        self._attached += tasks

    def poll(self, tasks: list[Task]) -> Poll:
        while self._attached:
            self.remote.start_watchers()
            if not (task := self._attached.pop()).process:  # its driver may have died before recording it
                with passed_over(Error):
                    self.nodes[task.node].find_supervisor(task)
            self._follow(task)
        return Poll(list(filter(self._is_running, tasks)), self.remote.silent_nodes())

    def start(self, tasks: list[Task], secrets: Secrets, started: Callable[[Task], None]) -> None:
        def start_one(task: Task) -> None:
            node, watcher = self.nodes[task.node], self.remote.watchers.get(task.node)
            try:
                with node.named():
                    node.start(task, secrets)
            except Unreachable:
                if not watcher:
                    raise
                watcher.follow(task, unsent_secrets=secrets)
            else:
                self._follow(task)
            started(task)

        in_parallel(start_one, tasks)

    def task_end(self, task: Task) -> TaskEnd:
        watcher = self.remote.watchers.get(task.node)
        if watcher and (watcher.silent_since or task in watcher.start_errors):
            error = watcher.start_errors.get(task, "")
        else:
            error = self.nodes[task.node].runtime(task.runtime).interruption(task)
        return TaskEnd(error, vanished=bool(watcher and task in watcher.ended_unseen))

    def _is_running(self, task: Task) -> bool:
        if watcher := self.remote.watchers.get(task.node):
            self.remote.clear_wakeup()
            return watcher.is_running(task)
        try:
            running = self.nodes[task.node].is_running(task)
        except Unreachable:
            self.remote.own_silence = self.remote.own_silence or time.monotonic()
            return True
        self.remote.own_silence = None
        if not running and task in self._ends:
            os.close(self._ends.pop(task))
        return running

    def wakers(self) -> list[int]:
        return [self.remote.wakeup, *self._ends.values()]

    def stop(self, task: Task) -> None:
        if watcher := self.remote.watchers.get(task.node):
            watcher.stop(task)
        else:
            with passed_over(Error):  # the supervisor also looks for the stop file
                self.nodes[task.node].stop(task)

    def kill(self, task: Task) -> None:
        if task.node not in self.remote.silent_nodes():
            node = self.nodes[task.node]
            with passed_over(Error):
                node.runtime(task.runtime).kill(task)
                stop_own_containers(node.machine, self._run, task.name)
            with passed_over(Error, OSError, ValueError):
                node.fetch(task, whole=True)  # ranks go on printing after their supervisor has been killed
        if task in self._ends:
            os.close(self._ends.pop(task))

    def close(self) -> None:
        silent = {
            *self.remote.silent_nodes(),
            *(number for number, watcher in self.remote.watchers.items() if watcher.silent_since),
        }
        for watcher in self.remote.watchers.values():
            watcher.close()
        self.health.stop_watching_gpus(look=False)
        self.health.stop_sampling()
        left_behind = self.health.relocation.left_behind

        def leave(node: Node) -> None:
            host, cleared = node.machine.host, False
            if node.rank not in silent or node in left_behind:
                with passed_over(Error):
                    node.clear(self.nodes.plan.uid)
                    stop_own_containers(node.machine, self._run)
                    cleared = True
            if cleared or not host:
                node.machine.release()
                return
            hang_up_on(host)
            fix = "Look when it is back." if node in left_behind else "The next `up` of this run removes them."
            message = f"{host} cannot be reached, so ranks may still run there. {fix}"
            with passed_over(OSError):
                event_log.append(self._run, events.Warned(message))

        in_parallel(leave, [*self.nodes, *left_behind])
