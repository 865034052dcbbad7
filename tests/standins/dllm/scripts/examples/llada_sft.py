"""A few steps of DDP under real accelerate, saying where each rank is and what it was given."""

import argparse
import hashlib
import json
import os
import sys
import time

import torch
from accelerate import Accelerator

STEPS = 5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--lr", type=float, default=0.1)
args, _ = parser.parse_known_args()

accelerator = Accelerator(cpu=True)
rank = accelerator.process_index


def say(text):
    # One write, so that ranks which share a pipe keep their lines whole.
    print(f"rank {rank} of {accelerator.num_processes}: {text}\n", end="")


say(f"machine rank {os.environ.get('GROUP_RANK')} on {os.uname().nodename}, argv {json.dumps(sys.argv[1:])}")

# Each rank has its own weights and data to begin with, so only real DDP ends with equal checksums.
torch.manual_seed(rank)
model = torch.nn.Linear(4, 1)
model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=args.lr))
for step in range(1, STEPS + 1):
    inputs = torch.randn(16, 4)
    loss = (model(inputs) - inputs.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    accelerator.backward(loss)
    optimizer.step()
    time.sleep(float(os.environ.get("DEMO_STEP_MS") or 0) / 1000)
    accelerator.print(f"step {step}/{STEPS} loss {loss.item():.6f}\n", end="")

checksum = hashlib.sha256(repr([p.tolist() for p in model.parameters()]).encode()).hexdigest()[:8]
say(f"done, weights checksum {checksum}")
accelerator.end_training()
