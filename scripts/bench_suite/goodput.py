"""Every contender meets the same trace of faults, side by side, each on nodes of its own."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from pathlib import Path

from support import Bed, Project

from bench_suite.fault_trace import CARD, NODE, WAITS, Fault
from bench_suite.goodput_tables import DEFAULT, FT, OURS, Met
from bench_suite.torch_peers import FtLauncher, Loop, Torchrun
from bench_suite.training import Ours, Training, verdict

NCCL_TIMEOUT_S, TUNED_TIMEOUT_S = 600, 60
CONTENDERS: dict[str, Callable[[Project, list[str]], Training]] = {
    OURS: lambda project, hosts: Ours(project, gpus=[0], hosts=hosts[:2], spare_hosts=hosts[2:]),
    DEFAULT: lambda project, hosts: Torchrun(project, hosts, NCCL_TIMEOUT_S),
    "torchrun-60s": lambda project, hosts: Torchrun(project, hosts, TUNED_TIMEOUT_S),
    "loop-60s": lambda project, hosts: Loop(project, hosts[:2], TUNED_TIMEOUT_S),
    FT: lambda project, hosts: FtLauncher(project, hosts, TUNED_TIMEOUT_S),
}
_SHARED_NODE = "node1"
_STARTS_ON_A_BAD_CARD = 3
_APART_S = 12
"""Between the faults that contenders wait out side by side, so that they do not start ranks at once."""
_PATIENCE_BEYOND_TIMEOUT_S = 150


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
        job.train(fault.after_steps)
        with nullcontext() if fault.kind in WAITS else self._cores:
            ranks = job.train(2)
            victim, hosts = ranks[fault.rank], [stamp.host for stamp in ranks]
            if fault.kind in (CARD, NODE) and victim.host == _SHARED_NODE:  # ft_launcher's ranks can change places
                victim = ranks[0]
            job.blame(hosts)
            with self._cores if fault.kind in WAITS else nullcontext():
                began = time.monotonic()
                job.strike(fault, victim)
                time.sleep(_APART_S * (fault.kind in WAITS))
            patience = (NCCL_TIMEOUT_S if self.name == DEFAULT else TUNED_TIMEOUT_S) + _PATIENCE_BEYOND_TIMEOUT_S
            gap = job.gap(began, patience, _STARTS_ON_A_BAD_CARD)
            self.met.append(Met(fault.kind, gap and gap[1], verdict(job.blame(hosts), fault, victim)))
            print(f"{time.strftime('%T')} {self.name}: {fault.way}: {self.met[-1]}", file=sys.stderr)
            if not gap:
                job.stop()
                self._is_up = False
        job.mend(fault, victim)

    def _has_been_beaten_by(self, kind: str) -> bool:
        """With nowhere to go, the next of that kind would end in the same way."""
        return not self._job.has_spare and [met.seconds for met in self.met if met.kind == kind] == [None]

    def run(self, faults: list[Fault]) -> None:
        if self.name != DEFAULT:  # the timeout plays no part in these, and its ten minutes should start now
            try:
                for fault in faults:
                    if fault.kind not in WAITS and not self._has_been_beaten_by(fault.kind):
                        self._meet(fault)
                if faults[-1].kind in WAITS:
                    self._get_ready()
            finally:
                self._all_waiting.wait()
        for fault in faults:
            if fault.kind in WAITS:
                self._meet(fault)
        self.has_finished = True

    def stop(self) -> None:
        """This also powers on every node, so it must wait for the other lanes."""
        self._job.stop()


def _lanes(bed: Bed, folder: Path, contenders: list[str]) -> Iterator[Lane]:
    cores, all_waiting = threading.Lock(), threading.Barrier(len(set(contenders) - {DEFAULT}) or 1)
    for number, name in enumerate(contenders, 1):
        project = Project(folder / name, bed.host("login"), bed)
        job = CONTENDERS[name](project, [_SHARED_NODE, f"node{2 * number}", f"node{2 * number + 1}"])
        yield Lane(name, job, cores, all_waiting)


def measure(bed: Bed, folder: Path, faults: dict[str, list[Fault]]) -> tuple[dict[str, list[Met]], bool]:
    """And whether all met their whole trace. One whose lane breaks keeps what was measured until then."""
    lanes = list(_lanes(bed, folder, list(faults)))
    threads = [threading.Thread(target=lane.run, args=[faults[lane.name]], daemon=True) for lane in lanes]
    try:
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    finally:
        for lane in lanes:
            lane.stop()
    return {lane.name: lane.met for lane in lanes}, all(lane.has_finished for lane in lanes)
