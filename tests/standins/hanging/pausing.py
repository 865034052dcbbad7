"""Training on gloo in which rank 0 makes one long, silent pause of the kind that the argument names."""

import io
import sys
import time

import torch
import torch.distributed as dist

PAUSE, SECONDS = sys.argv[1], 120


class SlowServer(io.BytesIO):
    def write(self, data):
        if not self.tell():
            time.sleep(SECONDS)
        return super().write(data)


def evaluate(model):
    """It is mostly idle, as a rank is while its GPU works."""
    end = time.monotonic() + SECONDS
    while time.monotonic() < end:
        busy_until = time.process_time() + 0.05
        while time.process_time() < busy_until:
            model(torch.randn(4, 8))
        time.sleep(0.7)


def pause(model):
    if PAUSE == "evaluation":
        evaluate(model)
    elif PAUSE == "save":
        torch.save(model.state_dict(), SlowServer())
    elif PAUSE == "compile":
        torch.compile(lambda batch: model(batch).sin().square().mean())(torch.randn(4, 8)).backward()
    elif PAUSE == "hang":
        time.sleep(3600)


dist.init_process_group("gloo")
model = torch.nn.Linear(8, 8)
if PAUSE == "start" and dist.get_rank() == 0:
    time.sleep(SECONDS)
for step in range(1, 7):
    if step == 4 and dist.get_rank() == 0:
        began = time.monotonic()
        pause(model)
        print(f"the pause took {time.monotonic() - began:.0f} seconds")
    loss = model(torch.randn(4, 8)).square().mean().detach()
    dist.all_reduce(loss)
    time.sleep(0.5)
    print(f"step {step}/6 | loss {loss.item():.4f}", flush=True)
dist.destroy_process_group()
