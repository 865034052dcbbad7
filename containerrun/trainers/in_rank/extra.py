"""Looks after the checkpoints that are saved on request: there must be room for one, and only the last two stay."""

from __future__ import annotations

import glob
import json
import os
import shutil
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from . import asked, channel
from .rank import harmless

NAME = "on-request"
"""A file of this name marks such a folder of Hugging Face's. The names of Lightning's start with it."""
_LIST = os.path.join(os.path.dirname(os.path.dirname(__file__)), "extra.jsonl")
"""It is kept over all attempts. A line has a path and its size, which is 0 until it is whole."""
_KEPT = 2
_LEAST_FREE = 64 << 20


def is_extra(path: str) -> bool:
    return os.path.basename(path).startswith(NAME + "-") or os.path.exists(os.path.join(path, NAME))


def gathered(value: Any, world_size: int) -> list[Any]:
    """Returns every rank's value, once all have come this far."""
    distributed = sys.modules["torch"].distributed
    if world_size < 2 or not (distributed.is_available() and distributed.is_initialized()):
        return [value]
    values = [None] * distributed.get_world_size()
    distributed.all_gather_object(values, value)
    return values


def size_of_state(model: Any, optimizers: Iterable[Any]) -> int:
    """Estimates a checkpoint's bytes from the tensors that this rank knows."""
    states = (state for optimizer in optimizers for state in getattr(optimizer, "state", {}).values())
    values = (value for state in states if isinstance(state, dict) for value in state.values())
    # An adapter's checkpoint leaves out the frozen weights.
    weights = (weight for weight in model.parameters() if weight.requires_grad or not hasattr(model, "peft_config"))
    tensors = [value for value in (*weights, *model.buffers(), *values) if hasattr(value, "element_size")]
    return sum(getattr(tensor, "ds_numel", tensor.numel()) * tensor.element_size() for tensor in tensors)


@harmless
def tell_size(estimate: Callable[[], int]) -> None:
    """Reports a checkpoint's likely size, from which the timer guesses what the first one will cost."""
    channel.report(asked.KIND, what="size", state_bytes=estimate())


def size_on_disk(path: str) -> int:
    files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    return sum(map(os.path.getsize, files or [path]))


def _listed() -> dict[str, int]:
    """Returns the sizes of this run's that are still there, oldest first."""
    sizes: dict[str, int] = {}
    with suppress(OSError), open(_LIST) as file:
        for line in file:
            with suppress(ValueError, TypeError):  # the rank was killed in mid-line
                path, size = json.loads(line)
                sizes.pop(path, None)
                sizes[path] = size
    return {path: size for path, size in sizes.items() if os.path.exists(path) and is_extra(path)}


def _add_to_list(path: str, size: int) -> None:
    with open(_LIST, "a") as file:
        file.write("\n" + json.dumps([path, size]))


def _remove(path: str) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(path) if os.path.isdir(path) else os.remove(path)


def _being_read() -> set[str]:
    """Returns the names of those that an `on_checkpoint` stage is working on."""
    names = set()
    for name in glob.glob(f"{glob.escape(os.path.dirname(channel.FOLDER))}/*/reading") if channel.FOLDER else ():
        with suppress(OSError), open(name) as file:
            names.add(os.path.basename(file.read().strip()))
    return names


def _keep_last(count: int) -> None:
    sizes, spared = _listed(), _being_read()
    for path in sizes.keys() - [path for path, size in sizes.items() if size][-count:]:
        if os.path.basename(path) not in spared:
            _remove(path)


def lack_of_room(path: str, estimate: int) -> str:
    """Says why there is no room for this checkpoint and one more, which may be the script's own, or nothing."""
    folder = os.path.dirname(path)
    os.makedirs(folder, exist_ok=True)
    size = max(_listed().values(), default=0) or estimate
    needed = 2 * size + _LEAST_FREE
    if shutil.disk_usage(folder).free < needed:
        _keep_last(1)
    free = shutil.disk_usage(folder).free
    return f"{folder} has {free >> 20} MiB free, and {needed >> 20} MiB are needed" if free < needed else ""


@harmless
def _finish(path: str, is_whole: bool) -> None:
    if is_whole:
        _add_to_list(path, size_on_disk(path))
    _keep_last(_KEPT)


def on_all(action: Callable[[], str | None], world_size: int) -> str:
    """Does something on every rank, and gives each of them the first problem that any had."""
    try:
        problem = action()
    except Exception as error:
        problem = f"{type(error).__name__}: {error}"
    return next(filter(None, gathered(problem, world_size)), "")


def save(path: str, write: Callable[[], None], estimate: Callable[[], int], world_size: int, is_writer: bool) -> str:
    """Has all ranks write one. Returns why they could not, or nothing."""

    def prepare() -> str:
        problem = lack_of_room(path, estimate()) if is_writer else ""
        if is_writer and not problem:
            _add_to_list(path, 0)
        return problem

    if problem := on_all(prepare, world_size):
        return problem
    problem = on_all(write, world_size)
    if is_writer:
        _finish(path, not problem)
    return problem
