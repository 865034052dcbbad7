"""Asks an attempt's ranks for checkpoints, and holds back a planned end until they have saved."""

import math
import time

from containerrun.checkpoints.asking import LastSaves, Listeners, SaveRequest
from containerrun.driver.checks import Turn
from containerrun.driver.stage import StageRun
from containerrun.record import event_log, events, requests
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import Outcome


class Saver:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._listeners: dict[StageRun, Listeners] = {}
        self._last: LastSaves | None = None
        self._has_asked = False
        self._deadline = math.inf

    def listeners(self, stage: StageRun) -> Listeners:
        if stage not in self._listeners:
            attempt, nodes = stage.tasks[0].attempt, [task.node for task in stage.tasks]
            self._listeners[stage] = Listeners(self._run, attempt, stage.name, lambda: map(stage.machine, nodes))
        return self._listeners[stage].look()

    def ask(self, stage: StageRun) -> SaveRequest:
        return SaveRequest(self.listeners(stage))

    @property
    def is_ending(self) -> bool:
        return self._last is not None

    def end(self, turn: Turn, outcome: Outcome, within: float | None = None) -> Outcome | None:
        """Return the outcome once the ranks have saved, or cannot, or `within` seconds have passed. Call it each turn.

        A run that finishes its work meanwhile is left to succeed.
        """
        run, now = self._run, time.monotonic()
        self._deadline = min(self._deadline, math.inf if within is None else now + within)
        if self._has_asked and not turn.stages and {stage.name for stage in run.plan.stages} <= self._finished():
            return None
        if now >= self._deadline or turn.unreachable or not self._may_ask():
            return outcome
        if not self._last:
            self._last = LastSaves((stage.name, self.listeners(stage)) for stage in turn.stages)
            self._has_asked = bool(self._last.open)
        for answer in self._last.look(stage.name for stage in turn.stages):
            event_log.append(run, (events.Warned if answer.problem else events.Note)(str(answer)))
        return None if self._last.open else outcome

    def _finished(self) -> set[str]:
        return read_history(self._run).finished

    def _may_ask(self) -> bool:
        return requests.may_save_first(self._run.stop_request) and self._run.plan_file.exists()
