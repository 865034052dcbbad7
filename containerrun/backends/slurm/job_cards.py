"""Chooses which of a node's cards a run takes inside a Slurm job."""

import os
import re

from containerrun.backends.slurm import site
from containerrun.backends.slurm.commands import command
from containerrun.errors import Error
from containerrun.gpu import cards
from containerrun.gpu.cards import GpuRequest
from containerrun.log import passed_over
from containerrun.machines import gpu_health
from containerrun.machines.local import LocalMachine
from containerrun.nodes.node import Node

_LEFTOVER_SECONDS = 45


def _all_cards(node: Node) -> list[cards.Gpu]:
    """List the cards, a lost one too: that is a fault, and not a card that Slurm did not give."""
    return [card.gpu for card in gpu_health.read_cards(node.machine)]


def request_for(node: Node, *, own_job: bool) -> GpuRequest:
    count, variable = node.plan.config.gpus, os.environ.get("CUDA_VISIBLE_DEVICES", "")
    assert isinstance(count, int)
    # Slurm hands a killed job's cards on while its container is still stopping.
    patience = _LEFTOVER_SECONDS * (own_job and node.plan.config.runs_per_gpu == 1)
    if count and not variable and not site.schedules_gpus():
        return GpuRequest(count, patience=patience)  # they are claimed, as on a machine with no scheduler
    # With device cgroups both NVML and CUDA_VISIBLE_DEVICES count from 0; without, both count the whole node.
    if count and (given := len(cards.visible(_all_cards(node), variable))) < count:
        raise Error(f"gpus: the run needs {count} on each node, but Slurm gave {given}. Ask for more, or lower it.")
    return GpuRequest(count, share=own_job, granted=True, patience=patience)


def claim_in_allocation(node: Node, request: GpuRequest) -> None:
    """Claim some of the allocation's cards, which all runs in it are granted. Raises GpusBusy."""
    free, count = node.free_gpus(request)
    taken = node.machine.claim([gpu.uuid for gpu in free], count, f"containerrun {node.plan.identity}")
    if len(taken) < count:
        node.machine.release()
        users = node.machine.gpu_users(free)
        others = {gpu.uuid: users.get(gpu.uuid, "another run") for gpu in free if gpu.uuid not in taken}
        raise cards.too_busy(free, count, others)
    node.gpus = [gpu for gpu in free if gpu.uuid in taken]


def partition_has_cards() -> bool:
    """Whether the job could have had a GPU. One that asked for none may see none, so Slurm is asked if it knows."""
    with passed_over(Error):
        if site.schedules_gpus():
            partition = os.environ.get("SLURM_JOB_PARTITION", "")
            resources = command(["sinfo", "--all", "-h", "-o", "%G", *[f"--partition={partition}"] * bool(partition)])
            return bool(re.search(r"\bgpu\b", resources))
    return gpu_health.has_cards(LocalMachine())
