"""What the hooks of Hugging Face and Lightning share: reporting steps, listing saves, and passing the checkpoint."""

from __future__ import annotations

import json
import math
import os
import re
import sys
import time
import zlib
from contextlib import suppress
from typing import Any

from . import extra
from .channel import RANK, report
from .rank import harmless

SAVED_LIST, TRAININGS = "saved.jsonl", "trainings"
"""These are kept over all attempts. A line of the second has what happened, the attempt, the trainer and a key,
or else stands for the folder and the fold of a training that has finished."""
GIVE_CHECKPOINT = "CONTAINERRUN_GIVE_CHECKPOINT"
STAY_OUT = "CONTAINERRUN_GENERIC"
_FOLDER = os.path.dirname(os.path.dirname(__file__))
_ATTEMPT = os.environ.get("CR_ATTEMPT", "1")
IS_LATER_ATTEMPT = _ATTEMPT != "1"
_SEARCHES = ("optuna.", "ray.tune.", "hyperopt.", "skopt.", "wandb.agents.")
_COUNTS_FOLDS = r"(?i)((\w*_)?(k?fold|split|seed|repeat|trial|member)(_?(id|idx|index|no))?=.*|[ijk]=\d+)"
_FIRST_STEPS = 50
_fold = 0
count = 0
"""How many trainings this process has begun."""


def _append(name: str, text: str) -> None:
    with open(os.path.join(_FOLDER, name), "a") as file:
        file.write(text)


@harmless
def note_presence() -> None:
    """Shows that the hook runs, so that the script needs no flag, and only the listed checkpoints are its own."""
    _append(SAVED_LIST, "")


def _is_listed(*starts: str) -> bool:
    with suppress(OSError), open(os.path.join(_FOLDER, TRAININGS)) as file:
        return any(line.startswith(starts) for line in file)
    return False


def _is_a_trial() -> bool:
    """Tells whether a search has called for this training. It would give the next attempt other settings."""
    frame: Any = sys._getframe()
    while frame and not str(frame.f_globals.get("__name__")).startswith(_SEARCHES):
        frame = frame.f_back
    return frame is not None


def _which_fold() -> int:
    """Sums up the variables with which the script's own loop would tell one training from the next."""
    frame: Any = sys._getframe()
    found = set()
    while frame := frame.f_back:
        if "-packages/" not in frame.f_code.co_filename:
            own = dict(frame.f_locals)
            for values in (own, *(vars(value) for value in own.values() if type(value).__name__ == "Namespace")):
                plain = (item for item in values.items() if type(item[1]).__name__ in ("int", "int64", "str"))
                found |= {text for name, value in plain if re.fullmatch(_COUNTS_FOLDS, text := f"{name}={value}")}
    return zlib.crc32(ascii(sorted(found)).encode())


def _finished(folder: Any) -> str:
    return f"finished {zlib.crc32(os.fsencode(os.path.realpath(folder)))}"


def _is_anothers(checkpoint: str, folder: Any) -> bool:
    """Tells whether it is of another training that has finished, such as a fold that is now skipped."""
    theirs = _finished(os.path.dirname(checkpoint))
    if folder and theirs != _finished(folder):
        return _is_listed(f"{theirs} ", f"{theirs}\n")
    return _is_listed(f"{theirs} ") and not _is_listed(f"{theirs} {_fold}\n")


def begin(trainer: str, folder: Any) -> str:
    """Reports a training, and returns the checkpoint for it. Only an attempt's first is the one that was cut off.

    `folder` is where it saves, if the script has said so.
    """
    global count, _fold
    count += 1
    with suppress(Exception):
        _fold = _which_fold()
    report("trainer", name=trainer)
    checkpoint = os.environ.get("CR_CHECKPOINT", "") if count == 1 else ""
    if os.environ.get(GIVE_CHECKPOINT) == "1":
        return "" if _is_listed(f"ended {_ATTEMPT} ") or _is_anothers(checkpoint, folder) else checkpoint
    # A script that finds its own checkpoints does not know of those that were saved on request.
    is_ours = IS_LATER_ATTEMPT and checkpoint and extra.is_extra(checkpoint)
    return checkpoint if is_ours and not _is_listed("ended ", "trial ") else ""


@harmless
def note(what: str, trainer: str, finished_in: Any = None) -> None:
    """Lists a training. Its key stays the same only if a launcher starts that very training again."""
    what = "trial" if what == "began" and _is_a_trial() else what
    key = zlib.crc32(ascii((sys.argv, count, RANK, os.environ.get("CUDA_VISIBLE_DEVICES"))).encode())
    finished = f"{_finished(finished_in)} {_fold}\n" if finished_in else ""
    _append(TRAININGS, f"{what} {_ATTEMPT} {trainer} {key}\n{finished}")


@harmless
def note_saved(path: str) -> None:
    """Lists a saved checkpoint with its time, which tells it from another run's under the same name."""
    if os.path.exists(path):
        _append(SAVED_LIST, "\n" + json.dumps([os.path.abspath(path), os.path.getmtime(path)]))


def _has_nan_weights(model: Any) -> bool:
    """Tells whether this rank's share of the weights has a NaN. The other ranks would not join a collective."""
    shares = (getattr(weight, "_local_tensor", weight) for weight in model.parameters() if weight.requires_grad)
    return any(share.device.type != "meta" and bool(share.isnan().any()) for share in shares)


class Progress:
    """Reports each of the first steps, and then one a second at most, since reading a loss waits for the GPU."""

    def __init__(self) -> None:
        self._count, self._last_time = 0, 0.0
        self._was_finite = True

    def is_due(self, step: int, total: int | None) -> bool:
        return self._count < _FIRST_STEPS or step == total or time.monotonic() - self._last_time >= 1

    def tell(self, step: int, total: int | None, values: dict[str, float], model: Any) -> None:
        self._count, self._last_time = self._count + 1, time.monotonic()
        if "loss" in values:
            is_finite = math.isfinite(values["loss"] + values.get("grad_norm", 0))
            if not is_finite and _has_nan_weights(model):
                values = {**values, "loss": math.nan}
            elif not is_finite and self._was_finite:  # a batch without labels, or an overflow in fp16
                values = {name: value for name, value in values.items() if math.isfinite(value)}
            self._was_finite = is_finite
        report("progress", step=step, total=total, values=values)

    def finish(self, step: int, total: int | None, model: Any) -> None:
        """Reports the last step, with a NaN loss if the weights have become NaN since the last report."""
        self.tell(step, total, {"loss": math.nan} if _has_nan_weights(model) else {}, model)
