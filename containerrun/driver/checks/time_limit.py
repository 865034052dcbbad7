"""Has the ranks save when their allocation is about to end, and then ends the attempt."""

from containerrun.backends.base import Allocation
from containerrun.checkpoints.asking import Listeners
from containerrun.config.schema import Stage
from containerrun.driver.checks import Check, Turn
from containerrun.driver.saver import Saver
from containerrun.driver.stage import StageRun
from containerrun.plan.model import Plan, launcher_of
from containerrun.plan.usage import can_resume
from containerrun.record.states import STOPPED, Outcome, failed

_UNMEASURED_SAVE_SECONDS = 150
_MARGIN_SECONDS = 3


def trains(plan: Plan, stage: Stage) -> bool:
    """Tell whether the stage may have something to save."""
    return not stage.background and (stage == plan.main_stage or launcher_of(stage).trains or can_resume(plan, stage))


def lead_seconds(step: float, pause: float, save: float | None, whole: float) -> float:
    """Choose how early to ask: the ranks may have just begun a step or a pause, and a save may be twice as slow.

    `whole` is the allocation's length. One that is too short for all that should still train for a while.
    """
    saving = min(_UNMEASURED_SAVE_SECONDS, whole / 5) if save is None else 2 * save
    return min(max(2 * step, min(pause, whole / 10)) + saving + _MARGIN_SECONDS, whole * 0.8)


class TimeLimitCheck(Check):
    def __init__(self, plan: Plan, allocation: Allocation, saver: Saver) -> None:
        self._plan, self._allocation, self._saver = plan, allocation, saver
        self._asked: set[tuple[StageRun, str]] = set()
        self._is_ending = False

    def _lead(self, stage: StageRun, heard: Listeners) -> float:
        whole = self._allocation.limit_seconds()
        return lead_seconds(heard.step_seconds or 0, stage.activity.longest_pause, heard.save_seconds, whole)

    def _will_finish(self, stage: StageRun, heard: Listeners) -> bool:
        progress = stage.tracker.values if stage.tracker else {}
        if progress.get("step") is None or progress.get("total") is None:
            return False
        needed: float = (progress["total"] - progress["step"]) * (heard.step_seconds or 0) + (heard.save_seconds or 0)
        return 1.1 * needed < self._allocation.seconds_left()

    def _ask_once(self, stage: StageRun, why: str) -> None:
        if (stage, why) not in self._asked:
            self._asked.add((stage, why))
            self._saver.ask(stage)

    def _must_end(self, stage: StageRun) -> bool:
        """Tell whether it is time for the last save."""
        heard, allocation = self._saver.listeners(stage), self._allocation
        if not heard.is_listening:
            return False
        lead, will_finish = self._lead(stage, heard), self._will_finish(stage, heard)
        if allocation.ends_within(lead):
            if not will_finish:
                return True
            self._ask_once(stage, "in case it does not finish")
        elif heard.save_seconds is None and allocation.seconds_left() < 2.5 * lead and not will_finish:
            self._ask_once(stage, "to measure a save")
        return False

    def look(self, turn: Turn) -> Outcome | None:
        allocation, saver = self._allocation, self._saver
        if not allocation.explains_sigterm:
            return None
        if any(allocation.has_notice(stage.tasks[0]) and saver.listeners(stage).is_listening for stage in turn.stages):
            return saver.end(turn, STOPPED)  # the allocation says afterwards what it was
        # One with nothing to save would die of the signal, and might finish in time.
        name = allocation.signal_due()
        for stage in (stage for stage in turn.stages if name and trains(self._plan, stage.stage)):
            allocation.send_signal(name, stage.tasks[0])
        self._is_ending = self._is_ending or allocation.is_over() or any(map(self._must_end, turn.stages))
        if not self._is_ending:
            return None
        return saver.end(turn, failed(allocation.time_limit_failure(turn.stage_name)), allocation.seconds_left())
