"""The rows on what the hooks cost inside a rank, in CPU time."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from support.paths import provide

from bench_suite.figures import Figure, medians, ms
from bench_suite.workspace import Workspace

_STEP_SECONDS = 0.01
_ENVIRONMENT = "import json, os; print(json.dumps(dict(os.environ)))"
# Each of the first 100 steps is reported, and later ones as the time between them allows.
_STEPS = """
import statistics, time, torch
optimizer, times = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1), []
for _ in range(500):
    time.sleep(0.01)
    began = time.thread_time()
    optimizer.step()
    times.append(time.thread_time() - began)
print(statistics.mean(times[100:]))
"""
# What the hook does at each step in order to listen for a request to save.
_LISTENING = """
import statistics, sys, time
from containerrun_hooks import plain_loop
plain_loop.has_optimizer, times = True, []
for step in range(500):
    time.sleep(0.01)
    began = time.thread_time()
    if "listen" in sys.argv:
        plain_loop.at_step(step)
    times.append(time.thread_time() - began)
print(statistics.mean(times[100:]))
"""


def hooks(space: Workspace, rounds: int) -> Iterator[Figure]:
    """Runs Python with the variables of a real rank, and with all of them but the path to the hooks."""
    python = f"{provide('torch')}/bin/python"
    space.config(f'[runs.hooks]\nruntime = "host"\ngpus = 1\ncommand = {json.dumps([python, "-c", _ENVIRONMENT])}\n')
    space.ok("up", "hooks")
    hooked = json.loads(space.log())
    both = {"ours": hooked, "bare": hooked | {"PYTHONPATH": ""}}

    def start(env: dict[str, str]) -> float:
        shutil.rmtree(Path(hooked["PYTHONPATH"].split(":")[0], "containerrun_hooks/__pycache__"), ignore_errors=True)
        usage = os.wait4(os.spawnve(os.P_NOWAIT, python, [python, "-c", "pass"], env), 0)[2]
        return usage.ru_utime + usage.ru_stime

    def step(env: dict[str, str]) -> float:
        return float(subprocess.check_output([python, "-c", _STEPS], env=env))

    took = medians(5 * rounds, {name: partial(start, env) for name, env in both.items()})
    added = took["ours"] - took["bare"]
    beside = f"Python alone {ms(took['bare'])}"
    yield Figure("the hooks add to Python's start", f"{ms(added)} of CPU", beside, "under 30 ms", added < 0.03)
    took = medians(min(rounds, 3), {name: partial(step, env) for name, env in both.items()})
    added = took["ours"] - took["bare"]
    ours = f"{added * 1e6:.0f} us of CPU ({added / _STEP_SECONDS:.2%})"
    yield Figure("the hooks add to a 10 ms step", ours, "", "under 1%", added < _STEP_SECONDS / 100)

    def listen(*words: str) -> float:
        return float(subprocess.check_output([python, "-c", _LISTENING, *words], env=hooked))

    took = medians(min(rounds, 3), {name: partial(listen, name) for name in ("listen", "bare")})
    added = took["listen"] - took["bare"]
    ours = f"{added * 1e6:.0f} us of CPU ({added / _STEP_SECONDS:.2%})"
    yield Figure("listening for `save` adds to it", ours, "", "under 0.5%", added < _STEP_SECONDS / 200)
