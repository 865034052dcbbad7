"""The rows that run the real trainer on one node."""

import os
import signal
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from statistics import median, quantiles

from support import Host, Project

from bench_suite.fault_trace import CRASH, Fault, for_blame
from bench_suite.figures import Figure, interleave, ms
from bench_suite.torch_peers import Standalone
from bench_suite.training import Ours, Training, verdict
from bench_suite.workspace import Workspace

_PATIENCE_S = 600
_SLICE_S = 0.6


def _project(space: Workspace, name: str) -> Project:
    return Project(space.root / name, Host())


def _start(stack: ExitStack, job: Training) -> Training:
    stack.callback(job.stop)
    job.launch()
    job.train(1)
    return job


def _crash(job: Training) -> tuple[float, float]:
    victim, began = job.train(11)[1], time.monotonic()
    job.strike(Fault(CRASH, "killed", 1, 0), victim)
    gap = job.gap(began, _PATIENCE_S, 1)
    assert gap, job.output()
    return gap


def restart(space: Workspace, rounds: int) -> Iterator[Figure]:
    with ExitStack() as stack:
        jobs = {
            "torchrun": Standalone(_project(space, "restart-peer"), ["localhost"], 600),
            "the template": Ours(_project(space, "restart-template"), gpus=2),
        }
        laps = interleave(rounds, {name: partial(_crash, _start(stack, job)) for name, job in jobs.items()})
    took = {name: [median(part) for part in zip(*gaps, strict=True)] for name, gaps in laps.items()}
    their_start, theirs = took.pop("torchrun")
    for name, (start, seconds) in took.items():
        ours = f"{seconds:.2f} s ({seconds / theirs:.2f}x); new ranks after {start:.2f} s"
        beside = f"torchrun {theirs:.2f} s; new ranks after {their_start:.2f} s"
        yield Figure(f"a crash to training again, real torch, {name}", ours, beside, "no slower", seconds <= theirs)


def blame(space: Workspace, _rounds: int) -> Iterator[Figure]:
    ranks, said = 3, Counter()
    with ExitStack() as stack:
        job = _start(stack, Ours(_project(space, "blame"), gpus=ranks))
        for fault in for_blame(1, ranks):
            victim, began = job.train(fault.after_steps)[fault.rank], time.monotonic()
            job.strike(fault, victim)
            assert job.gap(began, _PATIENCE_S, 1), job.output()
            said[verdict(job.blame([victim.host] * ranks), fault, victim)] += 1
            job.mend(fault, victim)
    wrong = said["wrong"] + said["both"]
    ours, holds = f"{said['right']} of {said.total()}; {wrong} wrong", said["right"] >= 19 and not wrong
    yield Figure("the right rank or card is named", ours, "", "19 in 20, and never a wrong one", holds)


def _signal_all(pids: list[int], number: int) -> None:
    for pid in pids:
        with suppress(ProcessLookupError):
            os.kill(pid, number)


def _pause(job: Training) -> list[int]:
    """The launcher too, so that its work falls in its own trainer's time."""
    _signal_all(pids := list(job.project.processes()), signal.SIGSTOP)
    return pids


def _step_seconds(job: Training) -> float:
    _signal_all(list(job.project.processes()), signal.SIGCONT)
    began = time.monotonic()
    time.sleep(_SLICE_S)
    job.train(2)
    _pause(job)
    times = [stamp.time for stamp in job.stamps(since=began) if stamp.rank == 0]
    return (times[-1] - times[0]) / (len(times) - 1)


def step_time(space: Workspace, rounds: int) -> Iterator[Figure]:
    """This machine's speed drifts by far more than 1%, so both trainers stay alive and take short turns."""
    words, busy = ["--width", "256", "--save-every", "1000000"], {"BENCH_KERNEL_SECONDS": "0"}
    ours = Ours(_project(space, "watched"), gpus=2, env=busy, command=" ".join(["train.py --out ${run_dir}", *words]))
    bare = Standalone(_project(space, "unwatched"), ["localhost"], 600, *words)
    bare.variables |= busy
    with ExitStack() as stack:
        for job in (ours, bare):
            _pause(_start(stack, job))
            stack.callback(lambda job=job: _signal_all(list(job.project.processes()), signal.SIGCONT))
        laps = interleave(8 * rounds, {job: partial(_step_seconds, job) for job in (ours, bare)})
    extra = [100 * (one / other - 1) for one, other in zip(laps[ours], laps[bare], strict=True)]
    low, middle, high = quantiles(extra)
    error = 1.57 * (high - low) / len(extra) ** 0.5  # of a median, at 95%
    found, beside = f"{ms(median(laps[ours]))} ({middle:+.1f}% ± {error:.1f})", f"torchrun {ms(median(laps[bare]))}"
    holds = middle < 1 if abs(middle - 1) > error else None
    yield Figure("a step under all our watching", found, beside, "within 1%", holds)
