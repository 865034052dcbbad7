"""The rows on starting and stopping ranks.

A launch lasts from just before the command is started to the last rank's first timestamp. A crash lasts from rank 0's
timestamp just before it exits to the last sibling's SIGTERM handler. The bed's Docker has no bridge network and no
real NVIDIA hook, so its containers start sooner than most, for every contender.
"""

import random
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median
from typing import NamedTuple

from support.host import Word

from bench_suite import peers
from bench_suite.figures import Figure, at_most, interleave, medians, ms
from bench_suite.workspace import RANKS, Workspace

_PEERS = ("shell", "torchrun", "Compose")


class Lap(NamedTuple):
    launch: float
    crash: float


def _settle() -> None:
    """Start-up is over by then, and the crash falls anywhere in the cycle of a launcher that polls."""
    time.sleep(random.uniform(0.3, 0.4))


def _lap(space: Workspace, command: Callable[[], list[Word]], ranks: int = RANKS) -> Lap:
    with space.job(command(), ranks) as job:
        _settle()
    [crash] = job.times("crash")
    return Lap(job.times("up")[-1] - job.began, job.times("dead", ranks - 1)[-1] - crash if ranks > 1 else 0)


def _laps(space: Workspace, rounds: int) -> dict[str, Lap]:
    space.add_run("eight")
    for ranks in (RANKS, 64):
        space.add_run(f"ranks{ranks}", launcher="per-rank", ranks_per_node=ranks)  # llmc wants a GPU for each
    contenders = {
        "bare": partial(_lap, space, lambda: peers.bare(space), 1),
        "shell": partial(_lap, space, lambda: peers.shell(space)),
        "torchrun": partial(_lap, space, lambda: peers.torchrun(space)),
        "Compose": partial(_lap, space, lambda: peers.compose(space)),
        "ours": partial(_lap, space, lambda: space.up("eight")),
        "8": partial(_lap, space, lambda: space.up("ranks8")),
        "64": partial(_lap, space, lambda: space.up("ranks64"), 64),
    }
    return {name: Lap(*map(median, zip(*laps, strict=True))) for name, laps in interleave(rounds, contenders).items()}


def launch(space: Workspace, rounds: int) -> Iterator[Figure]:
    laps = _laps(space, rounds)
    took = {name: lap.launch for name, lap in laps.items()}
    others = "".join(f"; {name} {ms(took[name])}" for name in _PEERS)
    yield at_most(6, "starting 8 ranks in Docker", took["ours"], "bare `docker run`", took["bare"], others)
    yield at_most(2, "starting 64 ranks", took["64"], "8 ranks", took["8"])
    took = {name: lap.crash for name, lap in laps.items()}
    sooner = took["torchrun"] / took["ours"]
    ours, others = f"{ms(took['ours'])} ({sooner:.1f}x sooner)", "; ".join(f"{n} {ms(took[n])}" for n in _PEERS)
    yield Figure("a crash to the last rank dead", ours, others, "5x sooner than torchrun", sooner >= 5)


def nodes(space: Workspace, rounds: int) -> Iterator[Figure]:
    """Each node has its own /run, so the news of the crash on node2 can travel only over ssh."""
    space.add_run("nodes", hosts=["node2", "node1"], gpus=RANKS // 2, run_root="/run/bench")
    took = medians(rounds, {"ours": lambda: _lap(space, lambda: space.up("nodes")).crash})["ours"]
    yield Figure("a crash to another host's ranks dead", ms(took), "", "under 2 s", took < 2)
