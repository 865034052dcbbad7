"""The fold of a run's events into what is known about it. Events that it does not know are passed over."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from msgspec.structs import replace

from containerrun.plan.model import Plan
from containerrun.record import events as event_log
from containerrun.record.events import Event
from containerrun.record.layout import BUILD, RunDir
from containerrun.record.processes import ProcessId


class Failure(NamedTuple):
    kind: str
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

    @classmethod
    def load(cls, stored: dict[str, Any] | None) -> "Failure | None":
        return cls(**{name: stored[name] for name in cls._fields if name in stored}) if stored else None


class Outcome(NamedTuple):
    state: str
    failure: Failure | None = None


SUCCEEDED, STOPPED = Outcome("succeeded"), Outcome("stopped")


@dataclass
class History:
    events: list[Event]
    started_at: str | None = None
    phase: str = "running"
    """queued, building or running, until there is an outcome."""
    driver: ProcessId | None = None
    slurm_job: str | None = None
    """The batch job that we submitted, and that runs the driver."""
    attempt: int = 0
    stage: str | None = None
    stages: dict[str, Event] = field(default_factory=dict)
    """The latest start of each stage."""
    finished: set[str] = field(default_factory=set)
    active: set[str] = field(default_factory=set)
    """The stages of this attempt that have not ended."""
    tasks: list[Event] = field(default_factory=list)
    ranks_started: bool = False
    unreachable: set[int] = field(default_factory=set)
    images: dict[str, Event] = field(default_factory=dict)
    gpus: dict[int, list[str]] = field(default_factory=dict)
    train_tokens: int | None = None
    checkpoint: Event | None = None
    progress: dict[str, Any] | None = None
    verdict: Outcome | None = None
    """How this attempt ended, which is known before the run has been torn down or retried."""
    outcome: Outcome | None = None
    ended_at: str | None = None
    promoted: bool = False
    hook_started: bool = False
    closed: bool = False

    def of_kind(self, *kinds: str) -> list[Event]:
        return [event for event in self.events if event["event"] in kinds]


def _outcome(event: Event) -> Outcome:
    return Outcome(event["state"], Failure.load(event.get("failure")))


def _apply(history: History, event: Event) -> None:
    match event["event"]:
        case "created" | "resumed":
            history.started_at = history.started_at or event["time"]
            history.driver, history.phase = ProcessId.load(event["process"]), event["phase"]
            history.outcome = history.verdict = history.ended_at = history.slurm_job = None
            history.closed = history.hook_started = history.ranks_started = False
            history.tasks, history.active, history.unreachable = [], set(), set()
        case "submitted" | "requeued":
            history.slurm_job, history.driver, history.phase, history.verdict = event["job"], None, "queued", None
        case "driver":
            history.driver = ProcessId.load(event["process"])
        case "attempt":
            history.attempt, history.phase, history.verdict = event["number"], event["phase"], None
            history.tasks, history.active, history.unreachable = [], set(), set()
        case "image":
            history.images[event["name"]] = event
        case "gpus":
            history.gpus[event["node"]] = event["uuids"]
        case "data":
            history.train_tokens = event["train_tokens"]
        case "stage_started":
            history.stages[event["stage"]] = event
            history.active.add(event["stage"])
            history.phase = "building" if event["stage"] == BUILD else "running"
            history.stage = history.stage if event["stage"] == BUILD else event["stage"]
        case "job_started":
            history.tasks.append(event)
        case "ranks_started":
            history.ranks_started = True
        case "stage_ended":
            history.active.discard(event["stage"])
            history.finished |= {event["stage"]} if event["succeeded"] else set()
            history.progress = event.get("progress") or history.progress
        case "checkpoint":
            history.checkpoint = event
        case "unreachable":
            history.unreachable.add(event["node"])
        case "reachable":
            history.unreachable.discard(event["node"])
        case "attempt_ended":
            history.verdict = _outcome(event)
        case "promoted":
            history.promoted = True
        case "ended":
            history.outcome, history.ended_at = _outcome(event), event.get("at") or event["time"]
            history.progress = event.get("progress") or history.progress
        case "hook_started":
            history.hook_started = True
        case "closed":
            history.closed = True


def fold(events: list[Event]) -> History:
    history = History(events)
    for event in events:
        _apply(history, event)
    return history


def effective_plan(run: RunDir, history: History) -> Plan:
    """The plan, with what its stages have found out since: the size of the data, and their checkpoints."""
    last = {event["stage"]: event["path"] for event in history.of_kind("checkpoint")}
    data = next(reversed(history.of_kind("data")), {})
    return replace(
        run.plan,
        pinned_suffixes=data.get("pinned_suffixes", run.plan.pinned_suffixes),
        train_tokens=run.plan.train_tokens if history.train_tokens is None else history.train_tokens,
        stage_checkpoints={stage: last.get(stage, "") for stage in history.finished},
    )


def read_history(run: RunDir) -> History:
    return fold(event_log.read(run))
