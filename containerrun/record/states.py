"""Defines a run's states, and the ways in which it can end."""

from enum import Enum
from typing import NamedTuple

from msgspec import Struct


class State(str, Enum):
    QUEUED = "queued"
    """It waits for cards, a cluster or another run."""
    BUILDING = "building"
    """Its build is running."""
    RUNNING = "running"
    """Its stages are running."""
    UNREACHABLE = "unreachable"
    """A node or the cluster does not answer. The ranks may still be training."""
    SUCCEEDED = "succeeded"
    """Every process exited 0, or hung with its work done."""
    FAILED = "failed"
    """`failure` says why."""
    STOPPED = "stopped"
    """It was ended by `down`, Ctrl-C, SIGTERM, `docker stop`, `scancel` or its sweep."""
    LOST = "lost"
    """It has no outcome and nothing of it is alive, as after a reboot."""
    REQUEUED = "requeued"
    """Only of an attempt: the run is then queued."""

    def __str__(self) -> str:
        return self.value

    @property
    def is_live(self) -> bool:
        return self in (State.QUEUED, State.BUILDING, State.RUNNING, State.UNREACHABLE)


class Failure(Struct, frozen=True):
    kind: str
    """How it ended. messages.md in the reference lists the kinds and the causes."""
    message: str
    stage: str | None = None
    node: int | None = None
    rank: int | None = None
    exit_code: int | None = None
    signal: str | None = None
    hint: str | None = None
    cause: str | None = None
    """The name of the known error that gave the hint."""
    log: str | None = None
    """The log that shows it, relative to the run directory."""
    where: str | None = None
    """After a hang, the `file:line` of `rank`, which the others waited for."""
    gpu: str | None = None
    """The UUID of the card that failed."""


class Outcome(NamedTuple):
    state: State
    failure: Failure | None = None


SUCCEEDED, STOPPED, LOST = Outcome(State.SUCCEEDED), Outcome(State.STOPPED), Outcome(State.LOST)


def failed(failure: Failure) -> Outcome:
    return Outcome(State.FAILED, failure)
