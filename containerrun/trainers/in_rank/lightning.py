"""Follows Lightning from inside a rank, under either of its names."""

from __future__ import annotations

import functools
import inspect
import math
import os
import pickle
import re
import signal
import sys
from importlib import import_module
from typing import Any

from . import launchers, lightning_saving, rank, training

_TRAIN_LOSS = re.compile(r"(train(ing)?[_/])?loss(_step)?")
_OF_TRAINING = re.compile(rf"{_TRAIN_LOSS.pattern}|.*_step|step|epoch")
_VALIDATION = re.compile(r"val(?:id|idation)?[_/](\w+?)(?:_epoch)?(?:/dataloader_idx_0)?")
_MOST_NAMES = 64


def _total(trainer: Any) -> int | None:
    if len(trainer.optimizers) > 1:  # each one's steps count, and the estimate knows only of batches
        return int(trainer.max_steps) if trainer.max_steps > 0 else None
    total = trainer.estimated_stepping_batches
    return int(total) if 0 < total < math.inf else None


def _loss(trainer: Any, model: Any, outputs: Any) -> dict[str, float]:
    loss = outputs.get("loss") if isinstance(outputs, dict) else outputs
    if loss is not None:
        return {"loss": loss.item() * (trainer.accumulate_grad_batches if model.automatic_optimization else 1)}
    logged = [value for name, value in trainer.callback_metrics.items() if _TRAIN_LOSS.fullmatch(name)]
    return {"loss": float(logged[0])} if logged else {}


def _figures(metrics: dict[str, Any]) -> dict[str, float]:
    named = {name: value for name, value in metrics.items() if not _OF_TRAINING.fullmatch(name)}
    return {name: float(value) for name, value in named.items() if value.numel() == 1 and math.isfinite(value)}


class _Steps:
    """A callback with no state, so a checkpoint loads without it."""

    def __init__(self) -> None:
        self._progress = training.Progress()
        self._sent: dict[str, float] = {}
        self._end: tuple[int, int | None] | None = None
        """The last step and the total. Testing the best checkpoint may set the trainer's own back."""

    def _new(self, metrics: dict[str, Any]) -> dict[str, float]:
        """Returns what has been logged since it was last sent, but for validation, which has its own time."""
        names = [name for name in metrics if not _VALIDATION.fullmatch(name)][:_MOST_NAMES]
        figures = _figures({name: metrics[name] for name in names})
        values = {name: value for name, value in figures.items() if self._sent.get(name) != value}
        self._sent.update(values)
        return values

    def setup(self, trainer: Any, model: Any, stage: str) -> None:
        if stage == "fit" and not trainer.fast_dev_run:
            lightning_saving.follow(trainer, self)

    def teardown(self, trainer: Any, *_: Any, **__: Any) -> None:
        lightning_saving.let_go(trainer)

    @rank.harmless
    def on_load_checkpoint(self, trainer: Any, model: Any, checkpoint: dict[str, Any]) -> None:
        if saver := lightning_saving.of(trainer):
            saver.load(checkpoint)

    def on_save_checkpoint(self, trainer: Any, model: Any, checkpoint: dict[str, Any]) -> None:
        if (saver := lightning_saving.of(trainer)) and saver.records:
            checkpoint[lightning_saving.KEY] = saver.records

    @rank.harmless
    def on_train_start(self, trainer: Any, model: Any) -> None:
        if trainer.is_global_zero:
            training.note("began", "lightning")

    @rank.harmless
    def on_train_batch_end(self, trainer: Any, model: Any, outputs: Any, *_: Any, **__: Any) -> None:
        if trainer.is_global_zero and self._progress.is_due(trainer.global_step, total := _total(trainer)):
            values = {**self._new(trainer.callback_metrics), **_loss(trainer, model, outputs)}
            self._progress.tell(trainer.global_step, total, values, model)

    @rank.harmless
    def on_validation_end(self, trainer: Any, model: Any) -> None:
        metrics = trainer.callback_metrics  # on every rank, as it may have to be reduced
        if trainer.is_global_zero and trainer.state.fn == "fit" and not trainer.sanity_checking:
            self._sent.update(figures := _figures(metrics))
            values = {
                f"val_{match[1]}" if (match := _VALIDATION.fullmatch(name)) else name: value
                for name, value in figures.items()
            }
            if values:
                self._progress.tell(trainer.global_step, _total(trainer), values, model)

    @rank.harmless
    def on_train_end(self, trainer: Any, model: Any) -> None:
        metrics = trainer.callback_metrics
        if trainer.is_global_zero:
            self._end = trainer.global_step, _total(trainer)
            if values := self._new(metrics):
                self._progress.tell(*self._end, values, model)
            self._progress.finish(*self._end, model)

    @rank.harmless
    def on_test_end(self, trainer: Any, model: Any) -> None:
        metrics = trainer.callback_metrics
        if self._end and (values := self._new(metrics)):
            self._progress.tell(*self._end, values, model)

    def on_exception(self, trainer: Any, model: Any, exception: Any) -> None:
        lightning_saving.let_go(trainer)
        if type(exception).__name__ == "SIGTERMException":
            exception.code = 128 + signal.SIGTERM  # it would exit 0, like a run that has finished


@rank.harmless
def _prepare(trainer: Any, callback: type) -> None:
    trainer.callbacks[:] = [callback(), *(known for known in trainer.callbacks if not isinstance(known, _Steps))]
    # Where the log folder has no version (no logger, or W&B's), LightningCLI refuses the last attempt's config.yaml.
    for known in trainer.callbacks if training.IS_LATER_ATTEMPT else ():
        if hasattr(known, "save_config") and hasattr(known, "overwrite"):
            known.overwrite = True


@rank.harmless
def _give_shape(settings: dict[str, Any]) -> None:
    """Gives a Trainer the run's ranks and nodes, where the script has left them at their defaults."""
    environ = os.environ
    # Slurm's tasks are nodes here. This name is Lightning's own way to be told not to count them as ranks.
    if "SLURM_NTASKS" in environ:
        environ["SLURM_JOB_NAME"] = "interactive"
    ranks = int(environ.get("LOCAL_WORLD_SIZE", 1))
    nodes = int(environ.get("WORLD_SIZE", ranks)) // ranks
    if environ.get(launchers.VARIABLE, "").startswith(("own", "per-node")):
        nodes = int(environ["NNODES"])
    if ranks > 1 and settings.get("devices", "auto") == "auto" and "PL_TRAINER_DEVICES" not in environ:
        settings["devices"] = ranks
    # One device is how a script tests on its first rank alone.
    is_alone = ranks > 1 and settings.get("devices") == 1
    if nodes > 1 and settings.get("num_nodes", 1) == 1 and not is_alone and "PL_TRAINER_NUM_NODES" not in environ:
        settings["num_nodes"] = nodes


@rank.harmless
def _settle_ranks(trainer: Any) -> None:
    """Lets Lightning start its own ranks where we started one, and warns if the two counts of ranks differ."""
    environ, expected = os.environ, trainer.num_nodes * trainer.num_devices
    if environ.get("LOCAL_WORLD_SIZE") == "1" and trainer.num_devices > 1 and "TORCHELASTIC_RUN_ID" not in environ:
        for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"):
            environ.pop(name, None)
    elif "LOCAL_WORLD_SIZE" in environ and (started := int(environ.get("WORLD_SIZE", expected))) != expected:
        print(
            f"{rank.PREFIX}warning: the run has a world size of {started}, but the Trainer's num_nodes x devices is "
            f'{expected}. Make them agree, or set launcher = "per-node" to have Lightning start the ranks.',
            file=sys.stderr,
        )


def _folder(trainer: Any) -> Any:
    """Returns where it saves. Unless the script has said so, that is known only once `fit` has begun."""
    return getattr(getattr(trainer, "checkpoint_callback", None), "dirpath", None)


def _is_given(path: Any) -> bool:
    """Whether it is the checkpoint that the run is to go on from: its own, or the one of --from-checkpoint."""
    given = os.environ.get("CR_CHECKPOINT")
    return bool(given and isinstance(path, (str, os.PathLike)) and os.path.realpath(path) == os.path.realpath(given))


def _attach_to_cli(cli: Any) -> None:
    """Keeps LightningCLI from failing on a checkpoint whose hyperparameters are not all plain values."""
    original = getattr(cli, "_parse_ckpt_path", None)

    def parse_ckpt_path(self: Any) -> None:
        try:
            original(self)  # type: ignore[misc]
        except pickle.UnpicklingError:  # the command line still has them
            if not _is_given(self.config[self.config.subcommand].get("ckpt_path")):
                raise

    if original:
        cli._parse_ckpt_path = parse_ckpt_path


def attach(module: Any) -> None:
    if training.STAY_OUT in os.environ:
        return
    training.note_presence()
    if module.__name__.endswith(".cli"):
        _attach_to_cli(module.LightningCLI)
        return
    package = module.__name__.rsplit(".", 2)[0]
    # ddp_spawn pickles the callbacks, so the class needs a name in this module.
    name = "Steps" if package == "lightning.pytorch" else "StandaloneSteps"
    bases = (_Steps, import_module(f"{package}.callbacks").Callback)
    callback = globals()[name] = type(name, bases, {"__module__": __name__})
    original_init, original_fit = module.Trainer.__init__, module.Trainer.fit
    original_save = module.Trainer.save_checkpoint
    signature = inspect.signature(original_fit)

    @functools.wraps(original_init)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        _give_shape(kwargs)
        original_init(self, *args, **kwargs)
        _settle_ranks(self)

    @functools.wraps(original_fit)
    def fit(*args: Any, **kwargs: Any) -> Any:
        call = signature.bind(*args, **kwargs)
        if any(getattr(known, "_early_exit", False) for known in args[0].callbacks):  # it is the Tuner's trial
            return original_fit(*args, **kwargs)
        _prepare(args[0], callback)
        if checkpoint := training.begin("lightning", _folder(args[0])):
            call.arguments["ckpt_path"] = checkpoint
        # From 2.6 it would refuse an object among the hyperparameters.
        is_unsaid = "weights_only" in signature.parameters and call.arguments.get("weights_only") is None
        if is_unsaid and _is_given(call.arguments.get("ckpt_path")):
            call.arguments["weights_only"] = False
        result = original_fit(*call.args, **call.kwargs)
        training.note("ended", "lightning", _folder(args[0]))
        return result

    @functools.wraps(original_save)
    def save_checkpoint(self: Any, filepath: Any, *args: Any, **kwargs: Any) -> Any:
        result = original_save(self, filepath, *args, **kwargs)
        if self.is_global_zero and not os.path.basename(str(filepath)).startswith("."):  # the Tuner's are hidden
            training.note_saved(str(filepath))
        return result

    module.Trainer.__init__, module.Trainer.fit, module.Trainer.save_checkpoint = init, fit, save_checkpoint
    lightning_saving.attach(package)
