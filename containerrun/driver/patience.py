"""Between stages too, a host that drops off is waited for, for as long as `node_timeout`."""

import time
from collections.abc import Callable
from typing import TypeVar

from containerrun.backends.base import Transport
from containerrun.backends.direct.executor import Direct
from containerrun.driver.monitor import Supervision
from containerrun.errors import Unreachable

T = TypeVar("T")


def patiently(transport: Transport, supervision: Supervision, nodes: list[int], action: Callable[[], T]) -> T:
    """Do something that needs these nodes, and that is safe to repeat. Raises Over if one of them is lost."""
    if not (isinstance(transport, Direct) and transport.is_remote):
        return action()
    deadline = None
    while True:
        supervision.until(transport.call_roll(nodes))
        try:
            return action()
        except Unreachable:
            if deadline and time.monotonic() > deadline:
                raise
            deadline = deadline or time.monotonic() + transport.plan.config.node_timeout
            time.sleep(0.2)
