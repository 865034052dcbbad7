"""Warns when a run gives a metric that is spelled nearly as its `objective` is, and not the objective itself."""

import math
import time

from containerrun.config.objective import parse
from containerrun.driver.checks import Check, Turn
from containerrun.logs.files import read_range
from containerrun.logs.named import labels_in
from containerrun.record import event_log, events
from containerrun.record.layout import RunDir, size_of
from containerrun.status.objective_name import near_miss

_TAIL_BYTES = 1 << 13
_SLOWEST_SECONDS = 60


class ObjectiveCheck(Check):
    """Looks ever less often, until the objective has been seen or the warning given. It never ends an attempt."""

    def __init__(self, run: RunDir) -> None:
        self._run, self._objective, self._began = run, parse(run.plan.config.objective), time.monotonic()
        self._next_look = math.inf if self._objective.is_loss else 0.0

    def look(self, turn: Turn) -> None:
        if (now := time.monotonic()) < self._next_look:
            return
        self._next_look = now + min(_SLOWEST_SECONDS, (now - self._began) / 4)
        names: list[str] = []
        for stage in turn.stages:
            if stage.tracker and not stage.stage.is_build and stage.offsets:
                values = stage.tracker.values
                log = self._run.rank_log(stage.name, values.get("rank", min(stage.offsets)))
                tail = read_range(log, start := max(0, size_of(log) - _TAIL_BYTES), _TAIL_BYTES)
                whole_lines = tail.partition(b"\n")[2] if start else tail
                names += [*values.get("metrics", {}), *labels_in(whole_lines.decode(errors="replace"))]
        if self._objective.among(names):
            self._next_look = math.inf
        elif meant := near_miss(self._objective, names):
            self._next_look = math.inf
            message = f"objective: nothing has given {self._objective.name} so far. Did you mean {meant}?"
            event_log.append(self._run, events.Warned(message))
