"""Between stages too, a host that drops off is waited for, for as long as `node_timeout`."""

import time
from collections.abc import Callable
from typing import TypeVar

from containerrun.backends.base import Executor
from containerrun.backends.direct.executor import DirectExecutor
from containerrun.driver.monitor import Monitor
from containerrun.errors import Unreachable

T = TypeVar("T")


def patiently(executor: Executor, monitor: Monitor, nodes: list[int], action: Callable[[], T]) -> T:
    """Do something that needs these nodes, and that is safe to repeat. Raises Over if one of them is lost."""
    if not (isinstance(executor, DirectExecutor) and executor.is_remote):
        return action()
    deadline = None
    while True:
        monitor.until(executor.ping(nodes))
        try:
            return action()
        except Unreachable:
            if deadline and time.monotonic() > deadline:
                raise
            deadline = deadline or time.monotonic() + executor.plan.config.node_timeout
            time.sleep(0.2)
