"""Data-parallel training on gloo. It writes the demo trainer's lines and weights file, so the same checks read both.

    torch_train.py OUT_DIR [--ddp] [--resume CHECKPOINT]

Without --ddp the gradients are averaged by hand, to the same bits: the wrapper doubles the time to load.
"""

import argparse
import gc
import hashlib
import os
import sys
import threading
import time
from pathlib import Path

RANK, RANKS, STEPS = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), 12


def say_loading(loaded: threading.Event) -> None:
    """On a busy machine, loading torch outlasts a short stall_timeout."""
    while not loaded.wait(2):
        sys.stdout.write("loading\n")


def train(options: argparse.Namespace, loaded: threading.Event) -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model, done = torch.nn.Linear(8, 8), torch.zeros(1)
    if options.resume and RANK == 0:  # the nodes may not share the file
        weights, done[0] = torch.load(options.resume)
        model.load_state_dict(weights)
        sys.stdout.write(f"resuming from step {int(done)}\n")
    for tensor in (done, *model.state_dict().values()):
        dist.broadcast(tensor, 0)
    forward = torch.nn.parallel.DistributedDataParallel(model) if options.ddp else model
    loaded.set()

    for step in range(int(done) + 1, STEPS + 1):
        batch = torch.randn(4, 8, generator=torch.Generator().manual_seed(100 * step + RANK))
        loss = forward(batch).square().mean()
        loss.backward()
        for weight in model.parameters():
            if not options.ddp:
                dist.all_reduce(weight.grad.div_(RANKS))
            weight.data -= 0.1 * weight.grad
            weight.grad = None
        time.sleep(int(os.environ.get("DEMO_STEP_MS", "0")) / 1000)
        if RANK == 0:
            sys.stdout.write(f"step {step:4}/{STEPS} | loss {loss.item():.6f}\n")
            with (options.out / "main.log").open("a") as log:
                log.write(f"s:{step - 1} trl:{loss.item():.4f}\n")
            if step % 3 == 0:
                torch.save((model.state_dict(), step), options.out / "saving.tmp")
                (options.out / "saving.tmp").replace(options.out / f"step_{step:08}.pt")

    result = repr([weight.tolist() for weight in model.parameters()]).encode()
    if RANK == 0:
        (options.out / f"model_{STEPS:08}.bin").write_bytes(result)
    dist.barrier()
    dist.destroy_process_group()
    print(f"rank {RANK} of {RANKS}: done, weights checksum {hashlib.sha256(result).hexdigest()[:8]}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("out", type=Path)
    parser.add_argument("--ddp", action="store_true")
    parser.add_argument("--resume")
    print(f"rank {RANK} of {RANKS}: starting")
    # Collecting garbage while torch loads, and unloading it at the end, would be a third of a case's cost.
    gc.disable()
    threading.Thread(target=say_loading, args=[loaded := threading.Event()], daemon=True).start()
    train(parser.parse_args(), loaded)
    os._exit(0)
