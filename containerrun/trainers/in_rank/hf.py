"""Follows the Hugging Face Trainer from inside a rank."""

from __future__ import annotations

import functools
import math
import os
from typing import Any

from . import hf_saving, rank, training

_NAMES = {"loss": "loss", "grad_norm": "grad_norm", "learning_rate": "lr", "eval_loss": "val_loss"}
_TOTALS = ("epoch", "total_flos", "train_loss", "step")


class StepCallback:
    """Reports steps and lists saves. It has no state to export, so it is in no checkpoint."""

    def __init__(self) -> None:
        self._progress = training.Progress()
        self._has_loss = False

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("on_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: None

    @rank.harmless
    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if saver := hf_saving.of_state(state):
            saver.begin_training()

    @rank.harmless
    def on_epoch_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if saver := hf_saving.of_state(state):
            saver.begin_epoch()

    @rank.harmless
    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if saver := hf_saving.of_state(state):
            saver.end_epoch()

    @rank.harmless
    def on_step_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        is_due = self._progress.is_due(state.global_step, state.max_steps)
        if state.is_world_process_zero and is_due and not control.should_log:
            self._progress.tell(state.global_step, state.max_steps, {}, model)

    @rank.harmless
    def on_log(self, args: Any, state: Any, control: Any, model: Any, logs: dict[str, Any], **_: Any) -> None:
        values = {
            _NAMES.get(name, name): float(value)
            for name, value in logs.items()
            if isinstance(value, (int, float))
            and not (name in _TOTALS or name.endswith(("_runtime", "_per_second")))
            and (name in ("loss", "grad_norm") or math.isfinite(value))
        }
        if not self._has_loss and logs.get("train_loss"):  # the run was shorter than logging_steps
            values["loss"] = logs["train_loss"]
        self._has_loss |= "loss" in values
        if state.is_world_process_zero and values:
            self._progress.tell(state.global_step, state.max_steps, values, model)

    @rank.harmless
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            training.note_saved(os.path.join(args.output_dir, f"checkpoint-{state.global_step}", "trainer_state.json"))

    @rank.harmless
    def on_train_end(self, args: Any, state: Any, control: Any, model: Any, **_: Any) -> None:
        if state.is_world_process_zero:
            self._progress.finish(state.global_step, state.max_steps, model)


@rank.harmless
def _prepare(trainer: Any) -> None:
    if trainer.is_world_process_zero():
        training.note("began", "hf")
    if not any(isinstance(callback, StepCallback) for callback in trainer.callback_handler.callbacks):
        trainer.add_callback(StepCallback())


def attach(module: Any) -> None:
    if training.STAY_OUT in os.environ:
        return
    training.note_presence()
    original = module.Trainer.train

    @functools.wraps(original)
    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        folder = getattr(getattr(self, "args", None), "output_dir", None)
        checkpoint = training.begin("hf", folder) or resume_from_checkpoint
        _prepare(self)
        with hf_saving.following(self, checkpoint):
            result = original(self, checkpoint, *args, **kwargs)
        training.note("ended", "hf", folder)
        return result

    module.Trainer.train = train
    hf_saving.attach(module)
