"""Reading steps and losses from the lines that trainers print."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from containerrun import limits

_FLOAT = r"[-+]?(?:nan|inf(?:inity)?|\d+\.?\d*(?:e[-+]?\d+)?)\b"
_BUILT_IN = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # llm.c and nanochat. Only the loss is read: a healthy llm.c line has (+nanz) for its z-scores.
        rf"\bstep +(?P<step>\d+)/(?P<total>\d+)[^|]{{0,20}}\| loss:? +(?P<loss>{_FLOAT})",
        rf"^val loss (?P<val_loss>{_FLOAT})",
        rf"\bStep (?P<step>\d+) \| Validation (?:bpb|loss): (?P<val_loss>{_FLOAT})",
        # tqdm, with a loss in its postfix or without.
        rf"%\|[^|]{{0,500}}\| *(?P<step>\d+)/(?P<total>\d+) \["
        rf"(?:.{{0,500}}?[ ,](?:train_)?loss[=:] ?(?P<loss>{_FLOAT}))?",
    )
]
_RATE = re.compile(r"(?<![\d,])(\d[\d,]{0,20}) tok/s|tok/sec: (\d[\d,]{0,20})")
_LINE = re.compile(rb"[^\r\n]+")
_TELLING_WORDS = (b"val", b"nan", b"inf")
_LAST_LINES = 200


class Reading(NamedTuple):
    step: int | None = None
    total: int | None = None
    loss: float | None = None
    val_loss: float | None = None
    tokens_per_second: int | None = None

    @property
    def diverged(self) -> bool:
        return any(loss is not None and not math.isfinite(loss) for loss in (self.loss, self.val_loss))


def _number(text: str | None) -> float | None:
    try:
        return None if text is None else float(text.replace(",", "").rstrip("."))
    except ValueError:
        return None


def _whole(text: str | None) -> int | None:
    number = _number(text)
    return int(number) if number is not None and abs(number) < 1e18 else None


class ProgressParser:
    def __init__(self, regex: str = "") -> None:
        self._own = re.compile(regex) if regex else None
        self._patterns = [self._own] if self._own else _BUILT_IN

    def read(self, line: bytes) -> Reading | None:
        text = line[: limits.LOG_LINE_BYTES].decode(errors="replace")
        for pattern in self._patterns:
            if match := pattern.search(text):
                found, rate = match.groupdict(), _RATE.search(text)
                return Reading(
                    _whole(found.get("step")),
                    _whole(found.get("total")),
                    _number(found.get("loss")),
                    _number(found.get("val_loss")),
                    _whole(rate[1] or rate[2]) if rate else None,
                )
        return None

    def read_all(self, text: bytes) -> Iterator[Reading]:
        return filter(None, (self.read(line[0]) for line in _LINE.finditer(text)))

    def skim(self, text: bytes) -> Iterator[Reading]:
        """The readings that matter in a burst of output: the last ones, validation losses and divergence."""
        lines = text.replace(b"\r", b"\n").split(b"\n")
        early = lines[:-_LAST_LINES]
        if early and not (self._own and "val_loss" in self._own.groupindex):
            lower = text.lower()
            words = [word for word in _TELLING_WORDS if word in lower]
            early = [line for line in early if any(word in line.lower() for word in words)] if words else []
        return filter(None, map(self.read, filter(None, early + lines[-_LAST_LINES:])))
