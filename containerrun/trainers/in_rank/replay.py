"""Notes a rank's place in an epoch, and brings a new process to it: the same batches, and the same random numbers.

That fails where the loader gives other batches, as with a shuffle that is not seeded, or random augmentation in
persistent workers. The log then says so once. A dataset with no length is read again up to its place.
"""

from __future__ import annotations

import json
import random
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

from .rank import PREFIX, harmless

_PARTS = ("base_dataloader", "batch_sampler", "sampler", "dataset", "collate_fn")
_WATCHED_BATCHES = 4
_LONGEST_LOADING = 30
"""The seconds for which workers load batches again. That is the only way to bring their random states forward."""
_has_said = False


def say_once(why: str) -> None:
    global _has_said
    if not _has_said:
        _has_said = True
        print(
            f"{PREFIX}warning: {why}, so the run goes on with other batches than an undisturbed one.", file=sys.stderr
        )


def _generators(owner: Any, path: str, depth: int = 4) -> Iterator[tuple[str, Any]]:
    """Finds those that a loader and its parts keep for themselves."""
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy")
    kinds = (random.Random, torch.Generator, *((numpy.random.RandomState, numpy.random.Generator) if numpy else ()))
    for name, value in list(getattr(owner, "__dict__", {}).items()):
        if isinstance(value, kinds) and not isinstance(value, random.SystemRandom):
            yield f"{path}.{name}", value
        elif depth and name in _PARTS:
            yield from _generators(value, f"{path}.{name}", depth - 1)


def _state_of(generator: Any) -> Any:
    if not hasattr(generator, "seed"):  # numpy's newer kind
        return generator.bit_generator.state
    return generator.getstate() if hasattr(generator, "getstate") else generator.get_state()


def _set_state(generator: Any, state: Any) -> None:
    torch = sys.modules["torch"]
    if not hasattr(generator, "seed"):  # numpy's newer kind
        generator.bit_generator.state = state
    elif hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif isinstance(generator, torch.Generator):
        generator.set_state(torch.tensor(state, dtype=torch.uint8, device="cpu"))
    else:
        generator.set_state(state if isinstance(state, dict) else tuple(state))


def as_text(record: Any) -> str:
    """Makes JSON, which any way of loading a checkpoint accepts."""
    return json.dumps(record, default=lambda array: array.tolist(), separators=(",", ":"))


def _fingerprint(batch: Any, depth: int = 4) -> int:
    """Sums up a sample of a batch's values. Objects of other kinds count for nothing."""
    torch = sys.modules["torch"]
    found: Any = None
    if isinstance(batch, (str, int, float)):
        found = batch
    elif type(batch) is torch.Tensor:
        with suppress(Exception):  # not every type of number can be read
            found = batch.detach().flatten()[:: max(1, batch.numel() // 509)].tolist()
    elif depth and isinstance(batch, Mapping):
        found = sorted(_fingerprint(value, depth - 1) for value in batch.values())
    elif depth and isinstance(batch, (list, tuple)):
        found = [_fingerprint(value, depth - 1) for value in batch[:64]]
    return zlib.crc32(ascii(found).encode())


def _inner(loader: Any) -> Any:
    return getattr(loader, "base_dataloader", loader)


def are_warm(loaders: list[Any]) -> list[bool]:
    """Tells which have persistent workers running. Starting those takes a random number that later epochs do not."""
    return [getattr(_inner(loader), "_iterator", None) is not None for loader in loaders]


def warm(loaders: list[Any], wanted: list[bool]) -> None:
    for loader, is_warm, was_warm in zip(loaders, are_warm(loaders), wanted):  # noqa: B905 (Python 3.8)
        if was_warm and not is_warm:
            iter(_inner(loader))


@contextmanager
def _passing_over(count: int) -> Iterator[None]:
    """Has the next torch loader that asks for indexes drop those of so many batches, which it then never loads."""
    base = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
    original = base._next_index

    def next_index(self: Any) -> Any:
        base._next_index = original
        for _ in range(count):
            original(self)
        return original(self)

    base._next_index = next_index
    try:
        yield
    finally:
        base._next_index = original


class Place:
    """Follows the loaders of one training. The trainer's hook calls `begin`, `before_iter` and `take`."""

    def __init__(self) -> None:
        self.loaders: list[Any] = []
        self.taken = 0
        self._sources: dict[str, Any] = {}
        self._marks: dict[str, Any] = {}
        self._recent: dict[int, Any] = {}
        """The states before the last two batches, by how many had been taken. A loader may read one ahead."""
        self._draws, self._watched = False, 0
        self._last: Any = None

    def _find_sources(self) -> None:
        numpy = sys.modules.get("numpy")
        self._sources = {"python": random, "torch": sys.modules["torch"].default_generator}
        self._sources.update({"numpy": numpy.random} if numpy else {})
        for number, loader in enumerate(self.loaders):
            self._sources.update(_generators(loader, str(number)))

    def _states(self) -> dict[str, Any]:
        return {name: _state_of(source) for name, source in self._sources.items()}

    def _all_states(self) -> dict[str, Any]:
        self._find_sources()
        cuda = sys.modules["torch"].cuda
        return {**self._states(), **({"cuda": cuda.get_rng_state()} if cuda.is_initialized() else {})}

    def set_states(self, states: dict[str, Any]) -> None:
        self._find_sources()
        for name in states.keys() & self._sources.keys():
            _set_state(self._sources[name], states[name])
        torch = sys.modules["torch"]
        if "cuda" in states and torch.cuda.is_initialized():
            torch.cuda.set_rng_state(torch.tensor(states["cuda"], dtype=torch.uint8, device="cpu"))

    def begin(self) -> None:
        """Notes the start of an epoch."""
        self._marks["begin"], self.taken = self._all_states(), 0

    def before_iter(self) -> None:
        self._marks.update(iter=self._all_states(), warm=are_warm(self.loaders))
        self.taken, self._recent = 0, {}

    @harmless
    def _before_batch(self) -> None:
        if self.taken == 0:
            self._marks["next"] = self._all_states()
            return
        if self.taken == 1:  # a script may change its batches in place
            self._marks["is_kept"] = _fingerprint(self._last) == self._marks["first"]
            self._find_sources()
        if self._draws or self._watched < _WATCHED_BATCHES:
            self._recent[self.taken] = self._states()
            self._recent.pop(self.taken - 2, None)

    @harmless
    def _after_batch(self) -> None:
        if self.taken == 0:
            self._marks["first"] = _fingerprint(self._last)
        elif not self._draws and self._watched < _WATCHED_BATCHES:  # to see whether the loader draws random numbers
            self._draws, self._watched = as_text(self._recent[self.taken]) != as_text(self._states()), self._watched + 1

    def take(self, fetch: Callable[[], Any], *, is_numbered: bool = False) -> Any:
        """Returns the next batch, which may be the first of a tuple that also has its number."""
        self._before_batch()
        fetched = fetch()
        self._last = fetched[0] if is_numbered and isinstance(fetched, tuple) else fetched
        self._after_batch()
        self.taken += 1
        return fetched

    def record(self, *, is_between_epochs: bool) -> dict[str, Any]:
        record = {"now": self._all_states(), "taken": 0, "warm": are_warm(self.loaders)}
        if not is_between_epochs:
            record.update(self._marks, taken=self.taken, recent=self._recent if self._draws else {})
            if self.taken > 1 and self._marks["is_kept"]:
                record["last"] = _fingerprint(self._last)
        return record

    def adopt(self, record: dict[str, Any]) -> None:
        """Takes up the place of a loader that has restored its own state."""
        self._marks, self.taken = {**self._marks, "first": record["first"], "is_kept": False}, record["taken"]
        self.set_states(record["now"])

    def _batches_ahead(self) -> int | None:
        """Returns how many batches the loader asks for early, or None if it cannot pass over any unread."""
        data, loader = sys.modules["torch.utils.data"], _inner(self.loaders[0])
        if len(self.loaders) > 1 or type(self.loaders[0]).__name__ not in ("DataLoader", "DataLoaderShard"):
            return None
        if not isinstance(loader, data.DataLoader) or isinstance(loader.dataset, data.IterableDataset):
            return None
        return int(loader.num_workers * (loader.prefetch_factor or 0))

    def replay(self, record: dict[str, Any], take_next: Callable[[], Any]) -> None:
        """Takes the batches that were trained on, from an iterator that was made with the states of `iter`.

        `take_next` must do so through `take`.
        """
        ahead, deadline = self._batches_ahead(), time.monotonic() + _LONGEST_LOADING

        def take() -> None:
            if states := record["recent"].get(str(self.taken)) if self.taken else record["next"]:
                self.set_states(states)
            take_next()

        try:
            while (left := record["taken"] - self.taken) > 0:
                spare = 0 if ahead is None else left - ahead - _WATCHED_BATCHES
                if spare > 0 and self.taken >= _WATCHED_BATCHES and (not ahead or time.monotonic() > deadline):
                    with _passing_over(spare):
                        take()
                    self.taken += spare
                else:
                    take()
            last = _fingerprint(self._last)
            is_same = self._marks["first"] == record["first"] and record.get("last", last) == last
        except StopIteration:
            is_same = False
        if not is_same:
            say_once("the data loader did not give the same batches again")
        self.set_states(record["now"])
