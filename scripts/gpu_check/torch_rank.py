"""A rank that goes wrong in torch: `out-of-memory`, or `hang BACKEND`, in which rank 1 leaves rank 0 waiting."""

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


def hang(backend: str) -> None:
    device = torch.device("cpu")
    if backend == "nccl":
        device = torch.device("cuda", RANK % torch.cuda.device_count())
        torch.cuda.set_device(device)
        if torch.cuda.device_count() == 1:
            # NCCL refuses two ranks on a card of one host. As two hosts they talk through loopback, in real kernels.
            os.environ.update(NCCL_HOSTID=f"rank{RANK}", NCCL_NET="Socket", NCCL_MNNVL_ENABLE="0", NCCL_NVLS_ENABLE="0")
    dist.init_process_group(backend)
    if backend == "gloo":
        threading.Thread(target=ask_the_store, daemon=True).start()
    for step in range(1, 10):
        if (RANK, step) == (1, 5):
            print("hanging", flush=True)
            time.sleep(3600)  # the culprit's line
        loss = torch.full((1024,), 1 / step, device=device)
        dist.all_reduce(loss)
        print(f"step {step}/9 | loss {loss[0].item():.4f}", flush=True)
        time.sleep(0.3)


if sys.argv[1] == "hang":
    hang(sys.argv[2])
else:
    torch.empty(64 * torch.cuda.get_device_properties(0).total_memory, dtype=torch.uint8, device="cuda")
