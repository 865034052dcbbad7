"""A torchrun, accelerate or deepspeed that the user's command starts gets the run's port, cards and nodes.

Each is known by the flags of its parser, and is corrected once that has read them. So it does not matter how the
launcher was spelled, or what started it.
"""

from __future__ import annotations

import atexit
import os
from contextlib import suppress

from .cards import GPUS_UNSAID, fail
from .rank import harmless

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

VARIABLE = "CONTAINERRUN_LAUNCHER"
"""The stage's launcher, the run's address and its port, and the node's ranks."""
_held: list[object] = []


class _Place:
    def __init__(self, program: str, setting: str) -> None:
        self.program = program
        self.launcher, self.address, self._port, self._ranks = setting.split()
        self.node, self.nodes = int(os.environ["NODE_RANK"]), int(os.environ["NNODES"])
        self.joins_nodes = self.nodes > 1 and self.launcher == "own"
        self.world_size = self.nodes * int(self._ranks)
        if self.launcher == "per-rank" and os.environ.get("LOCAL_RANK", "0") != "0":
            fail(f'{program} starts its own ranks, and was itself started once a rank. Set launcher = "own".')

    def is_ours(self, nodes: int) -> bool:
        """Tells whether to place a launcher that was told of so many nodes. If not, the user places them."""
        if self.joins_nodes and nodes not in (1, self.nodes):
            fail(f"{self.program} is told of {nodes} nodes, and the run has {self.nodes}. Make them agree.")
        return nodes == 1 or self.joins_nodes

    def port(self) -> int:
        """Returns the run's port, or a free one if another launcher or the run's own ranks have that."""
        import socket

        if self.joins_nodes:
            return int(self._port)
        with suppress(OSError):
            if self.launcher != "per-rank":
                _held.append(claim := socket.socket(socket.AF_UNIX))
                atexit.register(claim.close)
                claim.bind(f"\0containerrun-port-{self._port}")
                return int(self._port)
        with socket.socket() as probe:
            probe.bind(("", 0))
            return int(probe.getsockname()[1])


def _some_cards(count: int) -> list[str]:
    cards = [card for card in os.environ.get("CUDA_VISIBLE_DEVICES", "").split(",") if card]
    if count > len(cards) > 0:
        fail(f"deepspeed is told of {count} GPUs, and the run holds {len(cards)}. Set gpus = {count}.")
    return cards[:count] if count > 0 else cards


def _torchrun(given: Any, place: _Place) -> None:
    if not place.is_ours(int(str(given.nnodes).rpartition(":")[2])) or "etcd" in given.rdzv_backend:
        return
    if place.joins_nodes:
        given.nnodes, given.node_rank, given.master_addr = str(place.nodes), place.node, place.address
        given.standalone, given.rdzv_backend, given.rdzv_endpoint = False, "static", ""
    given.master_port = place.port()
    if given.rdzv_endpoint or given.rdzv_backend != "static":
        given.rdzv_endpoint = f"localhost:{given.master_port}"


def _accelerate(given: Any, place: _Place) -> None:
    import re

    nodes = given.num_machines
    with suppress(OSError, TypeError), open(given.config_file) as file:
        nodes = nodes or re.search(r"num_machines\W+(\d+)", file.read())[1]  # type: ignore[index]
    given.gpu_ids = given.gpu_ids or "all"  # a config file's are those of the day on which it was written
    if not place.is_ours(int(nodes or 1)):
        return
    if place.joins_nodes:
        each = 1 if int(nodes or 1) > 1 else place.nodes  # accelerate counts the ranks of all nodes
        given.num_processes = given.num_processes * each if given.num_processes else place.world_size
        given.num_machines, given.machine_rank, given.main_process_ip = place.nodes, place.node, place.address
        given.deepspeed_multinode_launcher = "standard"
        modes = ("config_file", "cpu", "tpu", "use_deepspeed", "use_fsdp", "use_megatron_lm")
        given.multi_gpu = given.multi_gpu or not any(getattr(given, mode, None) for mode in modes)
    given.main_process_port, given.rdzv_backend = place.port(), "static"


def _deepspeed(given: Any, place: _Place) -> None:
    if not place.joins_nodes and os.path.isfile(given.hostfile or ""):
        return
    if not place.is_ours(max(1, int(given.num_nodes or 1))):
        return
    given.master_port = place.port()
    # With a count or a host file it would number the cards from 0, whichever the run holds.
    named = given.include or getattr(given, "exclude", "")
    cards = _some_cards(given.num_gpus or 0)
    if cards and not named:
        given.include, given.num_gpus, given.num_nodes = "localhost:" + ",".join(cards), -1, -1
    if place.joins_nodes:
        if named or not cards or not hasattr(given, "no_ssh"):
            fail('deepspeed cannot be placed on the run\'s nodes. Set launcher = "torchrun", and give only the script.')
        hosts = [f"node{node}" for node in range(place.nodes)]
        hostfile = os.memfd_create("hostfile")
        os.write(hostfile, "".join(f"{host} slots={max(map(int, cards)) + 1}\n" for host in hosts).encode())
        given.hostfile, given.include = f"/proc/self/fd/{hostfile}", "@".join(f"{h}:{','.join(cards)}" for h in hosts)
        given.no_ssh, given.node_rank, given.master_addr = True, place.node, place.address


_BY_FLAGS = (
    ("accelerate", {"main_process_port", "num_machines", "training_script"}, _accelerate),
    ("torchrun", {"nproc_per_node", "rdzv_endpoint", "standalone"}, _torchrun),
    ("deepspeed", {"master_port", "num_gpus", "hostfile", "no_local_rank"}, _deepspeed),
)


@harmless
def _place_launcher(parser: Any, given: Any) -> None:
    flags = {action.dest for action in parser._actions}
    for program, known, place in _BY_FLAGS:
        if known <= flags and getattr(given, "cpu", False):
            os.environ.pop(GPUS_UNSAID, None)
        # Taken out, since accelerate goes on to start one of the others.
        if known <= flags and VARIABLE in os.environ:
            place(given, _Place(program, os.environ.pop(VARIABLE)))


def attach(argparse: Any) -> None:
    if VARIABLE not in os.environ and GPUS_UNSAID not in os.environ:
        return
    parse = argparse.ArgumentParser.parse_known_args

    def parse_known_args(self: Any, args: Any = None, namespace: Any = None) -> Any:
        parsed = parse(self, args, namespace)
        _place_launcher(self, parsed[0])
        return parsed

    argparse.ArgumentParser.parse_known_args = parse_known_args
