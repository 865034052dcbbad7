"""Nodes that the driver reaches itself: this machine, or `hosts` over ssh."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from shlex import quote
from typing import TypeVar

from containerrun.backends.base import Executor, Site, in_parallel
from containerrun.backends.direct.watcher import Watcher
from containerrun.config.schema import Run
from containerrun.errors import Error, Unreachable
from containerrun.gpu.sampler import Sampler
from containerrun.nodes.machines.base import Machine
from containerrun.nodes.machines.channel import hang_up_on
from containerrun.nodes.machines.local import LocalMachine
from containerrun.nodes.machines.ssh import SshMachine
from containerrun.nodes.node import Node
from containerrun.nodes.task import SCRIPTS, Task
from containerrun.plan.model import Plan
from containerrun.record import event_log, events
from containerrun.record.layout import RunDir
from containerrun.record.processes import this_host

T = TypeVar("T")


def machine_for(config: Run, node: int, by_hand: bool, claim_mark: str) -> Machine:
    return SshMachine(config.hosts[node], claim_mark) if config.hosts and not by_hand else LocalMachine()


class DirectExecutor(Executor):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        by_hand = plan.node_rank is not None
        self.nodes = {n: Node(plan, n, machine_for(plan.config, n, by_hand, plan.identity.key)) for n in plan.nodes}
        self._watchers: dict[int, Watcher] = {}
        self._samplers: list[Sampler] = []
        self._ends: dict[Task, int] = {}
        self._wakeup = -1
        self._silent_since: float | None = None

    @property
    def is_remote(self) -> bool:
        return any(node.machine.host for node in self.nodes.values())

    def on_each(self, function: Callable[[Node], T]) -> list[T]:
        def call(node: Node) -> T:
            with node.named():
                return function(node)

        return in_parallel(call, self.nodes.values())

    def machine(self, node: int) -> Machine:
        mine = self.nodes[node]
        return mine.machine if mine.sync_machine else LocalMachine()

    def free_port(self) -> int:
        # Nodes that are started by hand cannot tell each other of a port.
        by_hand = self.plan.node_rank is not None and self.plan.config.nodes > 1
        return 29500 if by_hand else self.nodes[self.plan.nodes[0]].machine.free_ports(1)[0]

    def find_who_shares(self, run: RunDir, node: Node) -> None:
        if node.machine.host:
            # Only the real run directory has a plan: it is never copied out.
            answer = node.machine.sh(f"grep -qsF {run.plan.uid} {quote(str(run.plan_file))} && echo yes || true")
            node.shares_run_dir = answer.strip() == "yes"

    def seems_shared(self) -> bool:
        """Whether every node will see our run directory, as far as can be told before there is one."""
        folder = self.plan.config.run_root
        while not os.path.exists(folder):
            folder = os.path.dirname(folder)

        def sees_it(node: Node) -> bool:
            script = f"stat -L -c '%i %.9Z' {quote(folder)} 2>/dev/null; true"
            # Another run may change the folder meanwhile, so we look before and after.
            before, theirs, after = (one.sh(script) for one in (LocalMachine(), node.machine, LocalMachine()))
            return theirs in (before, after)

        return all(self.on_each(sees_it))

    def _prepare_node(self, run: RunDir, attempt: int, node: Node) -> None:
        self.find_who_shares(run, node)
        if attempt > 1:
            node.clear(run.plan.uid, wait=False)
            node.fetch_old_logs(run)
        if machine := node.sync_machine:
            machine.put({run.private / name: text for name, text in SCRIPTS.items()} | {run.git_ignore: "*\n"}, [])
            first = quote(str(run.private / f"first{attempt}"))
            node.takes_copies = int(machine.sh(f"ln -s {node.rank} {first} 2>/dev/null; readlink {first}")) == node.rank

    def start_over(self) -> None:
        """An attempt begins: what an earlier one left on a lost node is no longer waited for."""
        if self._wakeup < 0:
            self._wakeup = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            remote = [node for node in self.nodes.values() if node.machine.host]
            self._watchers = {node.rank: Watcher(node, lambda: os.eventfd_write(self._wakeup, 1)) for node in remote}
        for watcher in self._watchers.values():
            watcher.forget_tasks()

    def _clear_wakeup(self) -> None:
        with suppress(BlockingIOError):
            os.eventfd_read(self._wakeup)

    def ping(self, nodes: list[int]) -> Callable[[], bool]:
        """Ask these hosts for a sign of life. The result tells whether all have given one."""
        watchers = [self._watchers[node] for node in nodes]
        for watcher in watchers:
            watcher.ping()

        def all_answered() -> bool:
            self._clear_wakeup()
            return all(watcher.has_answered for watcher in watchers)

        return all_answered

    def _master_addr(self) -> str:
        config, first = self.plan.config, self.nodes[self.plan.nodes[0]]
        if config.nodes == 1:
            return config.master_addr or "127.0.0.1"
        if not config.master_addr and isinstance(first.machine, SshMachine):
            return first.machine.address()
        return config.master_addr or config.hosts[0].rpartition("@")[2]

    def ipv4(self, name: str) -> str:
        return self.nodes[self.plan.nodes[-1]].machine.ipv4(name, for_others=self.plan.config.nodes > 1)

    def prepare(self, run: RunDir, attempt: int) -> Site:
        self.on_each(partial(self._prepare_node, run, attempt))
        config = self.plan.config
        self._samplers = self._samplers or [
            Sampler(run.gpu_metrics(node.rank), partial(node.machine.sample, node.gpus), config.metrics_interval)
            for node in self.nodes.values()
            if node.gpus
        ]
        shared = not self.needs_sync() and (self.plan.node_rank is None or config.nodes == 1)
        return Site(
            self._master_addr(),
            shared=shared,
            gpus={number: node.gpus for number, node in self.nodes.items()},
            images={number: node.images for number, node in self.nodes.items()},
            hosts={number: node.machine.host or this_host() for number, node in self.nodes.items()},
        )

    def needs_sync(self) -> list[int]:
        return [number for number, node in self.nodes.items() if node.sync_machine]

    def push(self, run: RunDir, names: list[str]) -> None:
        def copy(node: Node) -> None:
            if node.sync_machine and node.takes_copies:
                node.sync_machine.copy_out(run.path, names)

        if names := [name for name in names if (run.path / name).exists()]:
            self.on_each(copy)

    def pull(self, run: RunDir, node: int, names: list[str]) -> None:
        if machine := self.nodes[node].sync_machine:
            machine.copy_back(run.path, names)

    def start(self, tasks: list[Task], secrets: dict[str, str], started: Callable[[Task], None]) -> None:
        def start_one(task: Task) -> None:
            node, watcher = self.nodes[task.node], self._watchers.get(task.node)
            try:
                with node.named():
                    node.start(task, secrets)
            except Unreachable:
                if not watcher:
                    raise
                watcher.follow(task, unsent_secrets=secrets)
            else:
                if watcher:
                    watcher.follow(task)
                elif task.process:
                    # An older kernel has no pidfd, and nor has conda's Python. The next poll then sees the end.
                    with suppress(OSError, AttributeError):
                        self._ends[task] = os.pidfd_open(task.process.pid)
            started(task)

        in_parallel(start_one, tasks)

    def start_error(self, task: Task) -> str:
        if (watcher := self._watchers.get(task.node)) and (watcher.silent_since or task in watcher.start_errors):
            return watcher.start_errors.get(task, "")
        return self.nodes[task.node].runtime(task.runtime).interruption(task)

    def vanished(self, task: Task) -> bool:
        return bool(self._watchers) and task in self._watchers[task.node].ended_unseen

    def is_running(self, task: Task) -> bool:
        if watcher := self._watchers.get(task.node):
            self._clear_wakeup()
            return watcher.is_running(task)
        try:
            running = self.nodes[task.node].is_running(task)
        except Unreachable:
            self._silent_since = self._silent_since or time.monotonic()
            return True
        self._silent_since = None
        if not running and task in self._ends:
            os.close(self._ends.pop(task))
        return running

    def silent_nodes(self) -> dict[int, float]:
        since = {number: watcher.missed_since for number, watcher in self._watchers.items()}
        since = since or {self.plan.nodes[0]: self._silent_since}
        return {number: time.monotonic() - moment for number, moment in since.items() if moment}

    def wakers(self) -> list[int]:
        return [self._wakeup, *self._ends.values()]

    def stop(self, task: Task) -> None:
        if watcher := self._watchers.get(task.node):
            watcher.stop(task)
        else:
            with suppress(Error):  # the supervisor also looks for the stop file
                self.nodes[task.node].stop(task)

    def kill(self, task: Task) -> None:
        if task.node not in self.silent_nodes():
            node = self.nodes[task.node]
            with suppress(Error):
                node.runtime(task.runtime).kill(task)
            with suppress(Error, OSError, ValueError):
                node.fetch(task, whole=True)  # ranks go on printing after their supervisor has been killed
        if task in self._ends:
            os.close(self._ends.pop(task))

    def close(self, run: RunDir) -> None:
        silent = {*self.silent_nodes(), *(number for number, one in self._watchers.items() if one.silent_since)}
        for watcher in self._watchers.values():
            watcher.close()
        in_parallel(Sampler.stop, self._samplers)

        def leave(node: Node) -> None:
            host, cleared = node.machine.host, False
            if node.rank not in silent:
                with suppress(Error):
                    node.clear(run.plan.uid)
                    cleared = True
            if cleared or not host:
                node.machine.release()
                return
            hang_up_on(host)
            message = f"{host} cannot be reached, so ranks may still run there. The next `up` of this run removes them."
            with suppress(OSError):
                event_log.append(run, events.Warned(message))

        self.on_each(leave)

    def hand_over(self) -> None:
        """After a fork, in the process that does not drive: the claims and connections go on without it."""
        for node in self.nodes.values():
            if isinstance(node.machine, SshMachine):
                node.machine.channel.hand_over()
            else:
                node.machine.release()
