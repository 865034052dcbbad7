"""Gives a supervisor what it needs to end its task with no driver: a time limit, and a mark for its processes."""

import math
import time

from containerrun.nodes.task import Task
from containerrun.record import events
from containerrun.record.history import read_history
from containerrun.record.journal import RUN_TIMEOUT, STAGE_TIMEOUT
from containerrun.record.layout import RunDir
from containerrun.record.processes import process_mark

_DRIVER_FIRST_SECONDS = 2
"""A driver that is alive stops all nodes and stages at once, so it is given the time to."""


def limit_values(run: RunDir, task: Task) -> dict[str, str]:
    """Return the values for job.sh."""
    plan, seconds_left = run.plan, {}
    if plan.config.timeout:
        attempt = read_history(run).last(events.AttemptStarted)
        seconds_left[RUN_TIMEOUT] = plan.config.timeout - max(0, time.time() - attempt.seconds if attempt else 0)
    if (timeout := plan.stage(task.stage).timeout) and not plan.stage(task.stage).service:  # its limit is to be ready
        seconds_left[STAGE_TIMEOUT] = timeout
    values = {"mark": process_mark(plan.uid, task.name)}
    if seconds_left:
        first = min(seconds_left, key=seconds_left.__getitem__)
        values |= {"time_limit": str(math.ceil(seconds_left[first]) + _DRIVER_FIRST_SECONDS), "time_limit_is": first}
    return values
