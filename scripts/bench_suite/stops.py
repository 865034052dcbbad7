"""Every contender meets a crash, a time limit and a pre-emption under Slurm, each on a node of its own."""

import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import NamedTuple

from support import Bed, Project, wait_until
from support.paths import provide
from support.slurm import slurm

from bench_suite import stops_tables as tables
from bench_suite.stops_tables import CRASH, DOWN, LIMIT, PREEMPTION, SAVE_SECONDS, STEP_SECONDS, Lost
from bench_suite.workspace import HERE

NODES = 5
_LIMIT_SECONDS, _PATIENCE_SECONDS = 60, 180
_STEPS_BEFORE = {CRASH: 50, PREEMPTION: 110, DOWN: 15}
# About the mean time that the trace leaves for training between two stops.
_BEST_STEPS = round(tables.best_interval(SAVE_SECONDS, 20) / STEP_SECONDS)


class Stamp(NamedTuple):
    step: int
    time: float
    born: float


class Lane(ABC):
    """One contender's run. Only whoever has `cores` may start ranks; the others wait in the queue, holding no GPU."""

    def __init__(self, project: Project, node: str, script: str, stops: list[str]) -> None:
        self.project, self.node, self.script, self._stops = project, node, script, stops
        project.copy(HERE / "stopped_trainers")
        self._stamps = project.write(project.root / "meeting/stamps")
        project.env |= {"PATH": f"{provide('torch')}/bin:{project.env['PATH']}", "OMP_NUM_THREADS": "1"}
        project.env |= {"BENCH_DIR": str(self._stamps.parent), "BENCH_STEP_SECONDS": str(STEP_SECONDS)}
        project.env |= {"BENCH_SAVE_SECONDS": str(SAVE_SECONDS)}
        self.held_seconds, self.held_since = 0.0, 0.0
        self.is_over = False

    @abstractmethod
    def submit(self) -> None: ...

    @abstractmethod
    def meet_limit(self) -> None: ...

    def _lines(self, what: str) -> list[list[str]]:
        return [line.split()[1:] for line in self._stamps.read_text().split("\n")[:-1] if line.startswith(what)]

    def _starts(self) -> list[list[Stamp]]:
        stamps = [Stamp(int(step), float(at), float(born)) for step, at, born in self._lines("step")]
        return [[each for each in stamps if each.born == born] for born in sorted({each.born for each in stamps})]

    def _train(self, start: int, steps: int) -> None:
        def has_come() -> bool:
            assert not self.is_over, "the bench has ended"
            last = self.project.events()[-1:] if not self.held_since and self.project.run_dirs() else []
            assert not (last and last[0]["event"] == "closed"), f"{self.script} has ended. Is the machine idle?"
            return sum(map(len, self._starts()[start:])) >= steps

        wait_until(has_come, f"{steps} steps of start {start} in {self.project.dir}", _PATIENCE_SECONDS)

    def _set_node(self, *words: str) -> None:
        slurm(self.project, "scontrol", "update", f"NodeName={self.node}", *words)

    def _await_leaving(self) -> None:
        wait_until(lambda: self.is_over or not self.held_since, f"{self.node} to be free", _PATIENCE_SECONDS)

    def run(self, cores: threading.Lock) -> Lost:
        project, start = self.project, 0
        with cores:
            self.submit()
            self._train(start, 1)
            if CRASH in self._stops:
                self._train(start, _STEPS_BEFORE[CRASH])
                project.write(self._stamps.with_name("crash"))
                self._train(start := start + 1, 1)
        self._set_node("State=DRAIN", "Reason=bench")
        self.meet_limit()
        self._await_leaving()
        with cores:
            self._set_node("State=RESUME")
            self._train(start := start + 1, 1)
        self._train(start, _STEPS_BEFORE[PREEMPTION])
        urgent = slurm(
            project, "sbatch", "--parsable", "-purgent", f"-w{self.node}", "--gres=gpu:8", "--wrap=sleep 999"
        )
        self._await_leaving()
        with cores:
            slurm(project, "scancel", urgent)
            self._train(start := start + 1, 1)
            held, starts, saves = self.held_seconds, self._starts(), len(self._lines("save"))
        if DOWN in self._stops:
            self._train(start, _STEPS_BEFORE[DOWN])
            project.ok("down")
            with cores:
                project.ok("up", "train", "--resume", "-d")
                self._train(start + 1, 1)
        twice = [earlier[-1].step + 1 - later[0].step for earlier, later in pairwise(self._starts())]
        pace = median(b.time - a.time for each in starts for a, b in pairwise(each))
        return Lost(dict(zip(self._stops, twice, strict=True)), held, starts[-1][-1].step, pace, saves)


class Ours(Lane):
    def submit(self) -> None:
        settings = {"time": "1", "requeue": True, "options": [f"--nodelist={self.node}"]}
        self.project.add_run("train", gpus=1, launcher="torchrun", command=self.script, retries=3, slurm=settings)
        self.project.ok("up", "train", "-d")

    def meet_limit(self) -> None:
        """It sees to that by itself."""


class Peer(Lane):
    """torchrun restarts it after a crash. It is requeued at the very second of its limit, and so loses none of it."""

    def submit(self) -> None:
        line = f"exec torchrun --standalone --max-restarts=3 {self.script} --resume_newest"
        self._job = slurm(self.project, "sbatch", "--parsable", f"-w{self.node}", "--gres=gpu:1", f"--wrap={line}")

    def meet_limit(self) -> None:
        time.sleep(max(0, self.held_since + _LIMIT_SECONDS - time.monotonic()))
        slurm(self.project, "scontrol", "requeue", self._job)


def _count_held_time(bed: Bed, lanes: list[Lane], over: threading.Event) -> None:
    last = time.monotonic()
    while not over.wait(0.25):
        held = bed.host("login").output("squeue", "-h", "-p", "main", "-t", "RUNNING,COMPLETING", "-o", "%N").split()
        now = time.monotonic()
        for lane in lanes:
            lane.held_since = (lane.held_since or now) if lane.node in held else 0
            lane.held_seconds += now - last if lane.held_since else 0
        last = now


def measure(bed: Bed, folder: Path) -> tuple[dict[str, Lost], bool]:
    """And whether all met every stop. One whose lane breaks is left out."""
    trace, planned = [CRASH, LIMIT, PREEMPTION], [LIMIT, PREEMPTION, DOWN]
    contenders = {
        tables.OURS: (Ours, "with_hf.py", [*trace, DOWN]),
        tables.DEFAULT: (Peer, "with_hf.py", trace),
        f"torchrun, saving every {_BEST_STEPS} steps": (Peer, f"with_hf.py --save_steps={_BEST_STEPS}", trace),
        "containerrun, Lightning": (Ours, "with_lightning.py", planned),
        "containerrun, a plain loop": (Ours, "with_loop.py", planned),
    }
    lanes = {
        name: kind(Project(folder / str(number), bed.host("login"), bed), f"node{number}", script, stops)
        for number, (name, (kind, script, stops)) in enumerate(contenders.items(), 1)
    }
    cores, over = threading.Lock(), threading.Event()
    threading.Thread(target=_count_held_time, args=[bed, list(lanes.values()), over], daemon=True).start()

    def run(name: str) -> Lost | None:
        try:
            lost = lanes[name].run(cores)
            print(f"{time.strftime('%T')} {name}: {lost}", file=sys.stderr)
            return lost
        except Exception:
            traceback.print_exc()
            return None
        finally:
            bed.host("login").run("scancel", f"--nodelist={lanes[name].node}")

    pool = ThreadPoolExecutor(len(lanes))
    try:
        results = {name: lost for name, lost in zip(lanes, pool.map(run, lanes), strict=True) if lost}
        return results, len(results) == len(lanes)
    finally:
        over.set()
        pool.shutdown(wait=False)
        for lane in lanes.values():
            lane.is_over = True
            lane.project.close()
