"""A small DDP trainer on gloo that takes the worldmem run's flags."""

import argparse
import hashlib
import os
import signal
import time
from pathlib import Path

import knobs

RANK = int(os.environ["RANK"])
stop_requested = False


def request_stop(*_):
    global stop_requested
    stop_requested = True
    os.write(1, f"rank {RANK}: got SIGUSR2\n".encode())  # print is not re-entrant


def say(text):
    print(f"{text}\n", end="")  # one write, so that ranks which share a pipe keep their lines whole


def train(args, poisoned):
    # Importing torch takes seconds, so it waits until the signal handler is in place.
    import torch
    import torch.distributed as dist
    import yaml

    config = yaml.safe_load(args.config_path.read_text())
    steps = args.steps or config["steps"]
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    world_size = dist.get_world_size()
    say(f"rank {RANK} of {world_size}: starting on {os.uname().nodename}, resume from {args.resume_ckpt}")

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Tanh(), torch.nn.Linear(16, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=config["learning_rate"], momentum=0.9)
    step = 0
    if args.resume_ckpt:
        saved = torch.load(args.resume_ckpt)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]

    def average_in_rank_order(_, bucket):
        # DDP reorders its buckets after one step, so with all_reduce a resumed run would round differently.
        parts = [torch.empty_like(bucket.buffer()) for _ in range(world_size)]
        dist.all_gather(parts, bucket.buffer())
        mean = torch.futures.Future()
        mean.set_result(sum(parts) / world_size)
        return mean

    ddp = torch.nn.parallel.DistributedDataParallel(model)
    ddp.register_comm_hook(None, average_in_rank_order)

    stopping = False
    while step < steps and not stopping:
        started = time.monotonic()
        step += 1
        poisoned |= knobs.fault(RANK, step)
        torch.manual_seed(step * world_size + RANK)
        inputs = torch.randn(config["batch_size"], 4)
        loss = (ddp(inputs) - inputs.sum(1, keepdim=True).sin()).square().mean() * (torch.nan if poisoned else 1)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        knobs.pace(started)

        # The signal reaches ranks at different moments, so they agree here on when to stop.
        totals = torch.tensor([loss.item(), float(stop_requested)])
        dist.all_reduce(totals)
        stopping = bool(totals[1]) and step < steps
        if RANK == 0:
            say(f"step {step}/{steps} loss {totals[0] / world_size:.6f}")
            if stopping or step == steps or step % config["checkpoint_every"] == 0:
                draft, path = args.logdir / ".checkpoint.tmp", args.logdir / f"checkpoint_{step:06}.pt"
                args.logdir.mkdir(parents=True, exist_ok=True)
                torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, draft)
                draft.replace(path)
                say(f"saved {path}")

    dist.barrier()
    checksum = hashlib.sha256(repr([p.tolist() for p in model.parameters()]).encode()).hexdigest()[:8]
    outcome = f"stopped at step {step}" if stopping else "done"
    say(f"rank {RANK} of {world_size}: {outcome}, weights checksum {checksum}")
    dist.destroy_process_group()


if __name__ == "__main__":
    signal.signal(signal.SIGUSR2, request_stop)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config_path", type=Path, required=True)
    parser.add_argument("--logdir", type=Path, required=True)
    parser.add_argument("--wandb-save-dir", help="ignored")
    parser.add_argument("--resume-ckpt", type=Path)
    parser.add_argument("--steps", type=int, help="instead of the config's")
    train(parser.parse_args(), poisoned=knobs.fault(RANK, 0))
    signal.signal(signal.SIGUSR2, signal.SIG_IGN)  # Python drops its handlers while it shuts down
