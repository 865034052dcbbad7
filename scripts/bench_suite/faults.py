"""Every contender meets the same faults, side by side, each on two nodes of its own, and the table of that.

A crash is in turn an exception, a segmentation fault and a SIGKILL. A bad card is one that is lost or needs a reset.
A hang is a rank that sleeps, and a lost node has its power cut. Rank 0's node keeps its hardware, since torchrun and
ft_launcher meet there and cannot outlive it. Blame is read from the launcher's own lines, not from tracebacks.
"""

import sys
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from itertools import cycle, islice
from math import inf
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support import Bed, Project

from bench_suite.figures import markdown
from bench_suite.torch_peers import FtLauncher, Torchrun
from bench_suite.training import CARD, CRASH, HANG, NODE, Fault, Ours, Training, verdict

OURS = "containerrun"
_TIMEOUT_S = 60
"""Of the peers' collectives. Their default, which our side keeps, would cost them ten minutes a hang."""
CONTENDERS: dict[str, Callable[[Project, list[str]], Training]] = {
    OURS: Ours,
    "torchrun": lambda project, hosts: Torchrun(project, hosts, _TIMEOUT_S),
    "ft_launcher": lambda project, hosts: FtLauncher(project, hosts, _TIMEOUT_S),
}
_WAYS = {CRASH: ("exception", "segfault", "killed"), CARD: ("lost", "reset"), HANG: ("sleep",), NODE: ("off",)}
_WAITS = (HANG, NODE)
_SHARED_NODE = "node1"
_STEPS_BEFORE = 11
_STARTS_ON_A_BAD_CARD = 3
_APART_S = 12
"""Between the faults that contenders wait out side by side, so that they do not start ranks at once."""
_PATIENCE_S = _TIMEOUT_S + 120


class Met(NamedTuple):
    kind: str
    seconds: float
    """From the last step before the fault to the first after it. Infinite if the run did not come back by itself."""
    blamed: str


def trace(rounds: int) -> list[Fault]:
    """The faults that are waited out come last, so that the contenders wait together."""
    counts = {CRASH: rounds, CARD: min(rounds, 4), HANG: 1, NODE: 1}
    return [Fault(kind, way) for kind, count in counts.items() for way in islice(cycle(_WAYS[kind]), count)]


def nodes_for(contenders: list[str]) -> int:
    """They share node1, whose hardware never fails."""
    return 1 + 2 * len(contenders)


class Lane:
    """One contender's run. Whoever has `cores` may start ranks; the others' ranks sleep through their steps."""

    def __init__(self, name: str, job: Training, cores: threading.Lock, all_waiting: threading.Barrier) -> None:
        self.name, self._job, self._cores, self._all_waiting = name, job, cores, all_waiting
        self._is_up = self.has_finished = False
        self.met: list[Met] = []

    def _get_ready(self) -> None:
        with self._cores:
            if not self._is_up:
                self._job.launch()
                self._job.train(1)
                self._is_up = True
            self._job.refill()

    def _meet(self, fault: Fault) -> None:
        job = self._job
        self._get_ready()
        job.train(_STEPS_BEFORE)
        with nullcontext() if fault.kind in _WAITS else self._cores:
            ranks = job.train(2)
            victim, hosts = ranks[1], [stamp.host for stamp in ranks]
            if fault.kind in (CARD, NODE) and victim.host == _SHARED_NODE:  # a peer's ranks can change places
                victim = ranks[0]
            with self._cores if fault.kind in _WAITS else nullcontext():
                job.blame(hosts)
                began = time.monotonic()
                job.strike(fault, victim)
                time.sleep(_APART_S * (fault.kind in _WAITS))
            seconds = job.gap(began, _PATIENCE_S, _STARTS_ON_A_BAD_CARD)
            self.met.append(Met(fault.kind, seconds, verdict(job.blame(hosts), fault, victim)))
            print(f"{time.strftime('%T')} {self.name}: {fault.way}: {self.met[-1]}", file=sys.stderr)
            if seconds == inf:
                job.stop()
                self._is_up = False
        job.mend(fault, victim)

    def _has_been_beaten_by(self, kind: str) -> bool:
        """With nowhere to go, the next of that kind would end in the same way."""
        return not self._job.has_spare and [met.seconds for met in self.met if met.kind == kind] == [inf]

    def run(self, faults: list[Fault]) -> None:
        try:
            for fault in faults:
                if fault.kind not in _WAITS and not self._has_been_beaten_by(fault.kind):
                    self._meet(fault)
            self._get_ready()
        finally:
            self._all_waiting.wait()
        for fault in faults:
            if fault.kind in _WAITS:
                self._meet(fault)
        self.has_finished = True

    def close(self) -> None:
        """This also powers on every node, so it must wait for the other lanes."""
        self._job.project.close()


def measure(bed: Bed, folder: Path, contenders: list[str], rounds: int) -> tuple[dict[str, list[Met]], bool]:
    """And whether all met their whole trace. One whose lane breaks keeps what was measured until then."""
    cores, all_waiting, lanes = threading.Lock(), threading.Barrier(len(contenders)), []
    for number, name in enumerate(contenders, 1):
        project = Project(folder / name, bed.host("login"), bed)
        job = CONTENDERS[name](project, [_SHARED_NODE, f"node{2 * number}", f"node{2 * number + 1}"])
        lanes.append(Lane(name, job, cores, all_waiting))
    threads = [threading.Thread(target=lane.run, args=[trace(rounds)], daemon=True) for lane in lanes]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        for lane in lanes:
            lane.close()
    return {lane.name: lane.met for lane in lanes}, all(lane.has_finished for lane in lanes)


def _seconds(seconds: float) -> str:
    return "**stuck**" if seconds == inf else f"{seconds:.{1 if seconds < 10 else 0}f} s"


def _cell(mets: list[Met]) -> str:
    if not mets:
        return "not run"
    took, stuck = median(met.seconds for met in mets), sum(met.seconds == inf for met in mets)
    blamed = Counter(met.blamed for met in mets).most_common()
    whom = blamed[0][0] if len(blamed) == 1 else ", ".join(f"{who} {count}" for who, count in blamed)
    return f"{_seconds(took)}{f', {stuck} **stuck**' if stuck and took < inf else ''}; {whom}"


def _target(results: dict[str, list[Met]]) -> str:
    took = {name: median(met.seconds for met in mets) for name, mets in results.items() if mets}
    if (ours := took.pop(OURS, None)) is None or not took:
        return ""
    if ours == inf:
        return "**missed**"
    return "holds" if ours <= min(took.values()) else f"**missed** by {_seconds(ours - min(took.values()))}"


def table(results: dict[str, list[Met]]) -> str:
    kinds = {kind: {name: [m for m in mets if m.kind == kind] for name, mets in results.items()} for kind in _WAYS}
    header = [f"{kind} ({max(map(len, mets.values()))})" for kind, mets in kinds.items()]
    rows = [[name, *(_cell(mets[name]) for mets in kinds.values())] for name in results]
    return markdown(["launcher", *header], [*rows, ["target: no slower", *map(_target, kinds.values())]])
