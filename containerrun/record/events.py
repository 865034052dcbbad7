"""Defines the kinds of event in a run's record. Their tags, fields and order of fields are the stored format.

A field that has a default is stored only when it differs, so a new field needs one.
"""

from datetime import datetime
from typing import Any

from msgspec import UNSET, Struct, UnsetType

from containerrun.config.schema import BUILD
from containerrun.record.processes import ProcessId
from containerrun.record.states import Failure, Outcome, State

KINDS: dict[str, type["Event"]] = {}


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def seconds_of(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


class Event(Struct, kw_only=True, omit_defaults=True, tag_field="event"):
    time: str = ""
    """Set when it is appended."""

    @property
    def seconds(self) -> float:
        return seconds_of(self.time)


class Unknown(Event):
    """Stands for an event that a later release wrote."""


# The run


class Opened(Event):
    """The run has been started or resumed. Until there is a driver, `process` is what keeps the run live."""

    process: ProcessId
    phase: State


class Created(Opened, tag="created"):
    pass


class Resumed(Opened, tag="resumed"):
    pass


class Queued(Event, tag="queued"):
    """The run waits for its turn. `process` is its waiter."""

    gpus: list[int | str] | int | str
    gpu_pool: list[int | str]
    needs: list[tuple[list[str], int]]
    """For each node, the UUIDs that it may use and how many it needs."""
    share: bool = False
    group: str = ""
    parallel: int = 0
    """If not 0, only so many runs of the `group` go on at a time."""
    process: ProcessId | None = None
    entry: str = ""
    """The file that holds its place while a shared waiter looks after it."""


class Changed(Event, tag="changed"):
    """A resume has changed a setting or, with the key `code`, the code."""

    key: str
    before: Any
    after: Any


class StagesReset(Event, tag="stages_reset"):
    again: list[str]
    """They had finished, and are to run again."""
    skipped: list[str]
    rereads_data: bool = False


class CodeDiffers(Event, tag="code_differs"):
    """This attempt's files are not the recorded ones. `host` is empty for the driver's own machine."""

    host: str
    files: list[str]
    commit: str
    diff: str = ""


class Range(Struct, frozen=True):
    kind: str
    """log, uniform or int."""
    low: float
    high: float
    step: int = 1


class Question(Struct, frozen=True):
    """What a trial asks TPE when it starts."""

    space: dict[str, Range | list[str]]
    seed: int
    lag: int = 0
    """It learns from the trials whose number is lower by this much, and waits for them. With 0, from all so far."""


class Trial(Event, tag="trial"):
    """A sweep has opened the run. Those that one command queued together have the same `batch`."""

    sweep: str
    overrides: list[str]
    batch: str
    stop_losers: bool = False
    question: Question | None = None
    """With one, the overrides are random ones, until a later event gives the answer."""


class CalledOff(Event, tag="called_off"):
    """The trial stops for its sweep's sake, or the run because that of `--after` did not succeed."""

    reason: str
    is_loser: bool = False


class AfterMet(Event, tag="after_met"):
    """The run of `--after` has succeeded."""

    run_dir: str
    checkpoint: str


class DriverStarted(Event, tag="driver"):
    process: ProcessId
    adopted: bool = False
    """It goes on with the attempt of a driver that died."""
    secret_names: list[str] | None = None


class GpusGivenUp(Event, tag="gpus_given_up"):
    """No stage that is left uses the cards, so other runs may have them."""


class Note(Event, tag="note"):
    message: str


class Warned(Event, tag="warning"):
    """Something was amiss, and the run went on."""

    message: str


# Slurm


class Submitted(Event, tag="submitted"):
    job: str
    slurm_log_size: int
    cluster: str = ""
    name: str = ""
    uid: int | None = None
    seat: str = ""
    """Its place in a job that it shares with other runs."""


class Requeued(Event, tag="requeued"):
    job: str
    reason: str
    excluded: str = ""
    """A node that the job is to stay off."""


class AllocationEntered(Event, tag="allocation"):
    job: str
    restarts: int
    slurm_log_size: int
    cluster: str = ""


# An attempt


class AttemptStarted(Event, tag="attempt"):
    number: int
    cause: str
    phase: State


class GpusTaken(Event, tag="gpus"):
    node: int
    host: str
    uuids: list[str]
    indexes: list[int]


class ImageUsed(Event, tag="image"):
    """An attempt uses this image."""

    name: str
    id: str
    digest: str | None
    ids: dict[str, str]
    """By host."""
    skipped_entrypoint: str = ""


class NodeUnreachable(Event, tag="unreachable"):
    node: int


class NodeReachable(Event, tag="reachable"):
    node: int


class HostReplaced(Event, tag="host_replaced"):
    """A spare has replaced a host. The stored plan has the new host from then on."""

    node: int
    host: str
    was: str
    reason: str


class DataRead(Event, tag="data"):
    train_tokens: int | None
    pinned_suffixes: dict[str, str] = {}


class TooLittleData(Event, tag="too_little_data"):
    """The stage of `data.after` made too little that is new, so the later ones are left out."""

    reason: str


class Ending(Event):
    state: State
    failure: Failure | None

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.state, self.failure)


class AttemptEnded(Ending, tag="attempt_ended"):
    retry_in: float | None = None


def announces_retry(event: Event) -> bool:
    return isinstance(event, AttemptEnded) and event.retry_in is not None


# A stage


class StageEvent(Event):
    stage: str

    @property
    def is_build(self) -> bool:
        return self.stage == BUILD


class StageStarted(StageEvent, tag="stage_started"):
    offsets: dict[int, int]
    """Where each rank's log stood."""
    checkpoint: str | None
    foreign_checkpoints: list[tuple[str, float]]
    """Those that are there already and are not the stage's own, each with its time."""
    doubts_cleared: bool = False
    checkpoint_step: int | None = None
    own_disks: list[str] = []
    """The hosts that save where the driver's machine cannot see."""
    no_longer_foreign: list[str] | None = None
    """If given, the foreign checkpoints are those of the stage's last start, less these paths, plus those above."""
    evaluates: bool = False
    """It is one round of an `on_checkpoint` stage, beside the stage that the run is at."""


class ServicePlaced(StageEvent, tag="service"):
    host: str
    port: int


class Evaluating(StageEvent, tag="evaluating"):
    """An `on_checkpoint` stage is about to start, for this checkpoint."""

    checkpoint: str
    step: int | None
    modified: float
    is_folder: bool = False


class TaskStarted(StageEvent, tag="job_started"):
    node: int
    process: ProcessId | None
    endpoint: str


class RanksStarted(StageEvent, tag="ranks_started"):
    pass


class CheckpointSaved(StageEvent, tag="checkpoint"):
    path: str
    step: int | None
    modified: float
    further: bool
    certain: bool = False
    """Whether `step` is more than the name's likeliest number."""
    log_step: int | None = None
    log_epoch: int = 0
    attempt: int = 0


class CheckpointRejected(StageEvent, tag="checkpoint_rejected"):
    path: str
    modified: float


class StageEnded(StageEvent, tag="stage_ended"):
    succeeded: bool
    cached: bool | None = None
    progress: dict[str, Any] | UnsetType | None = UNSET
    checkpoints: list[tuple[str, float]] | None = None
    """The stage's own that no earlier event has, or all of them. None if they could not be listed."""
    reason: str = ""
    """Why a stage that has succeeded had to be ended."""

    @property
    def snapshot(self) -> dict[str, Any] | None:
        return None if self.progress is UNSET else self.progress


class Evaluated(StageEvent, tag="evaluated"):
    """An `on_checkpoint` stage has measured the checkpoint of that step."""

    step: int | None
    metrics: dict[str, float | None]
    """None for a value that was not finite. The evaluation's loss is `val_loss`."""
    checkpoint: str = ""


# The end


class Promoted(Event, tag="promoted"):
    pass


class NotPromoted(Event, tag="not_promoted"):
    reason: str


class RunEnded(Ending, tag="ended"):
    progress: dict[str, Any] | None
    at: str | None
    """When it really ended, if that was noticed only later."""


class HookStarted(Event, tag="hook_started"):
    hook: str


class HookEnded(Event, tag="hook_ended"):
    hook: str
    problem: str | None


class Pruned(Event, tag="pruned"):
    run_dir: str


class Closed(Event, tag="closed"):
    pass


def _register(kind: type[Event]) -> None:
    for subclass in kind.__subclasses__():
        KINDS[str(subclass.__struct_config__.tag)] = subclass
        _register(subclass)


_register(Event)
