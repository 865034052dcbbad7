"""The trainer that every contender starts: DDP on gloo, which saves now and then and goes on from its newest save."""

import argparse
import os
from datetime import timedelta
from pathlib import Path

import hardware
import torch
import torch.distributed as dist

STEPS, SAVE_EVERY = 1_000_000, 10

parser = argparse.ArgumentParser()
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--timeout", type=float, default=600, help="of a collective. NCCL's default; gloo's is 1,800")
options = parser.parse_args()

dist.init_process_group("gloo", timeout=timedelta(seconds=options.timeout))
rank, width, done = dist.get_rank(), 32, 0
torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Tanh(), torch.nn.Linear(width, width))
if checkpoint := max(options.out.glob("checkpoint_*.pt"), default=None):
    weights, done = torch.load(checkpoint)
    net.load_state_dict(weights)
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

for step in range(done + 1, STEPS + 1):
    batch = torch.randn(width, width, generator=torch.Generator().manual_seed(64 * step + rank))
    hardware.compute()
    loss = (model(batch) - batch).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    hardware.stamp("step")
    if rank == 0:
        print(f"step {step}/{STEPS} | loss {loss.item():.4f}", flush=True)
    if rank == 0 and step % SAVE_EVERY == 0:
        torch.save((net.state_dict(), step), options.out / "saving")
        os.replace(options.out / "saving", options.out / f"checkpoint_{step:07}.pt")
