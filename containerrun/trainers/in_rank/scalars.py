"""Reports the scalars that a script sends to TensorBoard or W&B.

Each is read only after that library has read it, so a tensor on a GPU is never waited for.
"""

from __future__ import annotations

import atexit
import os
from contextlib import suppress
from time import monotonic
from typing import Any

from .channel import report
from .rank import after, harmless
from .steps import count, least_gap

_MOST_NAMES, _FIRST_VALUES = 64, 200
_seen: dict[str, tuple[int, float]] = {}
"""By name: how many values have been reported, and when the last was."""
_held: dict[str, float] = {}
"""The latest of those that came too fast."""
_given_step: int | None = None
_pid = os.getpid()


def _number(value: Any) -> float | None:
    if isinstance(value, (int, float)):
        return float(value)
    if hasattr(value, "item") and all(size == 1 for size in getattr(value, "shape", (0,))):
        with suppress(TypeError, ValueError, RuntimeError):
            return float(value.item())
    return None


def _send(values: dict[str, float]) -> None:
    count.tell()
    report("scalars", values=values, step=_given_step)


@harmless
def flush() -> None:
    if _held and _pid == os.getpid():
        _send(dict(_held))
        _held.clear()


def _add(given: dict[Any, Any], step: Any) -> None:
    global _given_step
    now, due = monotonic(), {}
    gap = least_gap(now)
    for name, value in given.items():
        is_wanted = name in _seen or (isinstance(name, str) and (len(_seen) < _MOST_NAMES or "loss" in name.lower()))
        if not is_wanted or (number := _number(value)) is None:
            continue
        reported, when = _seen.get(name, (0, 0.0))
        if reported < _FIRST_VALUES or now - when >= gap:
            due[name], _seen[name] = number, (reported + 1, now)
            _held.pop(name, None)
        else:
            _held[name] = number
    if type(step) is int:
        _given_step = step
    if due:
        _send(due)


def _add_scalar(writer: Any, tag: str, scalar_value: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
    _add({tag: scalar_value}, global_step)


def _add_scalars(writer: Any, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, *_: Any, **__: Any) -> None:
    _add({f"{main_tag}/{tag}": value for tag, value in tag_scalar_dict.items()}, global_step)


def _flat(data: dict[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in data.items():
        flat.update(_flat(value, f"{prefix}{name}/") if isinstance(value, dict) else {f"{prefix}{name}": value})
    return flat


def _log(run: Any, data: Any, step: Any = None, *_: Any, **__: Any) -> None:
    _add({name: value for name, value in _flat(data).items() if not name.startswith("_")}, step)


def attach(module: Any) -> None:
    atexit.register(flush)
    if hasattr(module, "SummaryWriter"):
        after(module.SummaryWriter, "add_scalar", _add_scalar)
        after(module.SummaryWriter, "add_scalars", _add_scalars)
    else:
        after(module.Run, "log", _log)
