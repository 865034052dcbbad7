"""What the hooks share: step lines, the list of saved checkpoints, and the checkpoint to resume from."""

from __future__ import annotations

import functools
import math
import os
import sys
import time
from collections.abc import Callable

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

PREFIX = "containerrun: "
GREETING = "following the trainer"
SAVED_LIST = "saved.jsonl"
GIVE_CHECKPOINT = "CONTAINERRUN_GIVE_CHECKPOINT"
CAN_RESUME = "CONTAINERRUN_CAN_RESUME"
_FIRST_STEPS = 50
_last_line = time.monotonic()
_has_resumed = False


def say(text: str) -> None:
    global _last_line
    _last_line = time.monotonic()
    if tqdm := sys.modules.get("tqdm"):
        tqdm.tqdm.write(PREFIX + text, file=sys.stderr)  # on a line of its own, and not at the end of a bar
    else:
        print(PREFIX + text, file=sys.stderr, flush=True)


def quiet_seconds() -> float:
    return time.monotonic() - _last_line


def harmless(function: Callable[..., None]) -> Callable[..., None]:
    """Wraps a hook so that an error in it is printed once, and never reaches the trainer."""
    told = False

    @functools.wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> None:
        nonlocal told
        try:
            function(*args, **kwargs)
        except Exception as error:
            if not told:
                told = True
                print(f"{PREFIX}passed over in {function.__name__}: {error!r}", file=sys.stderr)

    return guarded


def before(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Has the hook called before a library's function, with the same arguments."""
    function, hook = getattr(owner, name), harmless(hook)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        hook(*args, **kwargs)
        return function(*args, **kwargs)

    setattr(owner, name, watched)


def after(owner: Any, name: str, hook: Callable[..., None]) -> None:
    """Has the hook called once a library's function has returned, with the same arguments."""
    function, hook = getattr(owner, name), harmless(hook)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        hook(*args, **kwargs)
        return result

    setattr(owner, name, watched)


def has_nan_weights(model: Any) -> bool:
    """Tells whether this rank's share of the weights has a NaN. The other ranks would not join a collective."""
    shares = (getattr(weight, "_local_tensor", weight) for weight in model.parameters() if weight.requires_grad)
    return any(share.device.type != "meta" and bool(share.isnan().any()) for share in shares)


class StepLines:
    """Prints each of the first steps, and then one a second at most, since reading a loss waits for the GPU."""

    def __init__(self) -> None:
        self._count = 0
        self._was_finite = True

    def is_due(self, step: int, total: int | None) -> bool:
        return self._count < _FIRST_STEPS or step == total or quiet_seconds() >= 1

    def print(self, step: int, total: int | None, values: dict[str, float], model: Any) -> None:
        self._count += 1
        if "loss" in values:
            is_finite = math.isfinite(values["loss"] + values.get("grad_norm", 0))
            if not is_finite and has_nan_weights(model):
                values = {**values, "loss": math.nan}
            elif not is_finite and self._was_finite:  # a batch without labels, or an overflow in fp16
                values = {name: value for name, value in values.items() if math.isfinite(value)}
            self._was_finite = is_finite
        place = f"step {step}/{total}" if total else f"step {step}"
        say(" | ".join([place, *(f"{name} {value:.6g}" for name, value in values.items())]))

    def finish(self, step: int, total: int | None, model: Any) -> None:
        """Prints the last step, with a NaN loss if the weights have become NaN since the last one was printed."""
        self.print(step, total, {"loss": math.nan} if has_nan_weights(model) else {}, model)


def _append(text: str) -> None:
    with open(os.path.join(os.path.dirname(os.path.dirname(__file__)), SAVED_LIST), "a") as file:
        file.write(text)


@harmless
def greet() -> None:
    """Tells the readers of the log and of the folder that they need not go by bars and names."""
    _append("")
    say(GREETING)


@harmless
def note_saved(path: str) -> None:
    """Lists a saved checkpoint with its time, which tells it from another run's under the same name."""
    import json

    if os.path.exists(path):
        _append("\n" + json.dumps([os.path.abspath(path), os.path.getmtime(path)]))


def checkpoint_to_give() -> str:
    """Returns the checkpoint to resume from, once: only a process's first training was the interrupted one."""
    global _has_resumed
    if _has_resumed or os.environ.get(GIVE_CHECKPOINT) != "1":
        return ""
    _has_resumed = True
    return os.environ.get("CR_CHECKPOINT", "")
