"""Names the metric by which runs are judged, and whether more or less of it is better."""

import re
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from containerrun.errors import Error

VALIDATION = frozenset({"val", "valid", "validation", "eval", "evaluation", "dev"})


@lru_cache(maxsize=1024)
def words_of(name: str) -> tuple[str, ...]:
    """Splits a metric's name so that `eval/accuracy`, `val_accuracy` and `Validation Accuracy` are the same."""
    words = tuple("val" if word in VALIDATION else word for word in re.findall(r"[^\W_]+", name.lower()))
    return ("loss",) if words in (("train", "loss"), ("training", "loss")) else words


class Objective(NamedTuple):
    name: str = "val_loss"
    maximize: bool = False

    def __str__(self) -> str:
        return f"{'max' if self.maximize else 'min'} {self.name}"

    @property
    def is_loss(self) -> bool:
        """Whether it is one of the two losses that every log is read for."""
        return words_of(self.name) in (("loss",), ("val", "loss"))

    def cost(self, value: float) -> float:
        """Turns a value into one of which less is better, and back."""
        return -value if self.maximize else value

    def among(self, names: Iterable[str]) -> str | None:
        """Finds its name as a run spells it. `accuracy` also means `val_accuracy`, where there is no plain one."""
        if self.name in (names := list(names)):
            return self.name
        own, spelled = words_of(self.name), {words_of(name): name for name in reversed(names)}
        meant = [own] if self.is_loss else [own, ("val", *own), (*own, "val"), ("test", *own)]
        return next((spelled[words] for words in meant if words in spelled), None)


def parse(text: str) -> Objective:
    if not text:
        return Objective()
    found = re.fullmatch(r"(min|max)(?:imi[sz]e)?\s+(?:metrics\.)?(.{1,80})", text.strip(), re.IGNORECASE)
    if not (found and words_of(found[2])):
        raise Error(f'expected min or max and a metric, such as "max accuracy" or "min val_loss", not {text[:80]!r}.')
    return Objective(found[2], found[1].lower() == "max")
