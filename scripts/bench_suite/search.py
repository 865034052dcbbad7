"""The rows on search: the GPU time that TPE with stopped losers needs to match a grid's best, on two small models."""

import math
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import datetime
from functools import partial
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support import Host, Project

from bench_suite.figures import Figure
from bench_suite.workspace import HERE, Workspace

# By key, the kind of range and the grid's values, whose ends are the range's. Neither these nor the seeds may be
# changed to suit a result.
_Keys = dict[str, tuple[str, str]]
_DEMO_KEYS = {
    "learning_rate": ("log", "0.01,0.03,0.1,0.3"),
    "weight_decay": ("log", "0.01,0.1,1.0"),
    "warmup_steps": ("int", "0,10,20"),
    "final_lr_frac": ("uniform", "0.0,0.5,1.0"),
}
_LETTERS_KEYS = _DEMO_KEYS | {"learning_rate": ("log", "0.003,0.01,0.03,0.1"), "warmup_steps": ("int", "0,50,100")}
_SEEDS = range(1, 6)
# A step mostly sleeps, so that the machine's load does not decide what a trial costs.
_DEMO = """
[runs.paced]
extends = "demo"
gpus = 1
ranks_per_node = 1
data = { total_batch_size = 256 }
params = { max_steps = 40, val_every = 4, checkpoint_every = 0, sample_every = 0, weight_decay = 0 }
env = { DEMO_STEP_MS = "250" }
"""
_LETTERS = """
[runs.paced]
runtime = "host"
gpus = 1
command = "PYTHON letters.py ${learning_rate} ${weight_decay} ${warmup_steps} ${final_lr_frac}"
params = { learning_rate = 0.01, weight_decay = 0, warmup_steps = 0, final_lr_frac = 0 }
env = { OPENBLAS_NUM_THREADS = "1", MALLOC_TOP_PAD_ = "67108864" }  # both spare the CPU
"""
_SEARCH = """
[runs.paced.sweep]
search = "tpe"

[runs.paced.sweep.space]
"""
_COUNTS, _PARALLEL, _GIVE_UP = range(16, 200, 12), 4, 0.4


class _Trial(NamedTuple):
    began: float
    """When it had its card."""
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


def _share(seconds: float, whole: float) -> str:
    return f"{seconds / whole:.2f}" if seconds < math.inf else f"over {_GIVE_UP}"


def _demo(project: Project, sweep: str) -> None:
    project.copy_demo()
    demo = (project.dir / "runs.toml").read_text().replace("-l ${", "-c ${weight_decay} -l ${")
    project.config(demo + _DEMO + sweep)
    project.ok("up", "paced", "--set", "env.DEMO_STEP_MS=0")  # so that no trial pays for the build


def _letters(project: Project, sweep: str) -> None:
    project.write("letters.py", (HERE / "trainer/letters.py").read_text())
    project.config(_LETTERS.replace("PYTHON", sys.executable) + sweep)


def _measure(
    model: str, set_up: Callable[[Project, str], None], keys: _Keys, space: Workspace, _rounds: int
) -> Iterator[Figure]:
    with closing(Project(space.root / "search", Host())) as project:
        ends = {key: (kind, values.split(",")) for key, (kind, values) in keys.items()}
        ranges = (f'{key} = "{kind}({values[0]}, {values[-1]})"\n' for key, (kind, values) in ends.items())
        set_up(project, _SEARCH + "".join(ranges))
        grid = _sweep(project, "grid", *(f"{key}={values}" for key, (_, values) in keys.items()))
        best, whole = min(trial.loss for trial in grid), sum(trial.ended - trial.began for trial in grid)
        with ThreadPoolExecutor(8 // _PARALLEL) as searches:
            took = list(searches.map(lambda seed: _seconds_to_reach(project, seed, best, whole * _GIVE_UP), _SEEDS))
    yield Figure(
        f"{model}, to the grid's best loss of {best:.4f}",
        f"{_share(median(took), whole)} of its GPU time ({', '.join(_share(seconds, whole) for seconds in took)})",
        f"{len(grid)} trials, {whole:.0f} s",
        "at most a third",
        median(took) <= whole / 3,
    )


ROWS = {
    "search-letters": partial(_measure, "a classifier of letters", _letters, _LETTERS_KEYS),
    "search-demo": partial(_measure, "the demo's model", _demo, _DEMO_KEYS),
}
