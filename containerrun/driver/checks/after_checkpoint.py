"""Stops a run right after its next checkpoint, for `down --after-checkpoint`."""

import math
import time

from containerrun.checkpoints.rules import Version, version
from containerrun.driver.checks import Check, Turn
from containerrun.driver.checks.time_limit import trains
from containerrun.driver.saver import Saver
from containerrun.driver.stage import StageRun
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.record import event_log, events, requests
from containerrun.record.layout import RunDir
from containerrun.record.states import STOPPED, Outcome

AFTER_CHECKPOINT = "after-checkpoint"
"""The line among the run's requests."""
_SHORTEST_PAUSE = 0.05
# What is not known to be whole may be the first file of several.
_QUIET_SECONDS = 2


class AfterCheckpointCheck(Check):
    def __init__(self, run: RunDir, saver: Saver) -> None:
        self._run, self._saver = run, saver
        self._stage: StageRun | None = None
        self._before: set[Version] | None = None
        self._new: set[Version] = set()
        self._changed_at = self._next_look = 0.0
        self.pause = math.inf
        """How soon it wants its next turn."""

    def _has_saved(self, stage: StageRun) -> bool:
        assert stage.checkpoints
        own = stage.checkpoints.own()
        if self._before is None:
            self._before = set(map(version, own))
            event_log.append(self._run, events.Note("it stops after its next checkpoint"))
        new = [checkpoint for checkpoint in own if version(checkpoint) not in self._before]
        if set(map(version, new)) != self._new:
            self._new, self._changed_at = set(map(version, new)), time.monotonic()
        return bool(new) and (new[-1].proven or time.monotonic() - self._changed_at > _QUIET_SECONDS)

    def _stop(self, outcome: Outcome | None) -> Outcome | None:
        requests.ask_to_stop(self._run.stop_request)
        return outcome

    def look(self, turn: Turn) -> Outcome | None:
        if not turn.stages or not requests.is_asked(self._run.stop_request, AFTER_CHECKPOINT):
            return None
        training = [stage for stage in turn.stages if stage.checkpoints and trains(self._run.plan, stage.stage)]
        stage = self._stage = self._stage or next(reversed(training), None)
        if not stage or stage not in training:
            return self._stop(STOPPED)
        if self._saver.listeners(stage).is_listening:
            return self._stop(None)  # an ordinary stop asks it, and need not wait
        if (began := time.monotonic()) >= self._next_look and not turn.unreachable:
            with passed_over(Error):
                if self._has_saved(stage):
                    return self._stop(STOPPED)
            self.pause = max(_SHORTEST_PAUSE, 5 * (time.monotonic() - began))
            self._next_look = began + self.pause
        return None
