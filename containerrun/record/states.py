"""Defines a run's states, and the ways in which it can end."""

from enum import Enum
from typing import NamedTuple

from msgspec import Struct


class State(str, Enum):
    QUEUED = "queued"
    BUILDING = "building"
    RUNNING = "running"
    UNREACHABLE = "unreachable"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    STOPPED = "stopped"
    LOST = "lost"
    REQUEUED = "requeued"
    """Only of an attempt: the run is then queued."""

    def __str__(self) -> str:
        return self.value

    @property
    def is_live(self) -> bool:
        return self in (State.QUEUED, State.BUILDING, State.RUNNING, State.UNREACHABLE)


class Failure(Struct, frozen=True):
    kind: str
    """One of those in docs/run-directory.md, or one that a later release has added."""
    message: str
    stage: str | None = None
    node: int | None = None
    rank: int | None = None
    exit_code: int | None = None
    signal: str | None = None
    hint: str | None = None
    cause: str | None = None
    """The name of the signature that gave the hint."""
    log: str | None = None
    """The log that shows it, relative to the run directory."""
    where: str | None = None
    """After a hang: the `file:line` of the rank that the others waited for."""
    gpu: str | None = None
    """The UUID of the card that failed."""


class Outcome(NamedTuple):
    state: State
    failure: Failure | None = None


SUCCEEDED, STOPPED, LOST = Outcome(State.SUCCEEDED), Outcome(State.STOPPED), Outcome(State.LOST)


def failed(failure: Failure) -> Outcome:
    return Outcome(State.FAILED, failure)
