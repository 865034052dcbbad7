"""Asks the ranks for a checkpoint on a timer. It never ends an attempt."""

import os
import shutil
import time
from contextlib import suppress

from containerrun.checkpoints.asking import SaveRequest
from containerrun.driver.checks import Check, Turn
from containerrun.driver.saver import Saver
from containerrun.driver.stage import StageRun
from containerrun.errors import Error
from containerrun.logs.reports import Reports
from containerrun.nodes.activity_watch import MINUTE_VARIABLE
from containerrun.record import event_log, events
from containerrun.trainers.in_rank import asked, extra

_MINUTE = float(os.environ.get(MINUTE_VARIABLE) or 60)
_SHARE_OF_TIME = 0.01
_LIKELY_BYTES_A_SECOND = 1e9
_SPARE_CHECKPOINTS = 10
"""A plain loop's checkpoints are its own and are never removed, so the timer leaves room for up to this many more."""
_FEW_CHECKPOINTS = 3
"""The default interval grows with their number beyond this, since a quota does not show as a full disk."""


def default_interval(save_seconds: float | None, state_bytes: int) -> float:
    """Return the seconds between saves. Until one has been timed, its cost is guessed from the trainer's tensors."""
    if save_seconds is None:
        return max(_MINUTE, state_bytes / _LIKELY_BYTES_A_SECOND / _SHARE_OF_TIME)
    return max(_MINUTE / 2, save_seconds / _SHARE_OF_TIME)


def _lack_of_room(checkpoints: list[str]) -> str:
    with suppress(OSError):
        for last in checkpoints[-1:]:
            folder, count = os.path.dirname(last), min(_SPARE_CHECKPOINTS, 2 * len(checkpoints))
            if shutil.disk_usage(folder).free < count * extra.size_on_disk(last):
                return f"no checkpoint was asked for, since {folder} is nearly full"
    return ""


class _Timer:
    def __init__(self, stage: StageRun, saver: Saver) -> None:
        self._stage, self._saver = stage, saver
        self._reports = Reports(stage.run.reports(stage.tasks[0].attempt, stage.name, 0), asked.KIND)
        self._since: float | None = None
        self._not_before, self._state_bytes = 0.0, 0
        self._request: SaveRequest | None = None
        self._has_warned = False

    def _warn(self, why: str) -> None:
        if not self._has_warned:
            event_log.append(self._stage.run, events.Warned(f"save_every: {why}"))
        self._has_warned = True

    def _never_removed(self) -> list[str]:
        """List a plain loop's checkpoints, oldest first. A trainer's hook looks after its own."""
        checkpoints = self._stage.checkpoints
        with suppress(OSError, Error):
            if checkpoints and checkpoints.are_local and not self._state_bytes:
                return [checkpoint.path for checkpoint in checkpoints.own()]
        return []

    def look(self, now: float) -> None:
        stage, wanted = self._stage, self._stage.stage.save_every
        for message in self._reports.read():
            self._state_bytes = message.get("state_bytes", self._state_bytes)
            # The default counts from any save, so one that the script makes often enough needs no other.
            if message.get("what") == "answer" or (message.get("what") == "took" and wanted is None):
                self._since = now
        if self._request:
            if not (answer := self._request.look()):
                return
            self._request = None
            if answer.problem and answer.seconds:
                self._warn(str(answer))
            elif answer.problem:  # the ranks are busy, as in a long evaluation
                self._not_before = now + _MINUTE / 6
            return
        listeners = self._saver.listeners(stage)
        interval = wanted or default_interval(listeners.save_seconds, self._state_bytes)
        if self._since is None and (listeners.is_listening or (stage.tracker and stage.tracker.advanced)):
            self._since = now
        if self._since is None or now < max(self._since + interval, self._not_before):
            return
        if not listeners.is_listening:
            if wanted and not listeners.latest and now > self._since + _MINUTE:
                self._warn("this trainer cannot be asked to save. A loop of your own can test $CR_SAVE_REQUEST.")
            return
        piled = self._never_removed()
        if not wanted and now < (later := self._since + interval * len(piled) / _FEW_CHECKPOINTS):
            self._not_before = later
        elif problem := _lack_of_room(piled):
            self._since = now
            self._warn(problem)
        else:
            self._request = self._saver.ask(stage)


class SaveEveryCheck(Check):
    def __init__(self, saver: Saver) -> None:
        self._saver = saver
        self._timers: dict[StageRun, _Timer] = {}

    def look(self, turn: Turn) -> None:
        for stage in () if self._saver.is_ending or turn.unreachable else turn.stages:
            settings = stage.stage
            is_default = settings.save_every is None and (settings.retries or stage.run.plan.config.cluster)
            if (settings.save_every or is_default) and not (settings.background or settings.is_build):
                if stage not in self._timers:
                    self._timers[stage] = _Timer(stage, self._saver)
                self._timers[stage].look(time.monotonic())
