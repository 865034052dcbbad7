"""Works out how long each attempt held its GPUs, and what for.

The held time is that of the attempts and of the pauses between them. Its parts add up to it:

    training   steps that were kept
    build      compiling
    startup    in each attempt, the time until the first step began
    redone     steps beyond the point from which a later attempt started
    stalled    from the last step until a hang was ended
    restart    stopping the ranks of an attempt that another followed, and `retry_delay`
    other      stages with no steps, the time after the last step, and pauses such as saves and evaluations

Steps are timed as the driver sees them, so a pause of under about a second counts as training.
"""

import math
import re
import statistics
import time
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any, NamedTuple

from containerrun.nodes.stack_requests import COLLECTIVE_TIMEOUT
from containerrun.record import events
from containerrun.record.events import seconds_of
from containerrun.record.history import AttemptRecord
from containerrun.record.journal import read_journals
from containerrun.record.layout import RunDir
from containerrun.record.states import Failure, State
from containerrun.record.steps import PAUSE_SECONDS, Mark, read_marks
from containerrun.status.model import Status
from containerrun.text import counted, duration

PARTS = ("training", "build", "startup", "redone", "stalled", "restart", "other")
_COSTLY_SHARE = 0.05


@dataclass
class AttemptSpan:
    number: int
    cause: str
    start: float
    end: float
    state: State = State.LOST
    failure: Failure | None = None
    gpus: dict[int, int] = field(default_factory=dict)
    """How many it held on each node."""
    is_over: bool = False
    """Whether the record shows its end."""
    gave_up_at: float = math.inf
    """When it let other runs have its cards."""

    @property
    def held_seconds(self) -> float:
        return max(0.0, min(self.end, self.gave_up_at) - self.start)

    @property
    def seconds(self) -> float:
        return max(0.0, self.end - self.start)


def _span(record: AttemptRecord) -> AttemptSpan:
    started = record.started
    span = AttemptSpan(started.number, started.cause, started.seconds, started.seconds)
    for event in record.later:
        if isinstance(event, events.GpusTaken):
            span.gpus[event.node] = len(event.uuids)
            continue
        span.end = seconds_of(event.at) if isinstance(event, events.RunEnded) and event.at else event.seconds
        if isinstance(event, events.GpusGivenUp):
            span.gave_up_at = event.seconds
        elif isinstance(event, events.Ending):
            span.state, span.failure = event.outcome
        elif isinstance(event, events.Requeued):
            span.state = State.REQUEUED
        if events.announces_retry(event) or isinstance(event, events.RunEnded | events.Requeued):
            span.is_over = True
            break
    return span


def running_seconds(attempts: list[AttemptSpan]) -> float:
    return round(sum(attempt.seconds for attempt in attempts), 3)


def gpu_hours(attempts: list[AttemptSpan]) -> float:
    return round(sum(attempt.held_seconds * sum(attempt.gpus.values()) for attempt in attempts) / 3600, 8)


def read_attempts(status: Status) -> list[AttemptSpan]:
    records = status.history.attempts
    spans = list(map(_span, records))
    # Once another driver has come, the status is no longer about the last attempt.
    is_current = records and records[-1].later == status.history.since(events.AttemptStarted)
    if is_current and not spans[-1].is_over and status.state != State.QUEUED:
        last = spans[-1]
        last.state, last.failure = status.outcome
        last.end = seconds_of(status.ended_at) if status.ended_at else time.time() if status.is_live else last.end
    return spans


class Advice(NamedTuple):
    every_seconds: float
    every_steps: int
    save_seconds: float
    is_save_measured: bool
    interruptions: int

    @property
    def text(self) -> str:
        save = f"{'of' if self.is_save_measured else 'too short to measure, taken as'} {duration(self.save_seconds)}"
        return (
            f"A checkpoint every {counted(self.every_steps, 'step')} ({duration(self.every_seconds)}) would have lost "
            f"least, for {counted(self.interruptions, 'interruption')} and a save {save}."
        )


class Goodput(NamedTuple):
    seconds: dict[str, float]
    has_steps: bool
    """Without timed steps, training cannot be told from the rest."""
    advice: Advice | None

    @property
    def held_seconds(self) -> float:
        return round(sum(self.seconds.values()), 3)

    @property
    def fraction(self) -> float | None:
        return round(self.seconds["training"] / self.held_seconds, 4) if self.has_steps and self.held_seconds else None

    def as_json(self) -> dict[str, Any]:
        advice = self.advice and {"seconds": self.advice.every_seconds, "steps": self.advice.every_steps}
        figures = {"fraction": self.fraction, "held_seconds": self.held_seconds, "seconds": self.seconds}
        return figures | {"best_checkpoint_interval": advice}


class _Interval(NamedTuple):
    """The steps between two marks, and the time that they took."""

    first: float
    last: float
    end: float
    training: float
    pause: float


@dataclass
class _StageSpan:
    """One stage in one attempt."""

    started: events.StageStarted
    end: float
    marks: list[Mark]
    failure: Failure | None
    intervals: list[_Interval] = field(default_factory=list)

    @property
    def stride(self) -> int:
        return statistics.median_low([mark.stride for mark in self.marks if mark.stride] or [1])

    @property
    def base(self) -> int:
        """The step that it started from."""
        lowest, resumed = self.marks[0].lowest, self.started.checkpoint_step
        return resumed if resumed and 0 <= lowest - resumed <= self.stride else max(0, lowest - self.stride)


def _began_to_stop(run: RunDir, attempt: int, stage: str, earliest: float, ended: float) -> float:
    """Find when the supervisors began the teardown, since a rank's failure is recorded only after it.

    Their clocks are not the driver's, so they are believed only as far as the stage's grace.
    """
    noted = min((journal.stopped_at for journal in read_journals(run, attempt, stage).values()), default=ended)
    return min(ended, max(noted, earliest, ended - run.plan.stage(stage).grace))


def _stints(
    run: RunDir, record: AttemptRecord, span: AttemptSpan, marks: dict[tuple[int, str], list[Mark]]
) -> list[_StageSpan]:
    """List an attempt's stages. One that a failure ended lasts until that was decided, not through the teardown."""
    stints = []
    for at, event in enumerate(record.later):
        if isinstance(event, events.StageStarted):
            ends = (
                later
                for later in record.later[at:]
                if isinstance(later, events.Ending)
                or (isinstance(later, events.StageEnded) and later.stage == event.stage)
            )
            end = next(ends, None)
            has_finished = isinstance(end, events.StageEnded) and end.succeeded
            own = marks.get((span.number, event.stage), [])
            until = min(span.end, end.seconds) if end else span.end
            if end and span.failure and not has_finished:
                until = _began_to_stop(run, span.number, event.stage, own[-1].time if own else event.seconds, until)
            stints.append(_StageSpan(event, until, own, None if has_finished else span.failure))
    return stints


def _pace(stints: list[_StageSpan]) -> float:
    """Return the seconds that the median step took."""
    pairs = [pair for stint in stints for pair in pairwise(stint.marks) if pair[1].step > pair[0].step]
    paces = sorted(((b.time - a.time) / (b.step - a.step), b.step - a.step) for a, b in pairs)
    left = sum(steps for _, steps in paces) / 2
    return max(0.0, next((pace for pace, steps in paces if (left := left - steps) <= 0), 0.0))


def _intervals(stint: _StageSpan, pace: float) -> list[_Interval]:
    first = stint.marks[0]
    before = min(max(0, first.step - stint.base) * pace, max(0.0, first.time - stint.started.seconds))
    intervals = [_Interval(stint.base, first.step, first.time, before, 0)]
    for a, b in pairwise(stint.marks):
        seconds, expected = max(0.0, min(b.time, stint.end) - a.time), max(0, b.step - a.step) * pace
        pause = seconds - expected if seconds - expected > max(PAUSE_SECONDS * 0.75, 2 * expected) else 0
        intervals.append(_Interval(a.step, b.step, b.time, seconds - pause, pause))
    return intervals


def _redone(stint: _StageSpan, later: list[_StageSpan], saves: list[events.CheckpointSaved]) -> float:
    """Count the seconds of its steps that lie beyond where a later attempt started."""
    if not later:
        return 0.0
    if any(other.marks[-1].wraps for other in (stint, *later)):
        # Steps that start again with each epoch do not compare, so the checkpoint's time decides.
        path = later[0].started.checkpoint
        saved = [save.seconds for save in saves if save.path == path and save.seconds < later[0].started.seconds]
        return sum(interval.training for interval in stint.intervals if interval.end > max(saved, default=0))
    cut = min(other.base for other in later)
    return sum(
        interval.training * min(1, (interval.last - cut) / max(1, interval.last - interval.first))
        for interval in stint.intervals
        if interval.last > cut
    )


def _has_hung(failure: Failure | None) -> bool:
    """Tell whether it was a stall or a collective's timeout, which shows in `where` or in torch's line."""
    if not failure:
        return False
    return bool(failure.kind == "stall" or failure.where or re.search(COLLECTIVE_TIMEOUT, failure.message))


def _saves_of(status: Status, stage: str) -> list[events.CheckpointSaved]:
    return [save for save in status.history.of_kind(events.CheckpointSaved) if save.stage == stage]


def _add_stage(seconds: dict[str, float], stints: list[_StageSpan], status: Status, stage: str) -> None:
    timed, pace = [stint for stint in stints if stint.marks], _pace(stints)
    saves = _saves_of(status, stage)
    for stint in (stint for stint in stints if not stint.marks):
        length, limit = max(0.0, stint.end - stint.started.seconds), status.run.plan.stage(stage).stall_timeout
        silence = min(length, limit) if isinstance(limit, float | int) and limit > 0 else length
        stalled = silence if _has_hung(stint.failure) else 0
        seconds["stalled"] += stalled
        seconds["startup" if timed else "other"] += length - stalled
    for at, stint in enumerate(timed):
        stint.intervals = _intervals(stint, pace)
        redone, later = _redone(stint, timed[at + 1 :], saves), timed[at + 1 :]
        seconds["redone"] += redone
        seconds["training"] += sum(interval.training for interval in stint.intervals) - redone
        first = stint.intervals[0]
        seconds["startup"] += max(0.0, min(first.end, stint.end) - first.training - stint.started.seconds)
        tail = max(0.0, stint.end - stint.marks[-1].time)
        # Steps may have been taken since the last one that was printed.
        unprinted = min(tail, (stint.stride - 1) * pace)
        seconds["redone" if later else "training"] += unprinted
        seconds["stalled" if _has_hung(stint.failure) else "other"] += tail - unprinted


def _advice(seconds: dict[str, float], by_stage: dict[str, list[_StageSpan]], status: Status) -> Advice | None:
    """Advise Young's interval: the root of twice a save's time by the mean time between interruptions."""
    if not seconds["redone"] or seconds["redone"] < _COSTLY_SHARE * sum(seconds.values()):
        return None
    timed = {stage: [stint for stint in stints if stint.marks] for stage, stints in by_stage.items()}
    stage = max(timed, key=lambda stage: len(timed[stage]))
    stints, pace = timed[stage], _pace(timed[stage])
    if not pace:
        return None
    intervals = [interval for stint in stints for interval in stint.intervals]
    saves = _saves_of(status, stage)
    steps = [step for save in saves if (step := save.step if save.certain else save.log_step) is not None]
    pauses = [
        max((interval.pause for interval in intervals if interval.first <= step <= interval.last), default=0)
        for step in steps
    ]
    measured = statistics.median(pauses or [0])
    save, interruptions = measured or min(pace, PAUSE_SECONDS), len(stints) - 1
    every = math.sqrt(2 * save * sum(interval.training for interval in intervals) / interruptions)
    return Advice(round(every, 1), max(1, round(every / pace)), save, bool(measured), interruptions)


def _pause_after(record: AttemptRecord, span: AttemptSpan, following: AttemptSpan | None, status: Status) -> float:
    """Measure the wait for a retry, in which the GPUs stay held."""
    if not any(map(events.announces_retry, record.later)):
        return 0.0
    ended = next((event for event in record.later if isinstance(event, events.RunEnded)), None)
    if following and following.cause == "retry":
        until = following.start
    elif ended:
        until = span.end if ended.at else ended.seconds
    else:
        until = time.time() if status.is_live and not following else span.end
    return max(0.0, until - span.end)


def read_goodput(status: Status, spans: list[AttemptSpan]) -> Goodput:
    plan, marks = status.run.plan, read_marks(status.run)
    seconds, held = dict.fromkeys(PARTS, 0.0), 0.0
    by_stage: dict[str, list[_StageSpan]] = {}
    for record, span, following in zip(status.history.attempts, spans, [*spans[1:], None], strict=False):
        pause = _pause_after(record, span, following, status) if span.gave_up_at == math.inf else 0
        held, end = held + span.held_seconds + pause, span.start + span.held_seconds
        stints = [one for one in _stints(status.run, record, span, marks) if one.started.seconds < span.gave_up_at]
        stints = [stint for stint in stints if not plan.stage(stint.started.stage).background]
        seconds["startup"] += max(0.0, (stints[0].started.seconds if stints else end) - span.start)
        teardown = max(0.0, end - stints[-1].end) if stints and following else 0
        seconds["restart"] += pause + teardown
        for stint in stints:
            if stint.started.is_build:
                seconds["build"] += max(0.0, stint.end - stint.started.seconds)
            else:
                by_stage.setdefault(stint.started.stage, []).append(stint)
    for stage, stints in by_stage.items():
        _add_stage(seconds, stints, status, stage)
    # The parts overlap only if the clock was set back.
    named = sum(value for part, value in seconds.items() if part != "other")
    scale = min(1, held / named) if named else 1
    seconds = {part: round(value * scale, 3) for part, value in seconds.items()}
    seconds["other"] = round(max(0.0, held - named), 3)
    has_steps = any(stint.marks for stints in by_stage.values() for stint in stints)
    return Goodput(seconds, has_steps, _advice(seconds, by_stage, status))
