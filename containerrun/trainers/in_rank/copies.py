"""A script that was written to be started once fails if it was started once a card, as it is by default.

Otherwise each rank would train a copy of its own, on the same cards and into the same files.
"""

from __future__ import annotations

import os
from typing import Any

from .cards import fail
from .launchers import VARIABLE
from .rank import before

_JOINED = "CONTAINERRUN_JOINED"
"""Set once the rank has joined the others. What it starts after that are its helpers."""
_AT_START = dict(os.environ)


def _refuse(what: str, parent: int = 0) -> None:
    if _JOINED not in os.environ:
        keys = 'Set launcher = "own" to start it once, or launcher = "per-rank" if that is meant.'
        fail(f"the script {what}, and was itself started once a rank. {keys}", parent)


def _spawning(fn: Any, args: Any = (), nprocs: int = 1, *_: Any, **__: Any) -> None:
    if nprocs > 1:
        _refuse("starts its own ranks")


def _joining(backend: Any = None, init_method: Any = None, timeout: Any = None, world_size: int = -1, rank: int = -1,
             *_: Any, **__: Any) -> None:  # fmt: skip
    import multiprocessing

    rank = int(os.environ.get("RANK", 0) if rank == -1 else rank)
    parent = multiprocessing.parent_process()
    if parent and parent.is_alive() and world_size != 1 and str(rank) != _AT_START["RANK"]:
        _refuse("starts its own ranks", parent.pid or 0)
    os.environ[_JOINED] = "1"


def _sees_others_cards() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "").count(",") + 1 >= int(_AT_START["LOCAL_WORLD_SIZE"])


def _replicating(self: Any, module: Any, device_ids: Any = None, *_: Any, **__: Any) -> None:
    if _sees_others_cards() and (device_ids is None or len(device_ids) > 1):
        _refuse("uses all the cards through DataParallel")


def _optimizing(self: Any, param_group: Any) -> None:
    """Refuses an optimizer on the first rank's card, as in a script for one card or one with a `device_map`."""
    weights = param_group["params"]
    # To look into an iterator would use it up.
    devices = {str(getattr(weight, "device", "")) for weight in weights} if isinstance(weights, list) else ()
    if "cuda:0" in devices and _sees_others_cards():
        _refuse("trains alone on the first rank's card")


def attach(module: Any) -> None:
    if not _AT_START.get(VARIABLE, "").startswith("per-rank") or _AT_START.get("LOCAL_RANK", "0") == "0":
        return
    name = module.__name__.rpartition(".")[2]
    if name == "spawn":
        before(module, "start_processes", _spawning)
    elif name == "distributed_c10d":
        before(module, "init_process_group", _joining)
    elif name == "data_parallel":
        before(module.DataParallel, "__init__", _replicating)
    else:
        before(module.Optimizer, "add_param_group", _optimizing)
