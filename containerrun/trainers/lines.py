"""Reading steps and losses from the lines that trainers print."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from containerrun import limits

_FINITE = r"[-+]?\d+\.?\d*(?:e[-+]?\d+)?"
_FLOAT = rf"(?:{_FINITE}|[-+]?(?:nan|inf(?:inity)?)\b)"
_LINES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        # llm.c and nanochat. Only the loss is read: a healthy llm.c line has (+nanz) for its z-scores.
        rf"\bstep +(?P<step>\d+)(?:/(?P<total>\d+))?[^|]{{0,30}}\| (?:training )?loss:? +(?P<loss>{_FLOAT})",
        rf"^val loss (?P<val_loss>{_FLOAT})",
        rf"\bStep (?P<step>\d+) \| Validation (?:bpb|loss): (?P<val_loss>{_FLOAT})",
        # The Hugging Face Trainer, between its bars. Its eval_loss is NaN for a batch without labels, which is no harm.
        rf"\{{'loss': '?(?P<loss>{_FLOAT})",
        rf"\{{'eval_loss': '?(?P<val_loss>{_FINITE})",
    )
]
_BAR = re.compile(r"(?:%(?:\|[^|]{0,500}\|)? *(?P<step>\d+)/(?P<total>\d+)|(?<!\d)(?P<count>\d+)it) \[\d+:\d\d")
_BAR_OF_EVALUATION = re.compile(r"\W*(?:val(?:id\w*)?|eval\w*|test(?:ing)?|sanity)\b(?! loss)", re.IGNORECASE)
_BAR_LOSS = re.compile(
    rf"(?<![\w/])(?<!val )(?<!best )(?:train[_/])?loss(?:_step)?(?:[=:] ?| )({_FLOAT})", re.IGNORECASE
)
# A bar often shows inf or nan until there has been a validation.
_BAR_VAL_LOSS = re.compile(rf"(?<![\w/])(?:val|eval)[_/ ]loss[=:] ?({_FINITE})", re.IGNORECASE)
_RATE = re.compile(r"tok/sec: (\d[\d,]{0,20})| (\d[\d,]{0,20}) tok/s")
_STYLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_LAST_LINES = 200


class Reading(NamedTuple):
    step: int | None = None
    total: int | None = None
    loss: float | None = None
    val_loss: float | None = None
    tokens_per_second: int | None = None
    metrics: dict[str, float] | None = None
    """Other named values, such as grad_norm."""

    @property
    def diverged(self) -> bool:
        return any(loss is not None and not math.isfinite(loss) for loss in (self.loss, self.val_loss))

    @property
    def is_training(self) -> bool:
        """Whether it shows that a step was taken, as a validation at that step does not."""
        return self.loss is not None or (self.step is not None and self.val_loss is None)

    def is_aside(self, total: int | None) -> bool:
        """Whether it is some other bar, such as an evaluation's, amid training steps that have this total."""
        return self.total is not None and self.total != total and self.loss is None


_NOTHING = Reading()


def _number(text: str | None) -> float | None:
    try:
        return None if text is None else float(text.replace(",", "").rstrip("."))
    except ValueError:
        return None


def _whole(text: str | None) -> int | None:
    number = _number(text)
    return int(number) if number is not None and 0 <= number < 1e18 else None


def _reading(match: re.Match[str]) -> Reading:
    found, line = match.groupdict().get, match.string
    rate = _RATE.search(line, max(0, at - 24)) if (at := line.find("tok/s")) >= 0 else None
    return Reading(
        _whole(found("step")),
        _whole(found("total")),
        _number(found("loss")),
        _number(found("val_loss")),
        _whole(rate[1] or rate[2]) if rate else None,
    )


def _tqdm(line: str) -> Reading:
    if not (bar := _BAR.search(line)):
        return _NOTHING
    step = _whole(bar["step"] or bar["count"])
    loss = val_loss = None
    # Before the first step a loss is only a placeholder, and an evaluation's is only a batch's.
    if step and not _BAR_OF_EVALUATION.match(line):
        loss, val_loss = _BAR_LOSS.search(line), _BAR_VAL_LOSS.search(line)
    if not (loss or bar["total"]):
        return _NOTHING
    return Reading(step, _whole(bar["total"]), _number(loss and loss[1]), _number(val_loss and val_loss[1]))


def _built_in(line: str) -> Reading:
    for pattern in _LINES:
        if match := pattern.search(line):
            return _reading(match)
    return _tqdm(line)


def _may_be_built_in(text: str) -> bool:
    return "oss" in text or ("%" in text and " [" in text) or "bpb" in text


class LineReader:
    """Reads the usual shapes of line. A trainer's subclass reads its program's own.

    Lines come in order and without colours. Reading may begin in mid-log, and lines may be skipped in a flood.
    """

    def __init__(self, words: list[str]) -> None:
        self.words = words
        """The stage's command, which may give what the lines do not, such as the total."""

    def may_match(self, text: str) -> bool:
        """A quick test of a line, or of many at once. Most of a flood of output ends here."""
        return _may_be_built_in(text)

    def read(self, line: str) -> Reading | None:
        return reading if (reading := _built_in(line)) != _NOTHING else None


class ProgressParser:
    """A `regex` with a `step` group replaces the built-in formats. One without adds to them."""

    def __init__(self, regex: str = "", reader: LineReader | None = None) -> None:
        self._reader = reader or LineReader([])
        self._own = re.compile(regex) if regex else None
        self.is_own_only = bool(self._own and "step" in self._own.groupindex)

    def _read(self, line: str) -> Reading | None:
        reading = _NOTHING if self.is_own_only else self._reader.read(line) or _NOTHING
        if self._own and (match := self._own.search(line)):
            own = {name: value for name, value in _reading(match)._asdict().items() if value is not None}
            reading = reading._replace(**own)
        return None if reading == _NOTHING else reading

    def _candidates(self, data: bytes) -> list[str]:
        """The lines that may be progress, without their colours. Most of a flood of output ends here."""
        text, own = data.decode(errors="replace"), self._own
        if not own and not self._reader.may_match(text):
            return []
        text = _STYLE.sub("", text) if "\x1b" in text else text
        lines = [line[: limits.LOG_LINE_BYTES] for line in text.replace("\r", "\n").split("\n") if line]
        return [line for line in lines if (own and own.search(line)) or self._reader.may_match(line)]

    def read(self, line: bytes) -> Reading | None:
        return next(self.read_all(line), None)

    def read_all(self, text: bytes) -> Iterator[Reading]:
        return filter(None, map(self._read, self._candidates(text)))

    def skim(self, text: bytes) -> Iterator[Reading]:
        """The readings that matter in a burst of output: the last ones, validation losses and divergence."""
        lines, last = self._candidates(text), list[Reading]()
        has_loss = has_its_step = False
        while lines and not (has_its_step and len(last) >= _LAST_LINES):
            if reading := self._read(lines.pop()):
                last.append(reading)
                has_loss |= reading.loss is not None
                has_its_step |= has_loss and reading.step is not None
        if not (self._own and "val_loss" in self._own.groupindex):
            lines = [line for line in lines if "val" in (low := line.lower()) or "nan" in low or "inf" in low]
        yield from filter(None, map(self._read, lines))
        yield from reversed(last)
