"""Reads the journal in which supervise.sh notes the starts and exits on one node."""

import math
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from containerrun.record.layout import RunDir, TaskFolder, text_of

LAUNCHER = "launcher"
RUN_TIMEOUT, STAGE_TIMEOUT = "timeout", "stage-timeout"
LONGEST_SAVE_SECONDS = 600
"""How long a supervisor holds back its signals for a save."""


class Exit(NamedTuple):
    who: str
    """A global rank, or the launcher."""
    code: int | None
    after_term: bool
    after_kill: bool


@dataclass
class Journal:
    ready: bool = False
    done: bool = False
    signalled: bool = False
    serving: bool = False
    unready: int = 0
    """The exit code of a service's `ready`, when that last failed."""
    stopping: str = ""
    """Why the supervisor stopped its ranks: failure, request, signal, lease, launcher, supervisor, service, a limit."""
    stopped_at: float = math.inf
    started: list[str] = field(default_factory=list)
    exits: list[Exit] = field(default_factory=list)
    out_of_memory: set[str] = field(default_factory=set)
    rescued: list[str] = field(default_factory=list)
    lost: list[str] = field(default_factory=list)
    containers: list[str] = field(default_factory=list)
    """Those that the ranks started and left running, which the supervisor stopped."""
    saving: str = ""
    """The file for whose sake the stop is waiting."""
    awaiting: str = ""
    """The command that the ranks have left running, and that is waited for."""
    left: tuple[str, str] | None = None
    """A rank that exited 0, and the command to which it left its work."""

    @property
    def succeeded(self) -> bool:
        return self.done and self.ready and not self.stopping and all(end.code == 0 for end in self.exits)


def read_journal(task: TaskFolder) -> Journal:
    journal, killing = Journal(), False
    for line in text_of(task.journal).split("\n")[:-1]:
        match line.split():
            case ["ready" | "done" | "signalled" | "serving" as fact]:
                setattr(journal, fact, True)
            case ["unready", code] if code.isdecimal():
                journal.unready = int(code)
            case ["start", who, _]:
                journal.started.append(who)
            case ["exit", who, code]:
                journal.exits.append(
                    Exit(who, int(code) if code.isdecimal() else None, bool(journal.stopping), killing)
                )
            case ["oom", who]:
                journal.out_of_memory.add(who)
            case ["stopping", why]:
                journal.stopping = why
            case ["at", moment]:
                # busybox's date may not know %N.
                seconds, _, fraction = moment.partition(".")
                journal.stopped_at = float(
                    moment if fraction.isdecimal() else seconds if seconds.isdecimal() else "inf"
                )
            case ["rescued" | "lost" as fate, *_]:
                getattr(journal, fate).append(line.partition(" ")[2])
            case ["container", name]:
                journal.containers.append(name)
            case ["killing"]:
                killing, journal.saving = True, ""
            case ["saving" | "saved", *words]:
                journal.saving = " ".join(words)
            case ["awaiting", _, *words]:
                journal.awaiting = " ".join(words)
            case ["left", who, *words]:
                journal.left = who, " ".join(words)
    return journal


class StopDeadline:
    """Tells when stopped tasks should have ended. It is put off while one of them waits for a save."""

    def __init__(self, seconds: float) -> None:
        self._seconds, self._at = seconds, time.monotonic() + seconds
        self._latest = self._at + LONGEST_SAVE_SECONDS

    def has_passed(self, journals: Iterable[Journal]) -> bool:
        if any(journal.saving and not journal.done for journal in journals):
            self._at = min(self._latest, time.monotonic() + self._seconds)
        return time.monotonic() > self._at


def read_journals(run: RunDir, attempt: int, stage: str) -> dict[int, Journal]:
    """Read the journal of each of the stage's nodes."""
    return {node: read_journal(run.task(attempt, stage, node)) for node in run.plan.nodes_of(run.plan.stage(stage))}
