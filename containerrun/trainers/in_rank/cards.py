"""A rank fails when it asks for a GPU and the run says nothing of GPUs, or when it takes one that is not the run's.

torch asks when the script, or a library that it calls, looks for a card or uses one. JAX and TensorFlow ask when they
first compute, unless they were told to use the CPU. nodes/rank_cards.py sees to compiled programs.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType
    from typing import Any

HELD = "CONTAINERRUN_CARDS"
"""CUDA_VISIBLE_DEVICES as we set it. It is unset on a machine without cards."""
CONFINED = "CONTAINERRUN_NO_OTHER_CARDS"
GPUS_UNSAID = "CONTAINERRUN_GPUS_UNSAID"
FAILS = "containerrun: error: "
ASKS = "asks for a GPU, and the run has no gpus key"
TAKES = "names a GPU that the run does not hold"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_LIGHTNING = ("lightning", "pytorch_lightning", "lightning_fabric")
_LIGHTNING_CHOOSES = ("_auto_accelerator", "_gpu_accelerator_backend")


def fail(text: str, parent: int = 0) -> None:
    """Prints an error and ends the process. A script that falls back to the CPU would catch an exception."""
    import signal
    from contextlib import suppress

    with suppress(Exception):
        sys.stdout.flush()
    with suppress(OSError):
        os.write(2, f"{FAILS}{text}\n".encode(errors="replace"))
        if parent:  # which need not look at how this process ended
            os.kill(parent, signal.SIGTERM)
    os._exit(2)


def unsaid_message(who: str, count: int) -> str:
    return f"{who} {ASKS}. Add gpus = {count} to the run, or gpus = 0 to use the CPU."


def _check_named(value: str) -> None:
    held = os.environ[HELD].split(",") + os.environ.get("CR_GPU_UUIDS", "").split(",")
    names = [name.strip() for name in value.split(",") if name.strip()]
    if not names or not (names[0].isdigit() or names[0].startswith("GPU-")):  # as -1, which hides them all
        return
    # CUDA stops at the first that does not exist.
    reached = names[:1] if CONFINED in os.environ else names
    if any(name not in held and not (name[:4] == "GPU-" and name in ",".join(held)) for name in reached):
        numbers = f", or set gpus = [{', '.join(names)}]" * (CONFINED not in os.environ and names[0].isdigit())
        fix = f"Remove what sets it, so that it stays {os.environ[HELD]}{numbers}."
        fail(f"{_VISIBLE}={value} {TAKES}. {fix if os.environ[HELD] else f'Remove it, and set gpus = {len(names)}.'}")


def _asking_line(frame: FrameType | None) -> str:
    """Returns the user's file and line that asked for a GPU, or nothing if a library did so as it was imported."""
    place = ""
    while frame:
        file = frame.f_code.co_filename
        is_library = "-packages/" in file or file.startswith(("<", os.path.dirname(os.__file__)))
        if not is_library and not place and "containerrun_hooks" not in file:
            place = f"{os.path.basename(file)}:{frame.f_lineno}"
        if frame.f_code.co_name == "<module>":
            return "" if is_library and frame.f_globals.get("__name__") != "__main__" else place or "the script"
        frame = frame.f_back
    return place or "the script"


def _has_chosen_cpu() -> bool:
    """Tells whether the script chose the CPU, as by Hugging Face's `use_cpu`. Libraries still look for cards then."""
    state = getattr(getattr(sys.modules.get("accelerate.state"), "PartialState", None), "_shared_state", {})
    return bool(state.get("_cpu")) or os.environ.get("ACCELERATE_USE_CPU", "").lower() == "true"


def _on_asking(caller: FrameType) -> None:
    visible = os.environ.get(_VISIBLE, "")
    if HELD not in os.environ or not (visible or GPUS_UNSAID in os.environ) or not (asker := _asking_line(caller)):
        return
    _check_named(visible)
    if not (visible or _has_chosen_cpu()):
        fail(unsaid_message(asker, int(os.environ.get("LOCAL_WORLD_SIZE", 1))))


def _watch(owner: Any, name: str, counts: Callable[[FrameType], bool]) -> None:
    import functools

    from .rank import harmless

    if not (function := getattr(owner, name, None)):
        return
    on_asking = harmless(_on_asking)

    @functools.wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        if counts(caller := sys._getframe(1)):
            on_asking(caller)
        return function(*args, **kwargs)

    setattr(owner, name, watched)


def _chooses_device(caller: FrameType) -> bool:
    """Tells whether a call picks a device. torch also looks for cards in a step, and Lightning on "cpu"."""
    package = str(caller.f_globals.get("__name__")).partition(".")[0]
    frame: FrameType | None = caller
    while package in _LIGHTNING and frame and not frame.f_code.co_name.endswith(_LIGHTNING_CHOOSES):
        frame = frame.f_back
    return package != "torch" and frame is not None


def attach(module: Any) -> None:
    if HELD not in os.environ or os.environ[HELD]:  # with cards, what the script sets is checked as it does so
        return
    if module.__name__.endswith("data_parallel"):  # without cards it computes on the CPU
        _watch(module, "_get_available_device_type", lambda _: True)
    elif module.__name__.startswith("torch"):
        for name in ("is_available", "device_count", "current_accelerator", "set_device"):
            _watch(module, name, _chooses_device)
        _watch(module, "_lazy_init", lambda _: True)
    elif module.__name__.startswith("jax"):  # it takes a card for whatever it computes, and so does TensorFlow
        config = getattr(module.config, "config", module.config)
        _watch(module, "backends", lambda _: "cpu" not in (config.jax_platforms, os.environ.get("JAX_PLATFORM_NAME")))
    else:
        _watch(module.Context, "_initialize_physical_devices", lambda _: True)


def start() -> None:
    set_variable = type(os.environ).__setitem__

    def set_and_check(self: Any, name: Any, value: Any) -> None:
        set_variable(self, name, value)
        if name == _VISIBLE and os.environ.get(HELD):
            from .rank import harmless

            harmless(_check_named)(value)
        elif name == _VISIBLE and not value:  # the script has chosen the CPU
            os.environ.pop(GPUS_UNSAID, None)

    type(os.environ).__setitem__ = set_and_check  # type: ignore[method-assign]
    if os.environ[HELD]:
        _check_named(os.environ.get(_VISIBLE, ""))
