"""Data-parallel training on gloo, with a rank that goes wrong on request. It resumes from its run directory.

FAULTS names one fault for each attempt, which strikes in the third step that the attempt takes.
"""

import datetime
import hashlib
import os
import signal
import time

import torch
import torch.distributed as dist

RANK, ATTEMPT = int(os.environ["RANK"]), int(os.environ["CR_ATTEMPT"])
FAULT = [*os.environ.get("FAULTS", "").split(), *[""] * ATTEMPT][ATTEMPT - 1]
CULPRIT, STEPS, BAD_STEP = 2, 16, 2 * ATTEMPT + 1
SAVED = os.path.join(os.environ["CR_RUN_DIR"], f"saved{RANK}.pt")  # the nodes may not share it


def strikes(fault, step):
    return (fault, step, RANK) == (FAULT, BAD_STEP, CULPRIT)


class Batches(torch.utils.data.Dataset):
    def __getitem__(self, step):
        if strikes("sleep", step) or strikes("timeout", step):
            time.sleep(3600)  # sleep, timeout
        return torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + RANK))


dist.init_process_group("gloo")
torch.manual_seed(0)
model, first = torch.nn.Linear(8, 8), 1
if os.path.exists(SAVED):
    weights, first = torch.load(SAVED)
    model.load_state_dict(weights)
steps = range(first, STEPS + 1)
group = dist.new_group()
dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=2), group)
for step, batch in zip(steps, torch.utils.data.DataLoader(Batches(), None, sampler=steps, num_workers=1), strict=True):
    if strikes("stop", step):
        os.kill(os.getpid(), signal.SIGSTOP)  # stop
    if (FAULT, step) == ("deadlock", BAD_STEP):
        dist.recv(torch.zeros(1), (RANK + 1) % dist.get_world_size())
    if (FAULT, step) == ("timeout", BAD_STEP):
        dist.all_reduce(torch.zeros(1), group=group)
    loss = model(batch).square().mean()
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            dist.all_reduce(weight.grad)  # by hand, since DDP takes as long again to import
            weight -= 0.02 * weight.grad
            weight.grad = None
    if not strikes("skip", step):
        dist.all_reduce(loss.detach())
    dist.barrier()  # skip
    if step < BAD_STEP or not FAULT:  # a rank that is continued lets all go on, until they are stopped one by one
        torch.save((model.state_dict(), step + 1), SAVED)
    if RANK == 0:
        print(f"step {step}/{STEPS} | loss {loss.item():.4f}", flush=True)
print("weights", hashlib.sha256(repr([weight.tolist() for weight in model.parameters()]).encode()).hexdigest())
dist.destroy_process_group()
