"""Watches and samples the cards of a run that we place ourselves, and leaves bad ones."""

import time
from functools import partial

from containerrun.backends.base import GpuHealth
from containerrun.backends.direct.fence import Fence
from containerrun.backends.direct.relocation import Relocation
from containerrun.backends.direct.remote import DirectRemote
from containerrun.errors import Error
from containerrun.gpu.cards import BadGpus, GpuRequest, describe_bad
from containerrun.gpu.nvml import NoDriver
from containerrun.gpu.samples import Sampler
from containerrun.log import passed_over
from containerrun.machines import gpu_health
from containerrun.nodes.gpu_watch import CardWatch, write_faults
from containerrun.nodes.node import Node
from containerrun.parallel import in_parallel
from containerrun.record import event_log, events, requests
from containerrun.record.layout import RunDir

_SHORTEST_PAUSE_SECONDS = 0.2


class DirectHealth(GpuHealth):
    def __init__(self, run: RunDir, remote: DirectRemote, gpus: GpuRequest) -> None:
        self._run, self.remote, self.nodes, self._gpus = run, remote, remote.nodes, gpus
        self.relocation = Relocation(run, self.nodes, gpus)
        self._samplers: list[Sampler] = []
        self._card_watches: dict[int, CardWatch] = {}
        self._memory_before: dict[str, int] = {}
        self._looked_at: float | None = None
        """When the cards were last looked at for a retry."""

    def watch(self, attempt: int, node: Node, *, has_ranks: bool) -> None:
        run, before = self._run, self._memory_before
        if node.rank not in self._card_watches:
            self._card_watches[node.rank] = CardWatch(run, attempt, node.rank, node.machine.host, node.gpus)
        if not has_ranks and any(stage.retries for stage in self.nodes.plan.stages):
            used = [gpu for gpu in node.gpus if gpu.uuid in before]
            config = self.nodes.plan.config
            is_shared = self._gpus.share or config.allow_busy_gpus or config.runs_per_gpu > 1
            awaited = [] if is_shared else used
            if warning := gpu_health.wait_for_memory(
                node.machine, awaited, before, partial(requests.is_asked_to_stop, run.stop_request)
            ):
                event_log.append(run, events.Warned(f"on {node.host_name}: {warning}"))
            with passed_over(NoDriver):
                for card in gpu_health.readings_of(node.machine, node.gpus) if used != node.gpus else ():
                    before.setdefault(card.gpu.uuid, card.used_mib)
        self._card_watches[node.rank].wait_until_listening()

    def stop_watching_gpus(self, *, look: bool) -> None:
        watches, self._card_watches, silent = self._card_watches, {}, self.remote.silent_nodes()
        in_parallel(lambda node: watches[node].stop(look=look and node not in silent), watches)

    def give_up_gpus(self) -> bool:
        if not (holders := [node for node in self.nodes if node.gpus]):
            return False
        self.stop_watching_gpus(look=False)
        self.stop_sampling()
        in_parallel(Node.give_up_gpus, holders)
        return True

    def relocate(self, failed_gpu: str | None) -> None:
        before = {node.rank: (node, node.gpus) for node in self.nodes}
        since = {rank: watcher.silent_since for rank, watcher in self.remote.watchers.items()}
        silent = {rank: time.monotonic() - moment for rank, moment in since.items() if moment}
        try:
            self.relocation.move(failed_gpu, silent)
        finally:
            self._looked_at = time.monotonic()
            if moved := [node for node in self.nodes if before[node.rank] != (node, node.gpus)]:
                self.stop_sampling()
            for node in moved:
                if node is not before[node.rank][0] and node.rank in self.remote.watchers:
                    self.remote.watchers.pop(node.rank).close()

    def signs_of_life(self, node: int) -> str:
        return Fence(self._run, self.nodes, self.nodes[node], {node}).signs_of_life()

    def can_replace(self, node: int) -> bool:
        return self.relocation.can_replace(self.nodes[node])

    def check_before_retry(self, attempt: int) -> None:
        """Look at the cards again, as one may have failed during the pause, if there was one."""
        if self._looked_at is not None:
            try:
                if time.monotonic() - self._looked_at > _SHORTEST_PAUSE_SECONDS:
                    self.relocate(None)
            except BadGpus as error:
                write_faults(self._run, attempt, error.node, error.bad)
                raise Error(f"{describe_bad(error.bad)}, and {error}") from None
            self.remote.start_watchers()

    def start_sampling(self) -> None:
        interval = self.nodes.plan.config.metrics_interval
        self._samplers = self._samplers or [
            Sampler(self._run.gpu_metrics(node.rank), partial(node.machine.sample, node.gpus), interval)
            for node in self.nodes
            if node.gpus
        ]

    def stop_sampling(self) -> None:
        in_parallel(Sampler.stop, self._samplers)
        self._samplers = []
