"""Has Lightning save when it is asked, and go on from a checkpoint as if it had not stopped, in mid-epoch too.

`on_train_epoch_start` is then called again, and that epoch's averages cover only the rest of it. Before Lightning 2.5,
the script's own checkpoint from mid-epoch does not resume exactly.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import time
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

from . import asked, extra, rank, replay, training

KEY = "data_places"
"""In a checkpoint: each rank's record, as text."""


def _loaders(loop: Any) -> list[Any]:
    return list(loop._combined_loader.flattened) if loop._combined_loader is not None else []


class FitSaver:
    """Follows one call of `fit`."""

    def __init__(self, trainer: Any, callback: Any) -> None:
        self.callback = callback
        self.trainer, self._fit, self._epoch = trainer, trainer.fit_loop, trainer.fit_loop.epoch_loop
        self.place = replay.Place()
        self.pending: dict[str, Any] | None = None
        """The record that training is to go on from, until it has."""
        self.records: list[str] | None = None
        """Those of all ranks, while a checkpoint is being saved."""
        self._has_extras = self._has_iterated = self._is_listening = self._has_stepped = False
        self._last_step, self._has_saved_itself = -1, False

    def _shape(self) -> list[Any]:
        return [self.trainer.num_training_batches, self.trainer.world_size]

    def _record(self, *, is_extra: bool) -> str:
        trainer, epochs = self.trainer, self._fit.epoch_progress.total
        is_epoch_over = epochs.processed == epochs.started
        is_between = bool(self._epoch._num_ready_batches_reached())
        if not (is_between or self.place.taken):  # `training_step` takes its batches itself
            return replay.as_text({"shape": None, "taken": 1, "is_over": False})
        record = self.place.record(is_between_epochs=is_between)
        metrics = trainer._logger_connector._callback_metrics
        record.update(
            shape=self._shape(),
            is_extra=is_extra,
            is_epoch_over=is_epoch_over,
            is_over=is_extra and trainer.should_stop,
            has_extras=self._has_extras,
            reloaded_at=self._fit._last_train_dl_reload_epoch,
            evaluators=replay.are_warm(_loaders(self._epoch.val_loop)),
            metrics={name: float(value) for name, value in metrics.items() if value.numel() == 1},
        )
        return replay.as_text(record)

    def gather(self, *, is_extra: bool) -> None:
        try:
            record = self._record(is_extra=is_extra)
        except Exception:  # the other ranks are waiting
            record = ""
        self.records = extra.gathered(record, self.trainer.world_size)

    def load(self, checkpoint: dict[str, Any]) -> None:
        records = checkpoint.get(KEY, ())
        if len(records) == self.trainer.world_size and all(records):
            self.pending = json.loads(records[self.trainer.global_rank])

    def _forget_restart(self) -> None:
        """Spares Lightning its guesses at where the checkpoint was saved, which skip or repeat some of the work."""
        for loop in (self._fit, self._epoch, self._epoch.val_loop):
            loop._restarting = False
            getattr(loop, "on_iteration_done", lambda: None)()

    def before_epochs(self) -> None:
        trainer, record = self.trainer, self.pending
        if record and record["is_over"] and training.IS_LATER_ATTEMPT:
            trainer.should_stop = True
        if record and record["taken"] and record["shape"] != self._shape() and trainer.is_global_zero:
            replay.say_once("the place in the epoch cannot be restored")
        # The second is a training that ended in mid-epoch.
        if not record or record["shape"] != self._shape() or (record["taken"] and record["is_epoch_over"]):
            self.pending = None
            return
        warnings.filterwarnings("ignore", "You're resuming from a checkpoint that ended before the epoch ended")
        self._has_extras = record["has_extras"]
        # A scheduler or a callback may watch one that is not logged again before the epoch ends.
        metrics = {name: sys.modules["torch"].tensor(value) for name, value in record["metrics"].items()}
        trainer._logger_connector._callback_metrics.update(metrics)
        if not hasattr(self._epoch, "update_restart_stage"):  # before 2.5, the batch that saved does not count
            for batches in (self._epoch.batch_progress.total, self._epoch.batch_progress.current):
                batches.completed = batches.processed
        if record["is_epoch_over"]:
            for epochs in (self._fit.epoch_progress.total, self._fit.epoch_progress.current):
                if epochs is self._fit.epoch_progress.current and epochs.completed < epochs.processed:
                    self._epoch.update_lr_schedulers("epoch", update_plateau_schedulers=True)  # it follows the save
                epochs.completed = epochs.processed
            self._fit._last_train_dl_reload_epoch = record["reloaded_at"]
            self._forget_restart()

    def before_epoch(self) -> None:
        record, self._has_iterated = self.pending, False
        if not self._is_listening:
            self._is_listening, self._last_step = True, self.trainer.global_step
            asked.listen()
        if record:
            if any(record["evaluators"]):
                self._warm_evaluators(record["evaluators"])
            replay.warm(self.place.loaders, record["warm"])
            self.place.set_states(record["begin" if record["taken"] else "now"])
            if record["taken"] and record["reloaded_at"] == self.trainer.current_epoch > 0:
                self._fit._last_train_dl_reload_epoch = float("-inf")  # its making may draw random numbers
        self.place.begin()

    def _warm_evaluators(self, wanted: list[bool]) -> None:
        self.trainer.validating = True
        self._epoch.val_loop.setup_data()
        self.trainer.training = True
        replay.warm(_loaders(self._epoch.val_loop), wanted)

    def start_epoch_again(self) -> None:
        """Calls the hooks that set up an epoch, but keeps what the checkpoint has of their work."""
        if not (self.pending and self.pending["taken"] and getattr(self._fit, "restarted_mid_epoch", False)):
            return
        trainer, call = self.trainer, sys.modules[type(self._fit).__module__].call
        groups = [(group, dict(group)) for optimizer in trainer.optimizers for group in optimizer.param_groups]
        callbacks = trainer.callbacks
        trainer.callbacks = [callback for callback in callbacks if not callback.state_dict()]
        try:
            call._call_callback_hooks(trainer, "on_train_epoch_start")
        finally:
            trainer.callbacks = callbacks
        call._call_lightning_module_hook(trainer, "on_train_epoch_start")
        for group, settings in groups:
            group.update(settings)

    def before_iter(self) -> None:
        self.place.loaders, self._has_iterated = _loaders(self._fit), True
        self.place.before_iter()

    def before_batch(self, fetcher: Any) -> None:
        record = self.pending
        if not record or (not record["taken"] and self._epoch.batch_progress.current.ready):  # the last epoch's end
            return
        self.pending = None
        if record["is_extra"]:
            self._forget_restart()
        if not record["taken"]:
            if not self._has_iterated:  # Lightning has done so before it told the sampler the epoch
                iter(fetcher)
        elif all(hasattr(loader, "load_state_dict") for loader in self.place.loaders):  # Lightning has restored them
            self.place.adopt(record)
        else:
            self.place.set_states(record["iter"])
            if not all(record["warm"]):
                self._fit._combined_loader.reset()  # persistent workers start again
            iter(fetcher)
            self.place.replay(record, fetcher.__next__)
            fetcher.fetched = max(fetcher.fetched, record["taken"])  # with those that were never loaded

    def after_batch(self) -> None:
        """Saves if that is wanted. An epoch's last step waits for the end of the epoch."""
        step, self._last_step = self._last_step, self.trainer.global_step
        if step != self._last_step and not self._epoch.done and self._is_asked():
            self._answer()

    def after_epoch(self) -> None:
        trainer, fit = self.trainer, self._fit
        is_last = trainer.should_stop or trainer.global_step >= trainer.max_steps >= 0
        is_last = is_last or fit.epoch_progress.current.processed >= fit.max_epochs >= 0
        if self._is_asked():
            self._answer()
        elif is_last and self._has_extras and not self._has_saved_itself:
            self._save()  # or the run's last checkpoint would be an extra one from the middle of its training

    def own_save(self, save: Callable[[], None]) -> None:
        self._has_saved_itself, began = True, time.monotonic()
        if sys.exc_info()[0] is None:  # after an error, the other ranks may not be here
            self.gather(is_extra=False)
        try:
            save()
        finally:
            self.records = None
        asked.note_save(time.monotonic() - began)

    def _answer(self) -> None:
        path, problem = self._save()
        if asked.is_for_stop():  # steps are reported only once a second, and this is the last
            self.callback.on_train_end(self.trainer, self.trainer.lightning_module)
        asked.decline(problem) if problem else asked.answer(path, self.trainer.global_step)
        if self.trainer.received_sigterm:  # Lightning would take one more step before it looked
            raise sys.modules[type(self._fit).__module__].SIGTERMException

    def _estimate(self) -> int:
        trainer = self.trainer
        is_sharded = any(word in type(trainer.strategy).__name__ for word in ("FSDP", "DeepSpeed"))
        return (trainer.world_size if is_sharded else 1) * extra.size_of_state(trainer.model, trainer.optimizers)

    def _is_asked(self) -> bool:
        if not self._has_stepped and self.trainer.is_global_zero:
            extra.tell_size(self._estimate)
        self._has_stepped = True
        return asked.is_due()

    def _save(self) -> tuple[str, str]:
        trainer, strategy, self._has_extras = self.trainer, self.trainer.strategy, True
        folders = [getattr(callback, "dirpath", None) for callback in trainer.checkpoint_callbacks]
        folders += [os.path.join(trainer.default_root_dir, "checkpoints"), "checkpoints"]
        folder = next(str(folder) for folder in folders if folder and "://" not in str(folder))
        path = os.path.abspath(os.path.join(folder, f"{extra.NAME}-step={trainer.global_step}.ckpt"))

        def write() -> None:
            # Not `save_checkpoint`, in which the other ranks would wait for one whose save has failed.
            checkpoint, plugin = trainer._checkpoint_connector.dump_checkpoint(False), strategy._checkpoint_io
            if type(plugin).__name__ == "AsyncCheckpointIO":
                strategy._checkpoint_io = plugin.checkpoint_io
            try:
                strategy.save_checkpoint(checkpoint, path)
            finally:
                strategy._checkpoint_io = plugin

        self.gather(is_extra=True)
        problem = extra.save(path, write, self._estimate, trainer.world_size, trainer.is_global_zero)
        self.records = None
        if trainer.is_global_zero and not problem:
            training.note_saved(path)
        return path, problem


current: FitSaver | None = None


def follow(trainer: Any, callback: Any) -> None:
    """Follows a training, unless a callback of another has started it."""
    global current
    current = current or FitSaver(trainer, callback)


def let_go(trainer: Any) -> None:
    global current
    current = None if current and current.trainer is trainer else current


def of(trainer: Any) -> FitSaver | None:
    """Returns this trainer's saver. There is none in the Tuner's trial steps, which take the other callbacks away."""
    return current if current and current.trainer is trainer and current.callback in trainer.callbacks else None


def attach(package: str) -> None:
    fit = import_module(f"{package}.loops.fit_loop")._FitLoop
    epoch = import_module(f"{package}.loops.training_epoch_loop")._TrainingEpochLoop
    fetchers = import_module(f"{package}.loops.fetchers")
    fetcher = fetchers._PrefetchDataFetcher
    checkpoints = import_module(f"{package}.callbacks").ModelCheckpoint
    fetch, save = fetcher.__next__, checkpoints._save_checkpoint

    def on(action: Callable[..., None], *, arguments: int = 0) -> Callable[..., None]:
        return lambda loop, *args, **_: action(saver, *args[:arguments]) if (saver := of(loop.trainer)) else None

    def follows(given: Any) -> FitSaver | None:
        return current if current and current.trainer.fit_loop._data_fetcher is given else None

    @functools.wraps(fetch)
    def take(self: Any) -> Any:
        return saver.place.take(lambda: fetch(self), is_numbered=True) if (saver := follows(self)) else fetch(self)

    @functools.wraps(save)
    def own_save(self: Any, trainer: Any, *args: Any, **kwargs: Any) -> None:
        write = functools.partial(save, self, trainer, *args, **kwargs)
        saver.own_save(write) if (saver := of(trainer)) and not self.save_weights_only else write()

    fetcher.__next__, checkpoints._save_checkpoint = take, own_save
    rank.before(
        fetchers._DataFetcher, "__iter__", lambda self: saver.before_iter() if (saver := follows(self)) else None
    )
    rank.before(fit, "reset", on(FitSaver.before_epochs))
    rank.before(fit, "on_advance_start", on(FitSaver.before_epoch))
    rank.after(fit, "on_advance_start", on(FitSaver.start_epoch_again))
    rank.before(epoch, "advance", on(FitSaver.before_batch, arguments=1))
    rank.after(epoch, "on_advance_end", on(FitSaver.after_batch))
    rank.after(fit, "on_advance_end", on(FitSaver.after_epoch))
