"""Tells which trainer a stage's ranks have been seen to use. in_rank/training.py lists each training."""

from collections import defaultdict
from typing import NamedTuple

from containerrun.trainers.base import Setup
from containerrun.trainers.in_rank.training import TRAININGS

HOOKED = ("hf", "lightning")


class Observed(NamedTuple):
    trainer: str
    is_repeated: bool
    """Whether one attempt had several trainings, so that a checkpoint could be of any of them."""


def observed(setup: Setup) -> Observed | None:
    try:
        with setup.files.open(f"{setup.python_folder}/{TRAININGS}") as stream:
            lines = stream.read().decode(errors="replace").split("\n")[:-1]
    except OSError:
        return None
    trainer, is_repeated, keys, ended = "", False, defaultdict[str, set[str]](set), set[str]()
    for what, attempt, name, key in (words for words in map(str.split, lines) if len(words) == 4):
        if what == "ended":
            ended.add(attempt)
        elif name in HOOKED:
            keys[attempt].add(key)
            trainer, is_repeated = name, is_repeated or what == "trial" or attempt in ended or len(keys[attempt]) > 1
    return Observed(trainer, is_repeated) if trainer else None
