"""Reports that a bar of rich has moved, as it draws none into a file. A long validation would look like a hang.

Forcing rich to draw would flood the log, and from a thread that goes on drawing when the rank has hung.
"""

from __future__ import annotations

import time
from typing import Any

from . import channel, rank

_EVERY_SECONDS = 1.5
_last_time = 0.0


def _tell(progress: Any, task_id: int, *_: Any, **__: Any) -> None:
    global _last_time
    if progress.disable or progress.console.is_terminal or time.monotonic() - _last_time < _EVERY_SECONDS:
        return
    task = progress._tasks[task_id]
    if getattr(task, "containerrun_told", 0) != task.completed:
        task.containerrun_told, _last_time = task.completed, time.monotonic()
        channel.report("bar", done=float(task.completed))


def attach(module: Any) -> None:
    rank.after(module.Progress, "update", _tell)
    rank.after(module.Progress, "advance", _tell)
