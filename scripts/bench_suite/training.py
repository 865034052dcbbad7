"""The real trainer under one launcher: starting it, giving it a fault, and seeing whether it comes back."""

import json
import os
import shutil
import signal
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from support import Project, wait_until
from support.paths import provide

from bench_suite.workspace import HERE

CARD, CRASH, NODE, HANG = "bad card", "crash", "lost node", "hang"
_START_PATIENCE_S = 120


class Fault(NamedTuple):
    kind: str
    way: str


class Stamp(NamedTuple):
    what: str
    time: float
    rank: int
    host: str
    card: int
    born: float
    """When the process began, before it imported torch."""


class Blame(NamedTuple):
    """`cards` is None for a launcher that names only nodes."""

    ranks: set[int]
    cards: set[int] | None = None


class Training(ABC):
    has_spare = False
    """Whether another node stands ready all the time."""

    def __init__(self, project: Project) -> None:
        self.project, self.folder = project, project.root / "meeting"
        project.copy(HERE / "trainer")
        project.env |= {"PATH": f"{provide('torch')}/bin:{project.env['PATH']}"}
        self.variables = {"BENCH_DIR": str(self.folder), "OMP_NUM_THREADS": "1"}
        self._stamps: list[Stamp] = []
        self._read = 0
        project.write(self.folder / "stamps")

    @abstractmethod
    def launch(self) -> None: ...

    @abstractmethod
    def has_ended(self) -> bool: ...

    @abstractmethod
    def output(self) -> str: ...

    @abstractmethod
    def blame(self, hosts: list[str]) -> Blame:
        """Whom the launcher has named since this was last asked. `hosts` are the ranks' at the time of the fault."""

    def refill(self) -> None:  # noqa: B027
        """Make a mended node the spare."""

    def stop(self) -> None:
        """End what it runs, and leave the nodes as they are: another contender may be waiting out a lost one."""
        while pids := self.project.processes():
            for pid in pids:
                with suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
        for order in self.folder.glob("order*"):
            order.unlink()

    def stamps(self, what: str = "step", since: float = 0) -> list[Stamp]:
        with (self.folder / "stamps").open() as file:
            file.seek(self._read)
            lines = file.read().split("\n")[:-1]
        for line in lines:
            kind, at, rank, host, card, born = line.split()
            self._stamps.append(Stamp(kind, float(at), int(rank), host, int(card), float(born)))
            self._read += len(line) + 1
        return [stamp for stamp in self._stamps if stamp.what == what and stamp.time > since]

    def train(self, steps: int) -> list[Stamp]:
        """Wait for so many more steps of one start, and return each rank's last."""
        since = time.monotonic()

        def latest() -> list[Stamp] | None:
            assert not self.has_ended(), f"it ended:\n{self.output()}"
            new = self.stamps(since=since)
            starts = [stamp.born for stamp in new if stamp.rank == 0]
            if starts and starts.count(starts[-1]) >= steps:
                return sorted({stamp.rank: stamp for stamp in new}.values(), key=lambda stamp: stamp.rank)
            return None

        return wait_until(latest, lambda: f"{steps} steps\n{self.output()}", _START_PATIENCE_S)

    def _put(self, file: Path, text: str) -> None:
        shutil.move(self.project.write(file.with_name("new"), text), file)

    def _set_card(self, victim: Stamp, state: str) -> None:
        self._put(self.project.bed.host(victim.host).path(f"/etc/testbed-gpu-state/{victim.card}"), f"{state}\n")

    def strike(self, fault: Fault, victim: Stamp) -> None:
        if fault.kind == CARD:
            self._set_card(victim, fault.way)
        elif fault.kind == NODE:
            self.project.bed.testbed("power-off", victim.host)
        else:
            self._put(self.folder / f"order{victim.rank}", fault.way)

    def mend(self, fault: Fault, victim: Stamp) -> None:
        if fault.kind == CARD:
            self._set_card(victim, "ok")
        elif fault.kind == NODE:
            self.project.bed.testbed("power-on", victim.host)

    def gap(self, since: float, patience: float, refusals: int) -> float:
        """Return the seconds from the last step to the new ranks' first, or infinity if the run does not come back."""

        def verdict() -> list[Stamp] | str | None:
            if new := [stamp for stamp in self.stamps(since=since) if stamp.born > since and stamp.rank == 0]:
                return new
            refused = sum(stamp.born > since for stamp in self.stamps("refused", since))
            return "never" if self.has_ended() or refused >= refusals or time.monotonic() > since + patience else None

        if (new := wait_until(verdict, timeout_s=2 * patience)) == "never":
            return inf
        last = max(stamp.time for stamp in self.stamps() if stamp.born < since and stamp.rank == 0)
        return new[0].time - last


class Ours(Training):
    """It runs on the host, as the peers do. `env` is how the ranks find torch and the bench."""

    has_spare = True

    def __init__(self, project: Project, hosts: list[str]) -> None:
        super().__init__(project)
        self.keys = {
            "runtime": "host",
            "gpus": 1,
            "launcher": "torchrun",
            "command": "train.py --out .",
            "hosts": hosts[:2],
            "spare_hosts": hosts[2:],
            "retries": 2,
            "resumes_itself": True,
            "env": self.variables | {"PATH": project.env["PATH"]},
        }
        self._blamed = 0

    def launch(self) -> None:
        self.project.config("")
        self.project.add_run("train", **self.keys)
        self.project.ok("up", "train", "-d")
        self._events, self._blamed = self.project.run_dirs()[-1] / "events.jsonl", 0

    def _recorded(self, kind: str) -> list[dict[str, Any]]:
        return self.project.events(kind, self._events.parent)

    def has_ended(self) -> bool:
        return bool(self._recorded("ended"))

    def output(self) -> str:
        return json.dumps(self._recorded("attempt_ended")[-1:]) + self.project.log()[-2000:]

    def blame(self, hosts: list[str]) -> Blame:
        retried = [event["failure"] for event in self._recorded("attempt_ended") if "retry_in" in event]
        failures, self._blamed = retried[self._blamed :], len(retried)
        ranks = {failure.get(key) for failure in failures for key in ("rank", "node")}  # a node has one rank
        return Blame(ranks - {None}, {int(failure["gpu"][-1]) for failure in failures if failure.get("gpu")})


def verdict(blame: Blame, fault: Fault, victim: Stamp) -> str:
    cards = {victim.card} if fault.kind == CARD else set()
    if (blame.cards or set()) - cards or (blame.ranks and victim.rank not in blame.ranks):
        return "a wrong rank"
    if len(blame.ranks) > 1:
        return "both ranks"
    if cards and not blame.cards:
        return "its node" if blame.ranks else "nobody"
    return {CARD: "the card", NODE: "the node"}.get(fault.kind, "the rank") if blame.ranks or blame.cards else "nobody"
