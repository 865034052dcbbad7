"""A few steps of real data-parallel training, with nanochat's progress lines."""

import os
import time

from .common import RANK, WORLD_SIZE, say, say0

STEPS = 5


def train():
    # Imported late, so that a stage records its start without waiting for torch.
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    weight = torch.zeros((), requires_grad=True)
    for step in range(STEPS + 1):
        loss = (weight - 2 - RANK / WORLD_SIZE).square()
        if step in (0, STEPS):
            say0(f"Step {step:05} | Validation bpb: {loss.item() / 4:.6f}")
        if step == STEPS:
            break
        (gradient,) = torch.autograd.grad(loss, weight)
        dist.all_reduce(gradient)
        weight.data -= 0.1 * gradient / WORLD_SIZE
        time.sleep(float(os.environ.get("DEMO_STEP_MS") or 0) / 1000)
        say0(f"step {step:05}/{STEPS:05} ({100 * step / STEPS:.2f}%) | loss: {loss.item():.6f} | lrm: 1.00")
    say(f"rank {RANK} of {dist.get_world_size()}: done, weight {weight.item():.6f}")
    dist.destroy_process_group()
