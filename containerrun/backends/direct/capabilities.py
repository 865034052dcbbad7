"""Lets commands claim cards, look before a start and open a shell, on machines that we reach ourselves."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from containerrun.backends.base import GpuPool, KnownHosts, SiteSetup, Terminal
from containerrun.backends.direct import relocation
from containerrun.backends.direct.node_set import NodeSet, machine_for
from containerrun.config.schema import Run, Stage
from containerrun.errors import Error, Findings, Unreachable
from containerrun.gpu.cards import BadGpus, GpuRequest
from containerrun.gpu.line import Need
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.machines.ssh import SshMachine
from containerrun.nodes.node import Node, gpu_candidates
from containerrun.nodes.runtimes.base import Image, check_same_images
from containerrun.nodes.task import Task
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan
from containerrun.record import events
from containerrun.record.history import History
from containerrun.record.layout import RunDir
from containerrun.record.processes import this_host
from containerrun.trainers.files import Files


class DirectSetup(SiteSetup):
    def count_gpus(self, config: Run, *, by_hand: bool) -> int:
        try:
            return gpu_candidates(machine_for(config, 0, by_hand, ""), config, "all")[1]
        except (Unreachable, BadGpus):
            for spare in config.spare_hosts:  # one of which will take the first host's place
                with passed_over(Error):
                    return gpu_candidates(SshMachine(spare, ""), config, "all")[1]
            raise

    def cron_settings(self, plan: Plan) -> dict[str, Any]:
        if plan.config.hosts:
            return {}
        settings = {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES")} if plan.config.gpus else {}
        node = NodeSet(plan).first
        for stage in plan.stages:
            settings |= node.runtime(stage.runtime).cron_settings()
        return settings


class DirectGpus(GpuPool):
    def __init__(self, nodes: NodeSet) -> None:
        self._nodes, self.plan = nodes, nodes.plan
        self.request = GpuRequest(self.plan.config.gpus)
        """What was last reserved, which the executor asks for again on a retry."""

    def needs(self, gpus: GpuRequest) -> list[Need]:
        def need(node: Node) -> Need:
            pool, count = gpu_candidates(node.machine, self.plan.config, gpus.wanted)
            return Need(frozenset(gpu.uuid for gpu in pool), count)

        shares = gpus.share or self.plan.config.allow_busy_gpus
        return self._nodes.on_each(need) if gpus.wanted and not shares else []

    def check_gpus_are_free(self, gpus: GpuRequest) -> None:
        self._nodes.on_each(lambda node: node.free_gpus(gpus))

    @contextmanager
    def reserve(self, gpus: GpuRequest, unfinished: RunDir | None) -> Iterator[None]:
        self.request = gpus._replace(kept=None)
        try:
            if unfinished and self.plan.config.hosts:
                # A node that was lost may have come back with the last run's ranks and claims still on it.
                self._nodes.on_each(lambda node: node.clear(unfinished.plan.uid))
                self._nodes.on_each(lambda node: node.machine.release())
            self._nodes.on_each(lambda node: node.take_gpus(gpus))
            yield
        except BaseException:
            for node in self._nodes:  # or the next try would think that it still has them
                node.gpus = []
            self._nodes.on_each(lambda node: node.machine.release())
            raise

    def hand_over(self) -> None:
        for node in self._nodes:
            node.machine.hand_over()


class DirectHosts(KnownHosts):
    def __init__(self, nodes: NodeSet) -> None:
        super().__init__(nodes.plan)
        self._nodes, self.names = nodes, nodes.plan.config.hosts or [""]

    def with_spares(self, findings: Findings, checkpoint: str = "") -> Plan:
        return relocation.with_spares(self.plan, findings, checkpoint)

    def machines(self, stage: Stage) -> list[Machine]:
        return [self._nodes[node].machine for node in self.plan.nodes_of(stage)]

    def files_by_host(self, run: RunDir, stage: Stage) -> Mapping[str, Files]:
        if not self._nodes.knows_who_shares:
            self._nodes.on_each(partial(self._nodes.find_who_shares, run))
            self._nodes.knows_who_shares = True
        return {machine.host: machine for machine in map(self._nodes.reader, self.plan.nodes_of(stage))}

    def get_images(self, known: Mapping[str, events.ImageUsed], progress: Progress) -> dict[str, Image]:
        first = self._nodes.first
        if any(stage.dockerfile for stage in first.container_stages):
            with first.named():
                first.get_images(known, progress, exact=True)
        self._nodes.on_each(lambda node: node.get_images(known, progress, first, exact=True))
        for node in self._nodes:
            check_same_images(first.host_name, first.images, node.host_name, node.images)
        return first.images


class DirectTerminal(Terminal):
    def __init__(self, nodes: NodeSet) -> None:
        self._nodes, self.plan = nodes, nodes.plan

    def shell_node(self) -> Node:
        return Node(self.plan, 0, machine_for(self.plan.config, 0, False, self.plan.uid))

    def exec(
        self, run: RunDir, history: History, task: Task, command: tuple[str, ...], enter: Callable[[Node], int]
    ) -> int:
        node, host = self._nodes[task.node], history.gpus[task.node].host
        is_here = host == this_host() or (task.process and task.process.is_local)  # it may have been renamed
        if not node.machine.host and not is_here:
            raise Error(f"{run.label} runs on {host}. Run this command there.")
        return enter(node)
