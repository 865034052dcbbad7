"""Reports each finished save with its step, and finds that step again when a later attempt loads the file."""

from __future__ import annotations

import functools
import glob
import json
import os
import sys
import threading
from contextlib import suppress
from typing import Any

from . import channel
from .rank import CAN_RESUME, after
from .steps import count

_MOST_KEPT = 256
_PID = os.getpid()
_IS_AGAIN = os.environ.get("CR_ATTEMPT", "1") != "1"
_saves: dict[str, dict[str, Any]] = {}
"""This process's latest, by the file that was written last in each."""
_loaded: list[tuple[str, os.stat_result]] = []


def _path(given: Any) -> str:
    name = given if isinstance(given, (str, bytes, os.PathLike)) else getattr(given, "name", None)
    return os.path.realpath(os.fsdecode(name)) if isinstance(name, (str, bytes, os.PathLike)) else ""


def _tell(save: dict[str, Any]) -> None:
    _saves.pop(save["file"], None)
    _saves[save["file"]] = save
    if len(_saves) > _MOST_KEPT:
        del _saves[next(iter(_saves))]
    count.tell()
    channel.report("saved", **save, began=count.began, program=os.path.basename("".join(sys.argv[:1])))


def note(given: Any, last_file: str = "") -> None:
    """Reports a file or a folder, if it is the training process that has saved it.

    A resumed script may save its checkpoint again before its first step, which must not make that one unknown.
    """
    is_training = count.pid == os.getpid()
    if not (is_training or _IS_AGAIN) or not (path := _path(given)) or path.endswith(".distcp"):
        return
    if not (is_training or path in _earlier_paths()):
        return
    file = path
    if os.path.isdir(path):
        inside = [name for name in _saves if name.startswith(path + "/")]
        file = f"{path}/{last_file}" if last_file else inside[-1] if inside else ""
    if os.path.isfile(file):
        # Training goes on while another thread saves.
        step = count.step if threading.current_thread() is threading.main_thread() else None
        if not is_training:  # a forked child's loads are its parent's, which may have trained since
            step = first_step(None, was_restored=True) if os.getpid() == _PID else None
        found = os.stat(file)
        _tell({"path": path, "step": step, "file": file, "size": found.st_size, "modified": found.st_mtime})


def before_rename(source: str, target: str) -> None:
    """Follows a save from its temporary name to its own."""
    source, target = (os.path.join(_path(os.path.dirname(path)), os.path.basename(path)) for path in (source, target))
    source, target = source.rstrip("/"), target.rstrip("/")
    for save in [save for save in _saves.values() if (save["path"] + "/").startswith(source + "/")]:
        del _saves[save["file"]]
        _tell({**save, **{key: target + save[key][len(source) :] for key in ("path", "file")}})


def _note_load(given: Any) -> None:
    if not count.pid and len(_loaded) < _MOST_KEPT and os.path.isfile(path := _path(given)):
        _loaded.append((path, os.stat(path)))


def _of_earlier_attempts(pattern: str) -> list[str]:
    attempt, stage = os.path.split(channel.FOLDER)
    found = glob.glob(f"{glob.escape(os.path.dirname(attempt))}/attempt*/{glob.escape(stage)}/{pattern}")
    return [path for path in found if not path.startswith(attempt + "/")]


def _earlier_saves() -> list[dict[str, Any]]:
    saves = []
    for name in (name for rank in {"0", channel.RANK} for name in _of_earlier_attempts(channel.file_name(rank))):
        with open(name, "rb") as file:
            for line in (line for line in file if line.startswith(b'{"kind":"saved"')):
                with suppress(ValueError):  # the rank was killed in mid-line
                    saves.append(json.loads(line))
    return saves


@functools.lru_cache(maxsize=1)
def _earlier_paths() -> set[str]:
    return {save["path"] for save in _earlier_saves()}


def first_step(of_optimizer: int | None, *, was_restored: bool) -> int | None:
    """Returns the step that training begins at, or None if it seems to have resumed and nothing says from where."""
    saves, steps, is_unsure = _earlier_saves() if _loaded else [], [], was_restored
    for path, found in _loaded:
        alike = [save for save in saves if save.get("size") == found.st_size]
        same = [save for save in alike if save["modified"] == found.st_mtime]
        known = {save["step"] for save in [save for save in same if save["file"] == path] or same}
        steps += list(known - {None}) if len(known) == 1 else []
        is_unsure |= bool(alike)  # it may be a copy
    if steps or of_optimizer is not None:
        return max(steps, default=of_optimizer)
    if CAN_RESUME in os.environ:
        is_unsure |= bool(os.environ.get("CR_CHECKPOINT")) or any(map(os.path.getsize, _of_earlier_attempts("*/saves")))
    return None if is_unsure else 0


def _opening(file: Any, mode: str) -> None:
    if "r" in mode:
        _note_load(file)


def _saving_state(accelerator: Any, output_dir: Any = None, *_: Any, **__: Any) -> None:
    note(output_dir)


def attach(module: Any) -> None:
    """Watches what writes.py does not: loading, and the saves that fill a folder."""
    name = module.__name__
    if name == "accelerate.accelerator":
        after(module.Accelerator, "save_state", _saving_state)
    elif name.endswith(".filesystem"):
        writer = getattr(module, "_FileSystemWriter", module.FileSystemWriter)
        after(writer, "finish", lambda self, *_, **__: note(self.path, ".metadata"))
        after(module.FileSystemReader, "read_metadata", lambda self, *_, **__: _note_load(f"{self.path}/.metadata"))
    elif _IS_AGAIN and name == "torch.serialization":
        # Not `load` itself, whose warnings name the line that called it.
        after(module, "_open_file_like", _opening)
    elif _IS_AGAIN:
        after(module, "load_file", lambda filename, *_, **__: _note_load(filename))
