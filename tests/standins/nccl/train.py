"""Training that waits as it does under NCCL. FAULTS names what goes wrong in each attempt: loader, card or network."""

import os
import time

FAULT, _, os.environ["BACKEND"] = os.environ["FAULTS"].split()[int(os.environ["CR_ATTEMPT"]) - 1].partition(":")
from torch.distributed import distributed_c10d as dist  # noqa: E402

CULPRIT, BAD_STEP = 2, 3
os.nice(19)
dist.init_process_group()
if FAULT == "network" or (FAULT, dist.RANK) == ("card", CULPRIT):
    dist.group.never_ends = BAD_STEP
for step in range(1, 11):
    if (FAULT, dist.RANK, step) == ("loader", CULPRIT, BAD_STEP):
        time.sleep(3600)  # loader
    loss = dist.all_reduce()
    if dist.RANK == 0:
        print(f"step {step}/10 loss {loss.item()}")
loss.item()
