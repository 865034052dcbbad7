"""Stops a sweep's trial that is losing, or that would fail at its start as its siblings did.

Each trial's driver decides for itself, so no process has to watch over the sweep.
"""

import math
import re
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from statistics import median

from containerrun.config.objective import Objective, parse
from containerrun.diagnosis.progress import readings_of, saved_progress
from containerrun.driver.checks import Check, Turn
from containerrun.driver.stage import StageRun
from containerrun.gpu.line import Line
from containerrun.log import passed_over
from containerrun.logs.lines import Reading
from containerrun.logs.readings import Counted
from containerrun.plan.model import digest
from containerrun.record import event_log, events
from containerrun.record.history import History, read_history
from containerrun.record.index import TrialFinder
from containerrun.record.layout import RunDir, size_of, text_of
from containerrun.record.states import STOPPED, SUCCEEDED, Outcome, State
from containerrun.status.model import Status
from containerrun.status.observer import Observer
from containerrun.status.score import value_in

Points = list[tuple[int, float]]
"""Steps, each with a finite value of the objective, turned so that less is better."""
_LEAST_SIBLINGS = 3
_LEAST_SHARE = 0.2
_MOST_POINTS = 500
_DEFAULT = Objective()


class Scores:
    """Gives each value of the objective the step that training had reached."""

    def __init__(self, step: int = 0, objective: Objective = _DEFAULT) -> None:
        self.step, self._objective = step, objective
        self.total: int | None = None
        self.name: str | None = None
        """The objective as the run spells it. A closer spelling takes the place of an earlier one."""
        self._before = self._printed = 0
        self._last: float | None = None

    def _value_in(self, reading: Reading) -> float | None:
        given = {"loss": reading.loss, "val_loss": reading.val_loss, **(reading.metrics or {})}
        self.name = self._objective.among([*given, *filter(None, [self.name])])
        return given.get(self.name or "")

    def add(self, reading: Reading, *, in_bar: bool = False) -> tuple[int, float] | None:
        """Return the reading's step and value, if it has a new one.

        A bar shows the latest again at every step. There it is new only if its value or the epoch is.
        """
        value = self._value_in(reading)
        if isinstance(reading, Counted):
            self.step, self.total = reading.step or 0, reading.total
        elif reading.step is not None and reading.loss is not None:
            if reading.step < self._printed:  # a bar for each epoch, whose total is not the run's
                self._before, self._last = self._before + self._printed, None
            self._printed, self.step = reading.step, self._before + reading.step
            self.total = None if self._before else reading.total or self.total
        elif reading.step is not None and value is not None:
            self.step = max(self.step, self._before + reading.step)
            self.total = self.total if self._printed else reading.total or self.total
        if value is None or (in_bar and reading.loss is not None and value == self._last):
            return None
        self._last = value
        return (self.step, self._objective.cost(value)) if math.isfinite(value) else None


def _best(points: Points, step: int) -> float:
    return min(value for at, value in points if at <= step)


def is_judged(step: int, total: int) -> bool:
    return _LEAST_SHARE * total <= step < total


def why_it_loses(own: Points, siblings: list[Points], total: int, objective: Objective = _DEFAULT) -> str | None:
    """Say why a trial is a loser, or return None if it is not.

    It is judged at the latest step that it and enough siblings have all reached, so that being slower is no fault.
    That step may be long past, when the siblings have started late. So what it has shown since can save it.
    Those that get far are the better ones, so their median would stop many a winner that starts slowly. Therefore
    the siblings that did not get to the step count too, with the best that they had. And a step counts against a
    trial only if three siblings, or most of them, were ahead there.
    """
    spans = [(points, min(points)[0], max(points)[0]) for points in siblings if points]
    lowest = min((value for _, value in own), default=math.inf)
    if all(lowest < _best(points, last) for points, _, last in spans):
        return None
    least_ahead = min(_LEAST_SIBLINGS, len(spans) // 2 + 1)
    for step in sorted({step for step, _ in own if is_judged(step, total)}, reverse=True):
        if not (there := [_best(points, step) for points, first, last in spans if first <= step <= last]):
            continue
        others = there + [_best(points, last) for points, _, last in spans if last < step]
        best, middle = _best(own, step), median(others)
        if best <= middle:
            return None
        if len(there) >= _LEAST_SIBLINGS and sum(other < best for other in there) >= least_ahead:
            name = "val loss" if objective == _DEFAULT else objective.name
            return (
                f"a loser: its best {name} by step {step} was {objective.cost(best):.5g}, "
                f"and the median of {len(others)} other trials was {objective.cost(middle):.5g}"
            )
    return None


_ALIKE_FAILURES = 3
_START_SECONDS = 600
_READ_SECONDS = 0.1
_JUDGE_SECONDS = 0.2
_BAR = re.compile(rb"\r[^\n]| \[\d+:\d\d[:\d]*[<,]")  # redrawn in place, or with tqdm's clock


def _finder(run: RunDir, trial: events.Trial) -> TrialFinder:
    return TrialFinder(run.plan.identity._replace(tag=trial.sweep), run.path.parent)


def _failure_at_start(run: RunDir, history: History) -> tuple[object, ...] | None:
    """Describe an early failure so that like ones compare equal: without numbers, such as values and pids."""
    failure, attempt = history.outcome and history.outcome.failure, history.last(events.AttemptStarted)
    if not (failure and attempt and history.ended_at):
        return None
    if events.seconds_of(history.ended_at) - attempt.seconds > _START_SECONDS:
        return None
    said = [*Status(run, history).failure_lines[-1:], *[failure.message] * (not failure.log)]
    return failure.kind, failure.stage, failure.exit_code, failure.signal, re.sub(r"\d[\d.e+-]*", "0", " ".join(said))


def is_called_off(run: RunDir) -> bool:
    """Tell whether several trials that were queued with this one failed alike before a step, and none has trained."""
    own = read_history(run)
    if not (trial := own.trial) or any(isinstance(event, events.AttemptStarted) for event in own.since(events.Trial)):
        return False
    alike: Counter[tuple[object, ...]] = Counter()
    for sibling in _finder(run, trial).newest().values():
        history = read_history(sibling)
        if history.trial and history.trial.batch == trial.batch and (history.ranks_started or history.outcome):
            if history.outcome == SUCCEEDED or (saved_progress(sibling, history) or {}).get("step"):
                return False
            if failure := _failure_at_start(sibling, history):
                alike[failure] += 1
    if (count := max(alike.values(), default=0)) < _ALIKE_FAILURES:
        return False
    event_log.append(run, events.CalledOff(f"not started: {count} trials failed at their start in the same way"))
    return True


def running_without_slot(run: RunDir, slots: Line) -> list[RunDir]:
    """List the siblings that still count towards `parallel`, though their ticket ended with their first driver."""
    if not (trial := read_history(run).trial):
        return []
    holders = {place.waiter.uid for place in slots.places()}
    # Only a run that has not been closed has its reserve.
    unclosed = (sibling for sibling in _finder(run, trial).newest().values() if sibling.reserve.exists())
    statuses = Observer().statuses([sibling for sibling in unclosed if sibling.plan.uid not in holders])
    return [
        status.run for status in statuses if status.is_live and status.state != State.QUEUED and status.history.trial
    ]


def _stored(file: Path) -> Points:
    points = []
    for line in text_of(file).split("\n")[:-1]:
        with suppress(ValueError):
            step, value = line.split()
            points.append((int(step), float(value)))
    return points


def _file_of(run: RunDir, stage: str, objective: Objective) -> Path:
    return run.val_losses(stage if objective == _DEFAULT else f"{stage}.{digest(str(objective))}")


class _StageScores:
    """Copies a stage's scores from its log and its evaluations to a small file, which is all that siblings read."""

    def __init__(self, stage: StageRun, rank: int, objective: Objective) -> None:
        self._run, self._objective, self._file = stage.run, objective, _file_of(stage.run, stage.name, objective)
        self._readings = readings_of(stage.run, stage.name, stage.tasks[0].attempt, rank, stage.offsets[rank])
        self.scores = Scores((stage.resumed_from and stage.resumed_from.step) or 0, objective)
        self.points, self._name = _stored(self._file), ""
        self._record_size, self._evaluations = 0, len(read_history(stage.run).evaluations)

    def _evaluated(self) -> Iterator[tuple[int, float]]:
        if (size := size_of(self._run.events)) != self._record_size:
            new = read_history(self._run).evaluations[self._evaluations :]
            self._record_size, self._evaluations = size, self._evaluations + len(new)
            for event in new:
                if (value := value_in(event.metrics, self._objective)) is not None:
                    yield self.scores.step if event.step is None else event.step, self._objective.cost(value)

    def read(self) -> None:
        deadline, new, mode = time.monotonic() + _READ_SECONDS, Points(), "a"
        while time.monotonic() < deadline:
            readings = self._readings.read()
            add = partial(self.scores.add, in_bar=bool(_BAR.search(self._readings.new_lines)))
            for point in filter(None, map(add, readings)):
                if self._name not in ("", self.scores.name):
                    self.points, new, mode = [], [], "w"
                self._name, last = self.scores.name or "", (new or self.points)[-1:]
                # A metric that comes at every step would make judging slow.
                if not (last and 0 < point[0] - last[0][0] < (self.scores.total or 0) / _MOST_POINTS):
                    new.append(point)
            if not self._readings.is_behind:
                break
        if new := [*new, *self._evaluated()]:
            self.points += new
            with passed_over(OSError), self._file.open(mode) as file:
                file.writelines(f"{step} {value!r}\n" for step, value in new)


class LoserCheck(Check):
    """Stops a trial that has fallen behind. Each shares its scores, since a later `sweep` may add --stop-losers."""

    def __init__(self, run: RunDir, trial: events.Trial) -> None:
        self._run, self._trial, self._finder = run, trial, _finder(run, trial)
        self._stages: dict[tuple[str, int], _StageScores] = {}
        self._siblings: dict[tuple[str, str], tuple[int, Points]] = {}
        self._objective, self._next_judging = parse(run.plan.config.objective), 0.0
        self._told_of_no_total = False

    def _points_of(self, sibling: RunDir, stage: str) -> Points:
        key, size = (sibling.id, stage), size_of(file := _file_of(sibling, stage, self._objective))
        if key not in self._siblings or self._siblings[key][0] != size:
            self._siblings[key] = size, _stored(file)
        return self._siblings[key][1]

    def _why_it_loses(self, stage: str, own: _StageScores) -> str | None:
        total = own.scores.total or self._run.plan.values.get("max_steps")
        if not isinstance(total, int):
            if own.scores.step and not self._told_of_no_total:
                self._told_of_no_total = True
                fix = "Have the script print `step 10/500`, or give the run a param named max_steps."
                event_log.append(self._run, events.Warned(f"--stop-losers does not know the number of steps. {fix}"))
            return None
        if not is_judged(own.scores.step, total):
            return None
        siblings = [run for run in self._finder.newest().values() if run.id != self._run.id]
        return why_it_loses(own.points, [self._points_of(run, stage) for run in siblings], total, self._objective)

    def look(self, turn: Turn) -> Outcome | None:
        return STOPPED if any(map(self._has_lost, turn.stages)) else None

    def _has_lost(self, stage: StageRun) -> bool:
        rank = stage.tracker.values.get("rank") if stage.tracker else None
        if rank not in stage.offsets or stage.stage.background:
            return False
        if (stage.name, rank) not in self._stages:
            self._stages[stage.name, rank] = _StageScores(stage, rank, self._objective)
        own = self._stages[stage.name, rank]
        own.read()
        if not (self._trial.stop_losers and own.points and stage.alive) or time.monotonic() < self._next_judging:
            return False
        began = time.process_time()
        reason = self._why_it_loses(stage.name, own)
        self._next_judging = time.monotonic() + max(_JUDGE_SECONDS, 100 * (time.process_time() - began))
        if reason:
            event_log.append(self._run, events.CalledOff(reason, is_loser=True))
        return bool(reason)
