"""Ends an attempt when it, or one of its stages, has taken longer than its `timeout`.

A supervisor does so for its own node a moment later, so the limit holds with no driver.
"""

import time

from containerrun.diagnosis.blame import timed_out
from containerrun.driver.checks import Check, Turn
from containerrun.plan.model import Plan
from containerrun.record.states import Outcome


class TimeoutCheck(Check):
    def __init__(self, plan: Plan) -> None:
        self._plan, self._started_at = plan, time.monotonic()

    def look(self, turn: Turn) -> Outcome | None:
        self._started_at = min([self._started_at, *(stage.attempt_started_at for stage in turn.stages)])
        now = time.monotonic()
        if 0 < self._plan.config.timeout < now - self._started_at:
            return timed_out(self._plan, turn.stage_name, of_stage=False)
        # A service's limit is for becoming ready, and an evaluation's ends only that.
        stages = [stage for stage in turn.stages if not stage.stage.is_beside]
        late = (stage.name for stage in stages if 0 < stage.stage.timeout < now - stage.started_at)
        return next((timed_out(self._plan, name, of_stage=True) for name in late), None)
