"""A rank in torch: `out-of-memory`, or one of `hang`, `crash` and `save` followed by the backend of two ranks."""

import atexit
import itertools
import os
import sys
import threading
import time

import torch  # type: ignore[import-not-found]
import torch.distributed as dist  # type: ignore[import-not-found]

RANK = int(os.environ["RANK"])


def ask_the_store() -> None:
    """As torch's monitor of NCCL does, so that a hang under gloo is no quieter than the real thing."""
    while not dist.distributed_c10d._get_default_store().check(["exception_dump"]):
        time.sleep(1)


def join(backend: str) -> torch.device:
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", RANK % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if torch.cuda.device_count() == 1:
            # NCCL refuses two ranks on a card of one host. As two hosts they talk through loopback, in real kernels.
            os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
    dist.init_process_group(backend)
    return device


def leave_slowly() -> None:
    """Close the connections first, so that the other rank may fail and exit before this one does."""
    dist.destroy_process_group()
    time.sleep(3)


def save(weight: torch.Tensor, step: int) -> None:
    """The collective makes a save that only one rank enters hang, or mix two steps."""
    steps = torch.full((1024,), float(step), device=weight.device)
    dist.all_reduce(steps)
    print(f"saving at {step}, of a sum of {steps[0].item():.0f}", flush=True)
    if RANK == 0:
        torch.save({"weight": weight, "step": step}, f"step_{step}.pt")


def train(mode: str, backend: str) -> None:
    weight = torch.ones(1024, device=join(backend), requires_grad=True)
    optimizer = torch.optim.SGD([weight], lr=0.001)
    if (mode, backend) == ("hang", "gloo"):
        threading.Thread(target=ask_the_store, daemon=True).start()
    for step in itertools.count(1):
        if (mode, RANK, step) == ("hang", 1, 5):
            print("hanging", flush=True)
            time.sleep(3600)  # the culprit's line
        if (mode, RANK, step) == ("crash", 1, 5):
            atexit.register(leave_slowly)
            raise ValueError("a bad batch")
        optimizer.zero_grad()
        (loss := weight.square().mean()).backward()
        dist.all_reduce(weight.grad)
        optimizer.step()
        print(f"step {step} | loss {loss.item():.4f}", flush=True)
        if os.path.exists(os.environ.get("CR_SAVE_REQUEST", "")):
            save(weight, step)
            os.remove(os.environ["CR_SAVE_REQUEST"])
        time.sleep(0.3)


if sys.argv[1] == "out-of-memory":
    torch.empty(64 * torch.cuda.get_device_properties(0).total_memory, dtype=torch.uint8, device="cuda")
else:
    train(*sys.argv[1:])
