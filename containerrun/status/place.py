"""Where a queued run stands in line."""

import time
from functools import lru_cache

from containerrun.record.history import History
from containerrun.record.layout import RunDir
from containerrun.text import counted


@lru_cache(maxsize=1)
def _reasons(_second: int) -> dict[str, str]:
    """By the plan's uid. `ps` asks about every run in the line, which is read only once for them all."""
    from containerrun.gpu.line import waiting

    return {
        place.waiter.uid: f"number {place.number} in line for {counted(place.waiter.gpus, 'GPU')}"
        for place in waiting()
    }


def place_in_line(run: RunDir, history: History) -> str | None:
    queued = history.waiting
    if not queued or history.outcome:
        return None
    if reason := _reasons(int(time.monotonic())).get(run.plan.uid):
        return reason
    if queued.parallel:
        return f"its sweep runs {counted(queued.parallel, 'trial')} at a time"
    return None if not queued.process or queued.process.is_local else f"in line on {queued.process.host}"
