"""The row on search: the GPU time that TPE with stopped losers needs to match a grid's best, on the demo's model."""

import math
from collections.abc import Iterator
from contextlib import closing
from datetime import datetime
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support import Host, Project

from bench_suite.figures import Figure
from bench_suite.workspace import Workspace

# The search's ranges are the grid's. The first grid has its best at its highest rate, which no sampler draws exactly.
_RATES = ("1e-4,3e-4,1e-3,3e-3,1e-2,3e-2,1e-1", "1e-3,3e-3,1e-2,3e-2,1e-1,3e-1,1.0")
_GRID = ("warmup_steps=0,10,20", "final_lr_frac=0.0,0.5,1.0")
# A step mostly sleeps, so that the machine's load does not decide what a trial costs.
_RUN = """
[runs.paced]
extends = "demo"
gpus = 1
ranks_per_node = 1
data = { total_batch_size = 256 }
params = { max_steps = 40, val_every = 4, checkpoint_every = 0, sample_every = 0 }
env = { DEMO_STEP_MS = "150" }

[runs.paced.sweep]
search = "tpe"
space = { learning_rate = "log(RATES)", warmup_steps = "int(0, 20)", final_lr_frac = "uniform(0, 1)" }
"""
_COUNTS, _PARALLEL = range(16, 65, 8), 4


class _Trial(NamedTuple):
    began: float
    """When it had its card, which is before it asks TPE."""
    ended: float
    loss: float
    """Infinite unless it succeeded."""


def _sweep(project: Project, name: str, *words: str) -> list[_Trial]:
    code = project.start("sweep", "paced", "--name", name, *words).wait(None).code
    assert code in (0, 1), f"the sweep {name} exited {code}"  # 1: a trial diverged
    trials = []
    for row in project.ok("compare", f"paced:{name}.*", "--json").json():
        events = project.events(run_dir=Path(row["run_dir"]))
        began = [event for event in events if event["event"] == "driver"][-1]
        times = (datetime.fromisoformat(event["time"]).timestamp() for event in (began, events[-1]))
        trials.append(_Trial(*times, row["progress"]["val_loss"] if row["state"] == "succeeded" else math.inf))
    return trials


def _seconds_to_reach(project: Project, seed: int, best: float, most: float) -> float:
    """Sum the time on all cards until a trial has finished with that loss. Infinite if `most` was not enough."""
    for count in _COUNTS:
        words = f"--count={count}", f"--set=sweep.seed={seed}", f"--parallel={_PARALLEL}", "--stop-losers"
        trials = _sweep(project, f"tpe{seed}", *words)
        if reached := [trial.ended for trial in trials if trial.loss <= best]:
            return sum(max(0, min(trial.ended, *reached) - trial.began) for trial in trials)
        if sum(trial.ended - trial.began for trial in trials) > most:
            break
    return math.inf


def _against_grid(folder: Path, rates: str, rounds: int) -> Figure:
    low, *_, high = rates.split(",")
    with closing(Project(folder, Host())) as project:
        project.copy_demo()
        project.config((project.dir / "runs.toml").read_text() + _RUN.replace("RATES", f"{low}, {high}"))
        project.ok("up", "paced")  # so that no trial pays for the build
        grid = _sweep(project, "grid", f"learning_rate={rates}", *_GRID)
        best, whole = min(trial.loss for trial in grid), sum(trial.ended - trial.began for trial in grid)
        took = [_seconds_to_reach(project, seed, best, whole / 2) for seed in range(1, rounds + 1)]
    each = ", ".join(f"{seconds / whole:.2f}" if seconds < math.inf else "over 0.5" for seconds in took)
    middle = f"{median(took) / whole:.2f}x" if median(took) < math.inf else "over 0.5x"
    return Figure(
        f"GPU time until TPE with stopped losers matches a grid's best loss, {best:.4f}, at rates {low} to {high}",
        f"{middle} (by seed: {each})",
        f"the grid of {len(grid)} trials {whole:.0f} s",
        "at most a third",
        median(took) <= whole / 3,
    )


def search(space: Workspace, rounds: int) -> Iterator[Figure]:
    for number, rates in enumerate(_RATES):
        yield _against_grid(space.root / f"search{number}", rates, rounds)
