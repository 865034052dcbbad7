"""Behaves as torch does with NCCL, over files and with no GPU.

A collective returns once it is enqueued, and a thread that stands for the GPU runs the queue in order. Whoever needs a
result spins. With BACKEND=nccl2 the flight recorder and the timeout's words are those of that backend.
"""

import json
import os
import resource
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch

RANK, SIZE, BACKEND = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.environ.get("BACKEND", "nccl")
WIRE = Path(os.environ["CR_RUN_DIR"], f"wire{os.environ['CR_ATTEMPT']}")
_world = SimpleNamespace(pg_names={}, pg_map={})


class Group:
    enqueued, completed = 0, -1
    never_ends = 0
    """The number of the collective that this rank's GPU never finishes."""

    def rank(self):
        return RANK

    def _get_sequence_number_for_group(self):
        return self.enqueued

    def run_queue(self):
        while True:
            number = max(self.completed, 0) + 1
            if number <= self.enqueued:
                (WIRE / f"{number}.{RANK}").touch()
                if number != self.never_ends and len(list(WIRE.glob(f"{number}.*"))) == SIZE:
                    self.completed = number
                    continue
                if (WIRE / "timeout").exists():  # in place of ten minutes
                    self.time_out(number)
            time.sleep(0.02)

    def time_out(self, number):
        if BACKEND == "nccl2":
            print(f"[rank{RANK}]:[E ProcessGroupNCCL.cpp] Operation timed out after 600000 ms")
            print(f"[rank{RANK}]:[E ProcessGroupNCCL.cpp] Aborting process on rank {RANK} due to timeout")
        else:
            print(f"[Rank {RANK}] Watchdog caught collective operation timeout: WorkNCCL(SeqNum={number})")
            status = f"PG status: last enqueued work: {self.enqueued}, last completed work: {self.completed}"
            print(f"[PG ID 0 PG GUID 0(default_pg) Rank {RANK}] failure detected by watchdog {status}")
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.abort()


group = Group()


class Result:
    def __init__(self, number):
        self.number = number

    def item(self):
        while group.completed < self.number: os.sched_yield()  # fmt: skip # noqa: E701
        return 1 / self.number


def _dump(collectives, only_active, backend="gloo"):
    size = os.environ.get("TORCH_FR_BUFFER_SIZE") or os.environ.get("TORCH_NCCL_TRACE_BUFFER_SIZE", "0")
    status = {"last_enqueued_collective": str(group.enqueued), "last_completed_collective": str(group.completed)}
    return json.dumps({"pg_status": {str(RANK): status} if int(size) and backend == BACKEND else {}}).encode()


native = SimpleNamespace(_dump_nccl_trace_json=lambda *flags: _dump(*flags, "nccl"))
if BACKEND == "nccl2":
    native._dump_fr_trace_json = _dump
torch._C = SimpleNamespace(_distributed_c10d=native)


def _update_default_pg(new):
    _world.pg_names[new], _world.pg_map[new] = "0", ("nccl", None)


def init_process_group():
    WIRE.mkdir(exist_ok=True)
    _update_default_pg(group)
    threading.Thread(target=group.run_queue, daemon=True).start()


def all_reduce():
    group.enqueued += 1
    return Result(group.enqueued)
