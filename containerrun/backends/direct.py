"""Nodes that the driver reaches itself: this machine, or `hosts` over ssh."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from shlex import quote
from typing import TypeVar

from containerrun.backends.job import SCRIPTS, Job
from containerrun.backends.local import LocalMachine
from containerrun.backends.machine import Machine
from containerrun.backends.node import Node
from containerrun.backends.ssh import SshMachine
from containerrun.backends.transport import Site, Transport, in_parallel
from containerrun.config.schema import Run
from containerrun.errors import Error, Unreachable
from containerrun.gpu.sampler import Sampler
from containerrun.plan.model import Plan
from containerrun.record.layout import RunDir
from containerrun.record.processes import this_host

T = TypeVar("T")
_REMOTE_POLL_SECONDS = 0.4


def machine_for(config: Run, node: int, by_hand: bool, claim_mark: str) -> Machine:
    return SshMachine(config.hosts[node], claim_mark) if config.hosts and not by_hand else LocalMachine()


class _Watcher:
    """Follows one remote node's jobs in a thread, so that a node that is cut off holds up no other."""

    def __init__(self, node: Node, changed: Callable[[], None]) -> None:
        self.jobs: list[Job] = []
        self.to_stop: list[Job] = []
        self.silent_since: float | None = None
        self.nudge, self.closing = threading.Event(), False
        self._node, self._changed = node, changed
        threading.Thread(target=self._loop, daemon=True).start()

    def _look(self) -> None:
        while self.to_stop:
            self._node.stop(self.to_stop[0])
            self.to_stop.pop(0)
        for job in list(self.jobs):
            if not self._node.is_running(job):
                self.jobs.remove(job)
                self._changed()
        if self.silent_since and not self.jobs:
            self._node.machine.sh("true", timeout=4)

    def _loop(self) -> None:
        hurry_until = 0.0
        while not self.closing:
            began = time.monotonic()
            try:
                self._look()
                self.silent_since = None
            except Unreachable:
                self.silent_since = self.silent_since or began
            except (Error, OSError, ValueError):
                # A full disk here must not hide the end of a job there.
                self.to_stop.clear()
                with suppress(Error):
                    self.jobs = [job for job in self.jobs if self._node.runtime(job.runtime).is_running(job)]
            if self.nudge.wait(0.03 if began < hurry_until and not self.silent_since else _REMOTE_POLL_SECONDS):
                self.nudge.clear()
                hurry_until = time.monotonic() + 1


class Direct(Transport):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        by_hand = plan.node_rank is not None
        self.nodes = {n: Node(plan, n, machine_for(plan.config, n, by_hand, plan.identity.key)) for n in plan.nodes}
        self._watchers: dict[int, _Watcher] = {}
        self._samplers: list[Sampler] = []
        self._ends: dict[Job, int] = {}
        self._bell = -1
        self._silent_since: float | None = None

    def on_each(self, function: Callable[[Node], T]) -> list[T]:
        def call(node: Node) -> T:
            with node.named():
                return function(node)

        return in_parallel(call, self.nodes.values())

    def machine(self, node: int) -> Machine:
        mine = self.nodes[node]
        return mine.machine if mine.apart else LocalMachine()

    def free_port(self) -> int:
        # Nodes that are started by hand cannot tell each other of a port.
        by_hand = self.plan.node_rank is not None and self.plan.config.nodes > 1
        return 29500 if by_hand else self.nodes[self.plan.nodes[0]].machine.free_port()

    def find_who_shares(self, run: RunDir, node: Node) -> None:
        if node.machine.host:
            # Only the real run directory has a plan: it is never copied out.
            answer = node.machine.sh(f"grep -qsF {run.plan.uid} {quote(str(run.plan_file))} && echo yes || true")
            node.shares_run_dir = answer.strip() == "yes"

    def _prepare_node(self, run: RunDir, attempt: int, node: Node) -> None:
        if isinstance(node.machine, SshMachine) and attempt > 1:
            with suppress(Unreachable):
                node.machine.sh("true", timeout=4)  # finds out that the old connection is dead
        self.find_who_shares(run, node)
        if attempt > 1:
            node.clear(run.plan.uid, wait=False)
        if machine := node.apart:
            machine.put({run.private / name: text for name, text in SCRIPTS.items()} | {run.git_ignore: "*\n"}, [])

    def prepare(self, run: RunDir, attempt: int) -> Site:
        self.on_each(partial(self._prepare_node, run, attempt))
        if self._bell < 0:
            self._bell = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
            for number, node in self.nodes.items():
                if node.machine.host:
                    self._watchers[number] = _Watcher(node, lambda: os.eventfd_write(self._bell, 1))
                if node.gpus:
                    sample = partial(node.machine.sample, node.gpus)
                    self._samplers.append(Sampler(run.gpu_metrics(number), sample, self.plan.config.metrics_interval))
        for watcher in self._watchers.values():
            watcher.jobs, watcher.to_stop, watcher.silent_since = [], [], None
        config, first = self.plan.config, self.nodes[self.plan.nodes[0]].machine
        if config.nodes == 1 or config.master_addr:
            address = config.master_addr or "127.0.0.1"
        else:
            address = first.address() if isinstance(first, SshMachine) else config.hosts[0].rpartition("@")[2]
        return Site(
            address,
            shared=not self.apart() and (self.plan.node_rank is None or config.nodes == 1),
            gpus={number: node.gpus for number, node in self.nodes.items()},
            images={number: node.images for number, node in self.nodes.items()},
            hosts={number: node.machine.host or this_host() for number, node in self.nodes.items()},
        )

    def apart(self) -> list[int]:
        return [number for number, node in self.nodes.items() if node.apart]

    def share(self, run: RunDir, names: list[str]) -> None:
        if names := [name for name in names if (run.path / name).exists()]:
            self.on_each(lambda node: node.apart.copy(run.path, names, out=True) if node.apart else None)

    def collect(self, run: RunDir, node: int, names: list[str]) -> None:
        if machine := self.nodes[node].apart:
            machine.copy(run.path, names, out=False)

    def start(self, jobs: list[Job], secrets: dict[str, str], started: Callable[[Job], None]) -> None:
        def start_one(job: Job) -> None:
            node = self.nodes[job.node]
            with node.named():
                node.start(job, secrets)
            if watcher := self._watchers.get(job.node):
                watcher.jobs.append(job)
                watcher.nudge.set()
            elif job.process:
                with suppress(OSError):  # an older kernel has no pidfd, and the next poll sees the end
                    self._ends[job] = os.pidfd_open(job.process.pid)
            started(job)

        in_parallel(start_one, jobs)

    def is_running(self, job: Job) -> bool:
        if watcher := self._watchers.get(job.node):
            with suppress(BlockingIOError):
                os.eventfd_read(self._bell)
            return job in watcher.jobs
        try:
            running = self.nodes[job.node].is_running(job)
        except Unreachable:
            self._silent_since = self._silent_since or time.monotonic()
            return True
        self._silent_since = None
        if not running and job in self._ends:
            os.close(self._ends.pop(job))
        return running

    def silent_nodes(self) -> dict[int, float]:
        since = {number: watcher.silent_since for number, watcher in self._watchers.items()}
        since = since or {self.plan.nodes[0]: self._silent_since}
        return {number: time.monotonic() - moment for number, moment in since.items() if moment}

    def wakers(self) -> list[int]:
        return [self._bell, *self._ends.values()]

    def stop(self, job: Job) -> None:
        if watcher := self._watchers.get(job.node):
            watcher.to_stop.append(job)
            watcher.nudge.set()
        else:
            with suppress(Error):  # the supervisor also looks for the stop file
                self.nodes[job.node].stop(job)

    def kill(self, job: Job) -> None:
        if job.node not in self.silent_nodes():
            with suppress(Error):
                self.nodes[job.node].runtime(job.runtime).kill(job)
        if job in self._ends:
            os.close(self._ends.pop(job))

    def close(self, run: RunDir) -> None:
        silent = self.silent_nodes()
        for watcher in self._watchers.values():
            watcher.closing = True
        for sampler in self._samplers:
            sampler.stop()

        def leave(node: Node) -> None:
            if node.rank not in silent:
                with suppress(Error):
                    node.clear(run.plan.uid)
            if node.rank not in silent or not node.machine.host:
                node.machine.release()

        self.on_each(leave)

    def hand_over(self) -> None:
        """After a fork, in the process that does not drive: the claims and connections go on without it."""
        for node in self.nodes.values():
            if isinstance(node.machine, SshMachine):
                node.machine.channel.hand_over()
            else:
                node.machine.release()
