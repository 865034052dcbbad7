"""rich draws no bar into a file, so say how far a bar has come whenever it moves in an otherwise quiet rank.

Forcing rich to draw would flood the log, and from a thread that goes on drawing when the rank has hung.
"""

from __future__ import annotations

import functools
from typing import Any

from . import rank

_QUIET_SECONDS = 1.5


@rank.harmless
def _tell(progress: Any, task_id: int) -> None:
    task = progress._tasks[task_id]
    if progress.disable or progress.console.is_terminal or rank.quiet_seconds() < _QUIET_SECONDS:
        return
    if getattr(task, "containerrun_told", 0) != task.completed:
        task.containerrun_told = task.completed
        total = f" of {task.total:.0f}" if task.total else ""
        rank.say(f"{task.description} is at {task.completed:.0f}{total}")


def _telling(method: Any) -> Any:
    @functools.wraps(method)
    def move(self: Any, task_id: int, *args: Any, **kwargs: Any) -> Any:
        result = method(self, task_id, *args, **kwargs)
        _tell(self, task_id)
        return result

    return move


def attach(module: Any) -> None:
    module.Progress.update = _telling(module.Progress.update)
    module.Progress.advance = _telling(module.Progress.advance)
