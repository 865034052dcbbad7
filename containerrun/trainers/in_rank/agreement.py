"""Lets all ranks reach one verdict with no collective, so that one which is late or absent never deadlocks the rest."""

from __future__ import annotations

import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from . import channel

MISSED, NO, YES = "missed", "no", "yes"
# One counter holds the ranks that have arrived, those of them that say yes, and those that have left.
_SAYS_YES, _HAS_LEFT = 1 << 20, 1 << 40


class _Files:
    """Stands in for torch's store among ranks that have no process group, but share a folder."""

    def __init__(self, rank: int) -> None:
        self._rank, self._folder = rank, f"{channel.FOLDER}/agreement"

    def add(self, key: str, amount: int) -> int:
        os.makedirs(f"{self._folder}/{key}/{self._rank}.{amount}", exist_ok=True)
        return sum(int(name.partition(".")[2]) for name in os.listdir(f"{self._folder}/{key}"))

    def compare_set(self, key: str, _: str, value: str) -> bytes:
        os.makedirs(self._folder, exist_ok=True)
        with suppress(FileExistsError):
            os.symlink(value, f"{self._folder}/{key}")
        return os.readlink(f"{self._folder}/{key}").encode()


def _number(variable: str, default: int) -> int:
    return int(text) if (text := os.environ.get(variable, "")).isdigit() else default


class Ranks:
    """All the ranks of this training. `prefix` keeps its keys apart from an earlier process's."""

    def __init__(self, prefix: str) -> None:
        self._prefix = f"containerrun-{prefix}-"
        self._store: Any
        distributed = sys.modules.get("torch.distributed")
        has_group = bool(distributed and distributed.is_available() and distributed.is_initialized())
        if distributed and has_group:
            self.own, self.count = distributed.get_rank(), distributed.get_world_size()
        else:
            self.own, self.count = _number("RANK", 0), _number("WORLD_SIZE", 1)
        if distributed and has_group and distributed.get_backend() != "mpi":
            self._store = distributed.distributed_c10d._get_default_store()
        else:
            self._store = _Files(self.own)

    @property
    def need_one_folder(self) -> bool:
        return self.count > 1 and isinstance(self._store, _Files)

    def add(self, key: str, amount: int) -> int:
        return int(self._store.add(self._prefix + key, amount)) if self.count > 1 else amount

    def first(self, key: str, value: str) -> str:
        """Returns the first value that any rank has offered."""
        return str(self._store.compare_set(self._prefix + key, "", value).decode()) if self.count > 1 else value

    def miss(self, key: str) -> str:
        """Calls a meeting off, unless it has its verdict already. Returns the verdict."""
        verdict = self.first(key + "-verdict", MISSED)
        self.add(key, _HAS_LEFT)
        return verdict

    def meet(self, key: str, patience: Callable[[], float], *, says_yes: bool = True) -> str:
        """Waits for all ranks. Each gets the same verdict: whether any says yes, or that one did not come in time."""
        total, began = self.add(key, 1 + _SAYS_YES * says_yes), time.monotonic()
        while total % _SAYS_YES < self.count:
            waited = time.monotonic() - began
            if total >= _HAS_LEFT or waited > patience():
                return self.miss(key)
            time.sleep(min(0.1, 0.001 + waited / 10))
            total = self.add(key, 0)
        return self.first(key + "-verdict", YES if total % _HAS_LEFT >= _SAYS_YES else NO)
