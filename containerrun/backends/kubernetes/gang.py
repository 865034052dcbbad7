"""Holds the files through which a Job's pods, its driver and the user's commands know of each other.

All are made before the Job is, and are rewritten in place, since NFS may hide a new or renamed file for a minute.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

import msgspec

from containerrun.gpu.cards import Gpu
from containerrun.record import heartbeat
from containerrun.record.layout import RunDir, text_of

SILENCE_SECONDS = 8
FINISHED = "finished"
"""In `end`, where nothing went wrong with the Job itself."""


class Member(msgspec.Struct):
    """What a pod says of itself, several times a second."""

    pod: str = ""
    """Its uid. A pod that replaces it has the same index and host name."""
    time: float = 0
    host: str = ""
    address: str = ""
    ready: bool = False
    """Whether the user's containers have started."""
    gpus: list[Gpu] = []
    running: list[str] = []
    ended: list[str] = []
    evicted: bool = False
    killed: bool = False
    """Whether one of the user's containers has died."""
    gone: bool = False
    all_placed: bool = False
    """Only pod 0 says this and the next, so that each other pod reads one file and not all."""
    driving: bool = False

    @property
    def seems_alive(self) -> bool:
        """A hint, which is wrong where clocks differ."""
        return not self.gone and abs(time.time() - self.time) < 2 * SILENCE_SECONDS

    @property
    def is_leaving(self) -> bool:
        return self.evicted or self.killed or self.gone


class PodFiles:
    def __init__(self, folder: Path, node: int) -> None:
        self.state, self.orders = folder / f"{node}.state", folder / f"{node}.orders"
        self.claim = folder / f"{node}.claim"
        """The newest pod of this index, to which any other must give way."""
        self.owner = folder / f"{node}.owner"
        """The one pod of this index that may write."""
        self.waits = folder / f"{node}.waits"
        """How many pods of this index, in a row, have waited for the others in vain."""

    def read(self) -> Member | None:
        """None if it is empty, or is being written."""
        with suppress(msgspec.DecodeError, UnicodeError):
            return msgspec.json.decode(text_of(self.state).partition("\n")[0], type=Member)
        return None

    def publish(self, member: Member) -> None:
        member.time = time.time()
        heartbeat.write(self.state, os.fsdecode(msgspec.json.encode(member)))

    def order(self, pod: str, *words: object) -> None:
        with self.orders.open("a") as file:
            print(pod, *words, file=file)

    def is_fenced(self, pod: str) -> bool:
        """Tell whether another pod has taken this one's place. A file that cannot be read says nothing."""
        return heartbeat.read(self.owner).text not in ("", pod)


class JobFolder:
    def __init__(self, run: RunDir, job: str) -> None:
        self.job, self.path = job, run.private / "kubernetes" / job
        self.agent, self.manifest = self.path / "agent.sh", self.path / "manifest.json"
        self.end = self.path / "end"
        """Once it says anything, every pod leaves for good. It is FINISHED, or why the run could not go on."""
        self.removed = self.path / "removed"
        """Made once the Job has been deleted, so that later commands need not ask the cluster."""
        self.failure = self.path / "failure.json"
        """Why its pods could not start, as the cluster told it before the Job was deleted."""
        self.nodes = [PodFiles(self.path, node) for node in range(run.plan.config.nodes)]

    def make(self) -> None:
        self.path.mkdir(parents=True)
        self.agent.write_bytes(Path(__file__).with_name("agent.sh").read_bytes())
        for file in (self.end, *(file for node in self.nodes for file in vars(node).values())):
            file.touch()

    def members(self) -> list[Member]:
        return [node.read() or node.read() or Member() for node in self.nodes]


class Peer:
    """Another pod, watched over time: only a change in its file proves that it lives."""

    def __init__(self, files: PodFiles) -> None:
        self.files, self.member = files, Member()
        self.beats = 0
        self._silence = heartbeat.Silence()
        self.look()

    def look(self) -> Member:
        if member := self.files.read():
            self.beats += bool(self.member.pod) and member.time != self.member.time
            self.member = member
        self._silence.look(self.member.time)
        return self.member

    @property
    def silent_seconds(self) -> float:
        return self._silence.seconds

    @property
    def is_there(self) -> bool:
        return self.beats > 0 and self.silent_seconds <= SILENCE_SECONDS and not self.member.gone
