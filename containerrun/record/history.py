"""Sums up a run's events into a `History`: what is known about the run now."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from msgspec.structs import replace

from containerrun.plan.model import Plan
from containerrun.record import event_log
from containerrun.record import events as kinds
from containerrun.record.events import Event
from containerrun.record.layout import RunDir
from containerrun.record.processes import ProcessId
from containerrun.record.states import Outcome, State

E = TypeVar("E", bound=Event)


class AttemptRecord(NamedTuple):
    started: kinds.AttemptStarted
    later: list[Event]
    """What happened until the next attempt, driver or submission."""


@dataclass
class History:
    events: list[Event]
    started_at: str | None = None
    phase: State = State.RUNNING
    """Queued, building or running, until there is an outcome."""
    driver: ProcessId | None = None
    slurm_job: str | None = None
    """The batch job that we submitted, and that runs the driver."""
    waiting: kinds.Queued | None = None
    """Until it leaves our own queue for a driver. It stays if the run ends there."""
    trial: kinds.Trial | None = None
    """Unless it has since been resumed by hand, which takes it out of its sweep's rules."""
    called_off: kinds.CalledOff | None = None
    attempt: int = 0
    stage: str | None = None
    """The last to start, other than the build."""
    stages: dict[str, kinds.StageStarted] = field(default_factory=dict)
    """The latest start of each stage."""
    finished: set[str] = field(default_factory=set)
    active: set[str] = field(default_factory=set)
    """The stages of this attempt that have not ended."""
    tasks: dict[tuple[str, int], kinds.TaskStarted] = field(default_factory=dict)
    """This attempt's, by stage and node."""
    ranks_started: bool = False
    unreachable: set[int] = field(default_factory=set)
    images: dict[str, kinds.ImageUsed] = field(default_factory=dict)
    gpus: dict[int, kinds.GpusTaken] = field(default_factory=dict)
    data: kinds.DataRead | None = None
    checkpoint: kinds.CheckpointSaved | None = None
    progress: dict[str, Any] | None = None
    verdict: Outcome | None = None
    """How this attempt ended, which is known before the run has been torn down or retried."""
    outcome: Outcome | None = None
    ended_at: str | None = None
    promoted: bool = False
    passed_over: str = ""
    """Why its success was not promoted."""
    hook_started: bool = False
    closed: bool = False

    @property
    def is_undecided(self) -> bool:
        """Whether it is a trial that has yet to choose its values."""
        return bool(not self.attempt and (trial := self.last(kinds.Trial)) and trial.question)

    def since_headway(self) -> list[Event]:
        """List the events since the run last got further: a new checkpoint, a finished stage, or a resume."""
        for index in reversed(range(len(self.events))):
            match self.events[index]:
                case kinds.Resumed() | kinds.CheckpointSaved(further=True) | kinds.StageEnded(succeeded=True):
                    return self.events[index + 1 :]
        return self.events

    def of_kind(self, kind: type[E]) -> list[E]:
        return [event for event in self.events if isinstance(event, kind)]

    def last(self, kind: type[E]) -> E | None:
        return next((event for event in reversed(self.events) if isinstance(event, kind)), None)

    def since(self, kind: type[Event]) -> list[Event]:
        """Return the events after the last of that kind."""
        last = max((number for number, event in enumerate(self.events) if isinstance(event, kind)), default=-1)
        return self.events[last + 1 :]

    @property
    def evaluations(self) -> list[kinds.Evaluated]:
        """What `on_checkpoint` stages have measured, oldest first."""
        return self.of_kind(kinds.Evaluated)

    @property
    def attempts(self) -> list[AttemptRecord]:
        found: list[AttemptRecord] = []
        later: list[Event] = []
        for event in self.events:
            is_new_driver = isinstance(event, kinds.DriverStarted) and not event.adopted
            if is_new_driver or isinstance(event, kinds.AttemptStarted | kinds.Opened | kinds.Submitted):
                later = []
            else:
                later.append(event)
            if isinstance(event, kinds.AttemptStarted):
                found.append(AttemptRecord(event, later))
        return found


_last_read = History([])


def _apply(history: History, event: Event) -> None:
    match event:
        case kinds.Opened():
            history.started_at = history.started_at or event.time
            history.driver, history.phase = event.process, event.phase
            history.outcome = history.verdict = history.ended_at = history.slurm_job = history.waiting = None
            history.trial = history.called_off = None
            history.passed_over = ""
            history.closed = history.hook_started = history.ranks_started = False
            history.tasks, history.active, history.unreachable = {}, set(), set()
        case kinds.Submitted() | kinds.Requeued():
            history.slurm_job, history.driver, history.phase, history.verdict = event.job, None, State.QUEUED, None
        case kinds.Queued():
            history.waiting, history.phase = event, State.QUEUED
            history.driver = None if event.entry else event.process
        case kinds.Trial():
            history.trial = event
        case kinds.CalledOff():
            history.called_off = event
        case kinds.DriverStarted():
            history.driver, history.waiting = event.process, None
        case kinds.AttemptStarted():
            history.attempt, history.phase, history.verdict = event.number, event.phase, None
            history.tasks, history.active, history.unreachable = {}, set(), set()
        case kinds.ImageUsed():
            history.images[event.name] = event
        case kinds.GpusTaken():
            history.gpus[event.node] = event
        case kinds.StagesReset():
            history.finished = history.finished - set(event.again) | set(event.skipped)
            history.data = None if event.rereads_data else history.data
        case kinds.DataRead():
            history.data = event
        case kinds.StageStarted():
            history.stages[event.stage] = event
            history.active.add(event.stage)
            history.phase = State.BUILDING if event.is_build else State.RUNNING
            history.stage = history.stage if event.is_build or event.evaluates else event.stage
        case kinds.TaskStarted():
            history.tasks[event.stage, event.node] = event
        case kinds.RanksStarted():
            history.ranks_started = True
        case kinds.StageEnded():
            history.active.discard(event.stage)
            history.finished |= {event.stage} if event.succeeded else set()
            history.progress = event.snapshot or history.progress
        case kinds.CheckpointSaved():
            history.checkpoint = event
        case kinds.NodeUnreachable():
            history.unreachable.add(event.node)
        case kinds.NodeReachable():
            history.unreachable.discard(event.node)
        case kinds.AttemptEnded():
            history.verdict = event.outcome
        case kinds.Promoted():
            history.promoted, history.passed_over = True, ""
        case kinds.NotPromoted():
            history.promoted, history.passed_over = False, event.reason
        case kinds.RunEnded():
            history.outcome, history.ended_at = event.outcome, event.at or event.time
            history.progress = event.progress or history.progress
        case kinds.HookStarted():
            history.hook_started = True
        case kinds.Closed():
            history.closed = True


def _copied(history: History) -> History:
    own: dict[str, Any] = {key: one.copy() for key, one in vars(history).items() if isinstance(one, list | dict | set)}
    return History(**vars(history) | own)


def fold(log: list[Event], start: History | None = None) -> History:
    """Sum up the events. `start` is the sum of the first of them, and is left as it is."""
    history = _copied(start) if start else History([])
    for event in log[len(history.events) :]:
        _apply(history, event)
    history.events = log
    return history


def read_history(run: RunDir) -> History:
    """A driver asks often, and gets the same event objects each time, so it sums up only the new ones."""
    global _last_read
    log, last = event_log.read(run), _last_read
    goes_on = 0 < len(last.events) <= len(log) and last.events[-1] is log[len(last.events) - 1]
    _last_read = last = fold(log, last if goes_on else None)
    return _copied(last)


def effective_plan(run: RunDir, history: History) -> Plan:
    """Return the plan with what its stages have found out since: the size of the data, and their checkpoints."""
    last = {event.stage: event.path for event in history.of_kind(kinds.CheckpointSaved)}
    plan = replace(run.plan, stage_checkpoints={stage: last.get(stage, "") for stage in history.finished})
    if (met := history.last(kinds.AfterMet)) and met.run_dir == plan.after:
        plan = replace(plan, after_checkpoint=met.checkpoint)
    plan = replace(plan, services={one.stage: (one.host, one.port) for one in history.of_kind(kinds.ServicePlaced)})
    data = history.data
    return replace(plan, train_tokens=data.train_tokens, pinned_suffixes=data.pinned_suffixes) if data else plan
