"""A few steps of training, with nanochat's progress lines and checkpoint files. One rank needs no torch."""

import json
import os
import signal
import time
import zipfile

from .common import BASE_DIR, RANK, WORLD_SIZE, say, say0


def is_killed(moment, step):
    try:
        (BASE_DIR / f"kill.{moment}.{step}").unlink()
    except FileNotFoundError:
        return False
    return True


def write(path, weight):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("weight", repr(weight))


def read(path):
    with zipfile.ZipFile(path) as archive:
        return float(archive.read("weight"))


def save(folder, step, weight):
    folder.mkdir(parents=True, exist_ok=True)
    if RANK == 0:
        write(folder / f"model_{step:06}.pt", weight)
        (folder / f"meta_{step:06}.json").write_text(json.dumps({"step": step}))
    write(state := folder / f"optim_{step:06}_rank{RANK}.pt", 0.0)
    if is_killed("save", step):
        os.truncate(state, 40)
        os.kill(os.getpid(), signal.SIGKILL)


def train(folder, steps=5, save_every=-1, resume_from=-1, shows_total=True):
    if WORLD_SIZE > 1:
        # Imported late, so that a stage records its start without waiting for torch.
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
    weight = 0.0
    if resume_from != -1:
        say0(f"Resuming optimization from step {resume_from}")
        weight = read(folder / f"model_{resume_from:06}.pt") + read(folder / f"optim_{resume_from:06}_rank{RANK}.pt")
    for step in range(max(0, resume_from), steps + 1):
        error = weight - 2 - RANK / WORLD_SIZE
        if step in (0, steps):
            say0(f"Step {step:05} | Validation bpb: {error**2 / 4:.6f}")
        if step == steps or (step not in (0, resume_from) and save_every > 0 and step % save_every == 0):
            save(folder, step, weight)
        if step == steps:
            break
        if is_killed("step", step):
            os.kill(os.getpid(), signal.SIGKILL)
        gradient = 2 * error
        if WORLD_SIZE > 1:
            dist.all_reduce(gradient := torch.tensor(gradient))
        weight -= 0.1 * float(gradient) / WORLD_SIZE
        time.sleep(float(os.environ.get("DEMO_STEP_MS") or 0) / 1000)
        shown = step if shows_total else step + 1
        place = f"{shown:05}/{steps:05}" if shows_total else f"{shown:05}"
        say0(f"step {place} ({100 * shown / steps:.2f}%) | loss: {error**2:.6f} | lrm: 1.00")
    say(f"rank {RANK} of {WORLD_SIZE}: done, weight {weight:.6f}")
    if WORLD_SIZE > 1:
        dist.destroy_process_group()
