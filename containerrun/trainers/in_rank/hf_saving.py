"""Has the Hugging Face Trainer save when asked, and go on from any of its checkpoints as if it had not stopped.

A checkpoint on request has the optimizer's state whatever the script says. One of the script's own that comes before
its step's evaluation resumes without that evaluation, and so with other random numbers.
"""

from __future__ import annotations

import functools
import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

from . import asked, extra, rank, replay, training

_MOST_DEFERRED_STEPS = 3


@contextmanager
def _changed(owner: Any, **values: Any) -> Iterator[None]:
    earlier = {name: getattr(owner, name) for name in values if hasattr(owner, name)}
    vars(owner).update({name: values[name] for name in earlier})
    try:
        yield
    finally:
        vars(owner).update(earlier)


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, AttributeError):
        return None


def _drops_short_step() -> bool:
    """Tells whether the trainer, as it resumes, leaves an epoch's short last step out of the epoch's length."""
    return [int(part) for part in sys.modules["transformers"].__version__.split(".")[:2]] < [4, 52]


class TrainerSaver:
    """Follows one call of `train`."""

    def __init__(self, trainer: Any, checkpoint: Any) -> None:
        self.trainer, self._checkpoint = trainer, checkpoint
        self.place = replay.Place()
        self.pending: dict[str, Any] | None = None
        """The record that training is to go on from, until it has."""
        self.is_replayed = self._is_over = self._has_extras = self._is_epoch_over = self._is_epoch_new = False
        self._epoch = -1
        """The trainer loses count of the epochs when it resumes a loader that has no length."""
        self._own_step = self._extra_step = -1
        self._is_saving = self._has_stepped = False
        self._length: int | None = None

    def _folder(self, step: int | None = None) -> str:
        step = self.trainer.state.global_step if step is None else step
        return os.path.abspath(os.path.join(self.trainer._get_output_dir(self.trainer._trial), f"checkpoint-{step}"))

    def _file(self, folder: str) -> str:
        return os.path.join(folder, f"data_place_{self.trainer.args.process_index}.json")

    def _shape(self) -> list[Any]:
        args = self.trainer.args
        return [self._length, args.world_size, args.train_batch_size, args.gradient_accumulation_steps]

    @rank.harmless
    def write_place(self, folder: str) -> None:
        if not self.place.taken:  # this trainer takes its batches in some other way
            return
        trainer = self.trainer
        is_used_up = self._is_epoch_over and not trainer.control.should_training_stop
        record = self.place.record(is_between_epochs=is_used_up or self.place.taken == self._length)
        record.update(shape=self._shape(), epoch=self._epoch + (not record["taken"]), has_extras=self._has_extras)
        record["evaluators"] = list(getattr(trainer, "_eval_dataloaders", ()))
        record["ended_at"] = trainer.state.max_steps if trainer.control.should_training_stop else None
        os.makedirs(folder, exist_ok=True)
        with open(self._file(folder) + ".new", "w") as file:
            file.write(replay.as_text(record))
        os.replace(file.name, self._file(folder))

    def _read_place(self) -> dict[str, Any] | None:
        folder = self._checkpoint if self._checkpoint is not True else self._folder()
        with suppress(OSError, ValueError), open(self._file(folder)) as file:
            record = json.load(file)
            return record if record["shape"] == self._shape() and self._is_expected(record["taken"]) else None
        return None

    def _is_expected(self, taken: int) -> bool:
        """Tells whether the trainer, which reckons its place from the step, would pass over as many batches."""
        group = self.trainer.args.gradient_accumulation_steps
        if self.trainer.args.ignore_data_skip:
            return False
        if self._length and self._length % group and _drops_short_step():
            replay.say_once("transformers before 4.52 miscounts an epoch whose last step has fewer batches")
            return False
        return not self._length or taken == self.trainer.state.global_step % -(-self._length // group) * group

    def begin_training(self) -> None:
        trainer = self.trainer
        self._folder()  # where a release lacks what this needs, the hook steps aside here and not in a save
        self.place.loaders, self._epoch = [trainer.callback_handler.train_dataloader], -1
        self._length = _length(self.place.loaders[0])
        asked.listen()
        if not (self._checkpoint and trainer.state.global_step):
            return
        # It would train on to the end of the epoch, and one step past its total.
        self._is_over = trainer.state.global_step >= trainer.state.max_steps
        record = self._read_place()
        if not all(extra.gathered(bool(record), trainer.args.world_size)) or not record:
            return
        self.pending, self.is_replayed = record, True
        self._epoch, self._has_extras = record["epoch"] - 1, record["has_extras"]
        if training.IS_LATER_ATTEMPT:
            self._is_over |= record["ended_at"] == trainer.state.max_steps
            for callback in trainer.callback_handler.callbacks:  # such as the patience of early stopping
                if isinstance(saved := trainer.state.stateful_callbacks.get(type(callback).__name__), dict):
                    vars(callback).update(saved.get("attributes", {}))
        for key in record["evaluators"]:
            replay.warm([trainer.get_eval_dataloader(None if key == "eval" else key)], [True])

    def begin_epoch(self) -> None:
        self._epoch, self._is_epoch_over, self._is_epoch_new = self._epoch + 1, False, True
        if record := self.pending:
            replay.warm(self.place.loaders, record["warm"])
            self.place.set_states(record["iter" if record["taken"] else "now"])
        self.place.before_iter()

    def end_epoch(self) -> None:
        self._is_epoch_over = True

    def batches(self, iterator: Any) -> Iterator[Any]:
        """Yields the epoch's next batches."""
        loader, fetch = self.place.loaders[0], functools.partial(next, iterator)
        if self._is_over:
            self.trainer.control.should_training_stop = True
            return
        if self._is_epoch_new and self.is_replayed and self._length is None and hasattr(loader, "set_epoch"):
            loader.set_epoch(self._epoch)
        record, self.pending, self._is_epoch_new = self.pending, None, False
        if record and record["taken"]:
            self.place.replay(record, lambda: self.place.take(fetch))
        with suppress(StopIteration):
            while True:
                yield self.place.take(fetch)

    @contextmanager
    def own_save(self) -> Iterator[None]:
        """Keeps a save from taking an extra checkpoint for the best, which it would not otherwise have found."""
        state, folder, began = self.trainer.state, self._folder(), time.monotonic()
        if not self._is_saving:
            self._own_step = state.global_step
            with suppress(OSError):
                os.remove(os.path.join(folder, extra.NAME))
        best = getattr(state, "best_global_step", None)
        with _changed(state, best_global_step=-1 if best and extra.is_extra(self._folder(best)) else best):
            yield
        if not (self._is_saving or self.trainer.args.save_only_model):
            asked.note_save(time.monotonic() - began)

    def _is_in_mid_step(self) -> bool:
        """Tells whether a checkpoint of this moment would lack work that comes before the next step."""
        trainer, args = self.trainer, self.trainer.args
        if not self._is_epoch_over and (self.place.taken == self._length or trainer.control.should_training_stop):
            return True
        # TRL's GRPO trains on each round of completions for several steps, and does not save them.
        batches = (getattr(args, "steps_per_generation", 0) or 0) * getattr(trainer, "num_iterations", 1)
        is_short = 0 < batches <= _MOST_DEFERRED_STEPS * args.gradient_accumulation_steps
        return bool(is_short and not self._is_epoch_over and getattr(trainer, "_step", 0) % batches)

    @rank.harmless
    def after_step(self) -> None:
        """Saves if that is wanted. The step's own evaluation and checkpoint are done."""
        trainer, step = self.trainer, self.trainer.state.global_step
        if self._is_over or self._is_in_mid_step():
            return
        if not self._has_stepped and trainer.is_world_process_zero():
            extra.tell_size(self._estimate)
        is_asked, self._has_stepped = asked.is_due(), True
        # Otherwise the run's last checkpoint would be an extra one from the middle of its training.
        is_last = self._has_extras and trainer.control.should_training_stop and self._own_step < 0
        if not (is_asked or is_last):
            return
        folder, self._has_extras = self._folder(), True
        problem = self._add_to(folder) if step in (self._own_step, self._extra_step) else self._save(folder)
        if not problem:
            self._extra_step = step
            if trainer.args.should_save:
                training.note_saved(os.path.join(folder, "trainer_state.json"))
        if asked.is_for_stop() and trainer.is_world_process_zero():  # steps are reported only once a second
            training.Progress().tell(step, trainer.state.max_steps, {}, trainer.model)
        if is_asked:
            asked.decline(problem) if problem else asked.answer(folder, step)

    def _estimate(self) -> int:
        trainer = self.trainer
        shards = trainer.args.world_size if trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled else 1
        return shards * extra.size_of_state(trainer.model, [trainer.optimizer])

    def _add_to(self, folder: str) -> str:
        """Completes this step's checkpoint. To write it again would put the last whole one at risk."""
        trainer, ranks = self.trainer, self.trainer.args.world_size

        def write() -> None:
            for name in ("_save_rng_state", "_save_scaler", "_save_optimizer_and_scheduler"):
                getattr(trainer, name, lambda _: None)(folder)

        if trainer.args.save_only_model and self._extra_step != trainer.state.global_step:
            problem = extra.on_all(lambda: extra.lack_of_room(folder, self._estimate()), ranks)
            return problem or extra.on_all(write, ranks)
        return extra.on_all(lambda: self.write_place(folder), ranks)

    def _save(self, folder: str) -> str:
        trainer, args = self.trainer, self.trainer.args

        def write() -> None:
            os.makedirs(folder, exist_ok=True)
            open(os.path.join(folder, extra.NAME), "w").close()
            # With no strategy it has no barrier, at which ranks would wait for one whose save has failed.
            settings = {"save_strategy": type(args.save_strategy)("no"), "save_total_limit": None}
            with _changed(args, save_only_model=False, push_to_hub=False, **settings), _changed(self, _is_saving=True):
                trainer._save_checkpoint(trainer.model_wrapped, trainer._trial)

        return extra.save(folder, write, self._estimate, args.world_size, args.should_save)


current: TrainerSaver | None = None


@contextmanager
def following(trainer: Any, checkpoint: Any) -> Iterator[None]:
    """Follows a training, unless a callback of another has started it."""
    global current
    outer, current = current, None if current else TrainerSaver(trainer, checkpoint)
    try:
        yield
    finally:
        current = outer


def of_state(state: Any) -> TrainerSaver | None:
    return current if current and current.trainer.state is state else None


def _of(trainer: Any) -> TrainerSaver | None:
    return current if current and current.trainer is trainer and current.place.loaders else None


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Puts a function in place of a method of the trainer that is followed. It gets the saver and the method."""

    def replace(function: Callable[..., Any]) -> None:
        if original := getattr(owner, name, None):

            @functools.wraps(original)
            def method(self: Any, *args: Any, **kwargs: Any) -> Any:
                saver, bound = _of(self), functools.partial(original, self)
                return function(saver, bound, *args, **kwargs) if saver else bound(*args, **kwargs)

            setattr(owner, name, method)

    return replace


def _hide_extras(owner: Any, name: str) -> None:
    """Keeps the extra checkpoints out of the list to which `save_total_limit` applies."""
    if original := getattr(owner, name, None):

        @functools.wraps(original)
        def listed(*args: Any, **kwargs: Any) -> list[str]:
            return [path for path in original(*args, **kwargs) if not extra.is_extra(path)]

        setattr(owner, name, listed)


def attach(module: Any) -> None:
    trainer, skip = module.Trainer, getattr(module, "skip_first_batches", None)
    _hide_extras(trainer, "_sorted_checkpoints")  # before transformers 5
    _hide_extras(module, "sort_checkpoints")
    _hide_extras(sys.modules["transformers.trainer_utils"], "sort_checkpoints")

    def skip_first_batches(loader: Any, *args: Any, **kwargs: Any) -> Any:
        return loader if current and current.pending else skip(loader, *args, **kwargs)  # type: ignore[misc]

    if skip:
        module.skip_first_batches = skip_first_batches

    @_around(trainer, "get_batch_samples")
    def take(saver: TrainerSaver, method: Any, epoch_iterator: Any, *args: Any, **kwargs: Any) -> Any:
        return method(saver.batches(epoch_iterator), *args, **kwargs)

    @_around(trainer, "_load_rng_state")
    def load(saver: TrainerSaver, method: Any, *args: Any, **kwargs: Any) -> None:
        if not saver.is_replayed:
            method(*args, **kwargs)

    @_around(trainer, "_save_rng_state")
    def save_place(saver: TrainerSaver, method: Any, output_dir: str) -> None:
        saver.write_place(output_dir)  # first, since the random states show that a rank has saved
        method(output_dir)

    @_around(trainer, "_save_checkpoint")
    def save(saver: TrainerSaver, method: Any, *args: Any, **kwargs: Any) -> None:
        with saver.own_save():
            method(*args, **kwargs)

    @_around(trainer, "_maybe_log_save_evaluate")
    def after_step(saver: TrainerSaver, method: Any, *args: Any, **kwargs: Any) -> None:
        method(*args, **kwargs)
        saver.after_step()
