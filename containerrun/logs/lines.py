"""Reads steps and losses from the lines that trainers print."""

import math
import re
import string
from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

from containerrun import limits
from containerrun.logs.fields import Layout, layout_of
from containerrun.logs.named import NamedMetric, counter_in

MOST_METRICS = 32
_MOST_CHARACTERS = 4096
_ZEROED = bytes.maketrans(f"123456789{string.ascii_uppercase}".encode(), f"000000000{string.ascii_lowercase}".encode())
_FIGURES = b"0123456789.,+-e #" + bytes(range(128, 256))
_NOT_FINITE = re.compile(r"\b(?:nan|inf|infinity)\b", re.IGNORECASE)
_RATE = re.compile(r"tok/sec: (\d[\d,]{0,20})| (\d[\d,]{0,20}) tok/s")
_STYLE = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")
_EPOCH_HEADING = re.compile(r"\W{0,80}epoch:? \[?(\d{1,9})(?: ?/ ?(\d{1,9}))?\W*", re.IGNORECASE)
_EDGE_LINES = 16
_MOST_SAMPLE_LINES = 1024
Memory = tuple[bool, int, dict[str, bool | int | float | None]]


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
        """Whether a loss is NaN or infinite. One such reading is not yet divergence."""
        return any(loss is not None and not math.isfinite(loss) for loss in (self.loss, self.val_loss))

    @property
    def is_training(self) -> bool:
        """Whether it shows that a step was taken, as a validation at that step does not."""
        return self.loss is not None or (self.step is not None and self.val_loss is None)

    def is_aside(self, total: int | None) -> bool:
        """Whether it is some other bar, such as an evaluation's, amid training steps that have this total."""
        return self.loss is None and self.total is not None and self.total != total and self.val_loss is None


_NOTHING = Reading()


def _number(text: str | None) -> float | None:
    try:
        return None if text is None else float(text.replace(",", "").rstrip("."))
    except ValueError:
        return None


def _whole(text: str | None) -> int | None:
    number = _number(text)
    return int(number) if number is not None and 0 <= number < 1e18 else None


_Converters = tuple[Callable[[str], int | None], Callable[[str], float]]
_PLAIN: _Converters = int, float
_WITH_COMMAS: _Converters = _whole, lambda text: float(text.replace(",", ""))


def _own_reading(match: re.Match[str]) -> Reading:
    groups, line = match.groupdict(), match.string
    rate = _RATE.search(line, max(0, at - 24)) if (at := line.find("tok/s")) >= 0 else None
    return Reading(
        _whole(groups.pop("step", None)),
        _whole(groups.pop("total", None)),
        _number(groups.pop("loss", None)),
        _number(groups.pop("val_loss", None)),
        _whole(rate[1] or rate[2]) if rate else None,
        {name: value for name, text in groups.items() if (value := _number(text and text.rstrip("%"))) is not None}
        or None,
    )


class LineReader:
    """Reads the usual shapes of line. A trainer's subclass reads its program's own.

    Lines come in order and without colours. Reading may begin in mid-log, and lines may be skipped in a flood.
    What it remembers between lines is stored with the metrics, so it must be numbers, in private attributes.
    """

    _epoch: int | None = None
    _epochs: int | None = None
    """As the last heading such as `Epoch 2/10`, or the last step's own line, named them."""
    _is_under_heading = False
    """Whether the bar that follows the last heading has yet to be full."""
    _last_step = 0
    _last_total: int | None = None
    _last_epoch: int | None = None
    _outlives_epochs: bool | None = None
    """Whether the count with `_last_total` goes on from one epoch to the next, once that has been seen."""
    _has_counted = False
    """Whether a line has had a step and a loss. Until then, the step beside the objective is the run's."""

    def __init__(self, words: list[str]) -> None:
        self.words = words
        """The stage's command, which may give what the lines do not, such as the total."""

    def may_match(self, text: str) -> bool:
        """Tests a line quickly, or many at once. Most of a flood of output ends here."""
        return (
            "oss" in text
            or ("%" in text and " [" in text)
            or ("step" in text and "time" in text)
            or "bpb" in text
            or "OSS" in text
            or "wag" in text
            or "poch" in text
        )

    def read(self, line: str) -> Reading | None:
        if line.startswith("wandb:"):  # its summary repeats the last loss, after any error
            return None
        if not (layout := layout_of(line[:_MOST_CHARACTERS].encode().translate(_ZEROED))):
            if heading := _EPOCH_HEADING.fullmatch(line):
                self._epoch, self._epochs = int(heading[1]), _whole(heading[2])
                self._is_under_heading = True
            return None
        step_at, total_at, loss, val_loss, rate, places, is_bar, is_plain, _, _, _, is_keras = layout
        whole, number = _PLAIN if is_plain else _WITH_COMMAS
        step, total = step_at and whole(line[step_at]), total_at and whole(line[total_at])
        if is_bar and not step:  # before the first step a loss is only a placeholder
            return Reading(step, total) if total and not layout.epoch and self._epoch is None else None
        if is_keras:
            # `evaluate` draws the same bar, but under no heading of its own.
            if self._epoch is None or not (self._is_under_heading or val_loss):
                return None
            step, total = self._over_keras_epochs(step or 0, total, self._epoch)
        elif step is not None and total and (loss or self._last_total in (None, total)):
            step, total = self._over_epochs(step, total, layout, line)
        return Reading(
            step,
            total,
            loss and number(line[loss]),
            val_loss and number(line[val_loss]),
            rate and whole(line[rate]),
            {name: number(line[place]) for name, place in places} if places else None,
        )

    def _over_keras_epochs(self, step: int, batches: int | None, epoch: int) -> tuple[int, int | None]:
        """Counts a Keras bar's step over all epochs. Until the first has ended, their length may be unknown."""
        self._is_under_heading = step != batches
        return max(0, epoch - 1) * (batches or 0) + step, batches and self._epochs and batches * self._epochs

    def _over_epochs(self, step: int, total: int, layout: Layout, line: str) -> tuple[int, int | None]:
        """Returns the step, and the total unless it may be only one epoch's."""
        if layout.epoch:
            self._epoch = int(line[layout.epoch])
            self._epochs = int(line[layout.epochs]) if layout.epochs else None
            if layout.first_epoch is not None:
                return max(0, self._epoch - layout.first_epoch) * total + step, None
        if total != self._last_total:
            self._outlives_epochs = None
        elif self._epoch != self._last_epoch and self._last_epoch is not None:
            self._outlives_epochs = step > self._last_step
        self._last_step, self._last_total, self._last_epoch = step, total, self._epoch
        return step, total if self._epoch is None or self._outlives_epochs or self._epochs == 1 else None


class ProgressParser:
    """Reads one log, in order. A `regex` with a `step` group replaces the built-in formats; others add to them."""

    def __init__(self, regex: str = "", reader: LineReader | None = None, wanted: str = "") -> None:
        self.wanted, self.named = wanted, NamedMetric(wanted) if wanted else None
        """The objective's name, and its reader, which is dropped once a hook sends that metric."""
        self.reader = reader or LineReader([])
        self.regex, self._own = regex, re.compile(regex) if regex else None
        self.is_own_only = bool(self._own and "step" in self._own.groupindex)
        self._expects_sample, self._sample_lines_left = False, 0

    def fresh(self) -> "ProgressParser":
        """Returns a parser like this one that has read nothing."""
        return ProgressParser(self.regex, type(self.reader)(self.reader.words), self.wanted)

    def memory(self) -> Memory:
        """Returns what it knows from the lines so far, with which `recall` lets another go on from there."""
        numbers = {name: value for name, value in vars(self.reader).items() if isinstance(value, int | float | None)}
        return self._expects_sample, self._sample_lines_left, numbers

    def recall(self, memory: Memory) -> None:
        self._expects_sample, self._sample_lines_left, numbers = memory
        vars(self.reader).update({name: value for name, value in numbers.items() if name.startswith("_")})

    def _read_with_regex(self, line: str) -> Reading | None:
        reading = None if self.is_own_only or not self.reader.may_match(line) else self.reader.read(line)
        if not (self._own and (match := self._own.search(line))) or (own := _own_reading(match)) == _NOTHING:
            return reading
        if not reading:
            return own
        metrics = (reading.metrics or {}) | (own.metrics or {})
        given = {name: value for name, value in own._asdict().items() if value is not None}
        return reading._replace(**given)._replace(metrics=metrics or None)

    def _read_with_name(self, line: str) -> Reading | None:
        reading, line = self._read_with_regex(line), line[:_MOST_CHARACTERS]
        if reading and reading.step is not None and reading.loss is not None:
            self.reader._has_counted = True
        if not (self.named and (values := self.named.read(line))):
            return reading
        if not reading:
            step, total = (None, None) if self.reader._has_counted or self.is_own_only else counter_in(line)
            return Reading(step, total, metrics=values)
        return reading._replace(metrics=values | (reading.metrics or {}))

    def _without_samples(self, lines: list[str]) -> Iterator[str]:
        """Leaves out the free text that llm.c and its kin print between `generating:` and the second `---`."""
        for line in lines:
            if self._sample_lines_left:
                self._sample_lines_left = 0 if line == "---" else self._sample_lines_left - 1
            elif self._expects_sample and line == "---":
                self._sample_lines_left = _MOST_SAMPLE_LINES
            elif line != "generating:":
                yield line
            self._expects_sample = line == "generating:" and not self._sample_lines_left

    def _may_match(self, text: str) -> bool:
        return self.reader.may_match(text) or bool(self.named and self.named.may_match(text))

    def _has_samples(self, text: str) -> bool:
        return bool(self._expects_sample or self._sample_lines_left or "generating:" in text)

    def lines_in(self, data: bytes) -> list[str]:
        """Splits into lines without colours and samples. Returns none if none can be progress."""
        has_samples = self._has_samples(text := data.decode(errors="replace"))
        if not (self._own or has_samples or self._may_match(text)):
            return []
        text = _STYLE.sub("", text) if "\x1b" in text else text
        lines = list(filter(None, text.replace("\r", "\n").split("\n")))
        if len(text) > limits.LOG_LINE_BYTES and max(map(len, lines), default=0) > limits.LOG_LINE_BYTES:
            lines = [line[: limits.LOG_LINE_BYTES] for line in lines]
        return list(self._without_samples(lines)) if has_samples else lines

    def _candidates(self, lines: list[str]) -> list[str]:
        own, may_match = self._own, self._may_match if self.named else self.reader.may_match
        return list(filter((lambda line: own.search(line) or may_match(line)) if own else may_match, lines))

    def _read_candidates(self, lines: list[str]) -> Iterator[Reading]:
        read = self._read_with_name if self.named else self._read_with_regex if self._own else self.reader.read
        return filter(None, map(read, lines))

    def read_lines(self, lines: list[str]) -> Iterator[Reading]:
        return self._read_candidates(self._candidates(lines))

    def read(self, line: bytes) -> Reading | None:
        return next(self.read_all(line), None)

    def read_all(self, text: bytes) -> Iterator[Reading]:
        return self.read_lines(self.lines_in(text))

    def skim(self, text: bytes) -> Iterator[Reading]:
        """Reads like `read_all`, but skips the middle of a long row of lines that differ only in finite figures."""
        lines, kept, start = self._candidates(self.lines_in(text)), list[str](), 0
        if not lines:
            return iter(())
        for _, alike in groupby("\n".join(lines).encode().translate(None, _FIGURES).split(b"\n")):
            end = start + len(list(alike))
            if end - start <= 2 * _EDGE_LINES or _NOT_FINITE.search(lines[start]):
                kept += lines[start:end]
            else:
                kept += lines[start : start + _EDGE_LINES] + lines[end - _EDGE_LINES : end]
            start = end
        return self._read_candidates(kept)
