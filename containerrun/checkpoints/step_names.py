"""Reads steps from checkpoints' names. A number is not a step until something shows that it is."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import lru_cache
from typing import NamedTuple

_NUMBER = re.compile(r"([a-z]*)([-_=. ]?)(\d+(?:\.\d+)*)(?=(.{0,4}))", re.IGNORECASE)
_STEP_WORD = re.compile(r"[a-z]*(?:steps?|iters?|iterations?|updates?)")
_CHECKPOINT_WORDS = ("checkpoint", "ckpt")
_EPOCH_WORDS = ("epoch", "epochs", "ep")
_NEVER = re.compile(
    r"[a-z]*(?:rank|shard|seed|fold|loss|version)|top|v|of|ver|part|acc|accuracy|score|lr|bs|dim|layers?"
    r"|worker|node|gpu|trial|run|tp|pp|mp|dp"
    r"|val|metric|ppl|perplexity|bleu|wer|cer|auc|map|iou|err|error|mse|mae|rmse|fid|psnr|reward"
)
_TIME = re.compile(r"(?<!\d)(?:20\d\d-?[01]\d-?[0-3]\d(?:[-_T.]?\d\d){0,3}|1\d{9}(?:\d{3})?)(?!\d)")
_MOST_SLOTS = 10
# In gpt2, fp16 and resnet50 the number is part of a word.
_MAY_TOUCH = ("", "model", "weights", "state", "snapshot", "net", "e", "it", *_CHECKPOINT_WORDS, *_EPOCH_WORDS)


def likeliest_step(path: str) -> int | None:
    """Guesses the step, which is good only for `${checkpoint_step}` where none is certain."""
    name = path.rstrip("/").rpartition("/")[2]
    found = re.findall(r"(?i)(?:step|iter)[a-z]*[-_=]?(\d{1,18})", name) or re.findall(r"\d{1,18}", name)
    return int(found[-1]) if found else None


def _may_be_step(number: re.Match[str]) -> bool:
    word, gap, digits, after = (part.lower() for part in number.groups())
    if not digits.isdecimal() or len(digits) > 18 or _NEVER.fullmatch(word):
        return False
    times = _TIME.finditer(number.string)
    if any(time.start() <= number.start(3) < time.end() for time in times) and not _STEP_WORD.fullmatch(word):
        return False
    if after[:1].isalpha() or after in ("-of-", "_of_"):  # 124M, 3e-4, 1-of-8
        return False
    return (bool(gap) and (word, gap) != ("e", "-")) or (not gap and bool(word in _MAY_TOUCH or _STEP_WORD.match(word)))


def _is_epoch(number: re.Match[str]) -> bool:
    return number[1].lower() in _EPOCH_WORDS and number[3].isdecimal()


def _without(name: str, numbers: list[re.Match[str]]) -> str:
    for number in sorted(numbers, key=lambda number: -number.start()):
        name = f"{name[: number.start(3)]}\0{name[number.end(3) :]}"
    return name


class _Name(NamedTuple):
    shapes: dict[str, re.Match[str]]
    """The name with a gap for each number that could be the step. Beside a step, the epoch changes too."""
    named_step: int | None
    """The number that a word calls the step."""
    epochs: list[int]


@lru_cache(maxsize=8192)  # a folder is listed many times
def _read_name(name: str) -> _Name:
    numbers = list(filter(_may_be_step, _NUMBER.finditer(name)))
    epochs = [int(number[3]) for number in _NUMBER.finditer(name) if _is_epoch(number)]
    if steps := [number for number in numbers if _STEP_WORD.fullmatch(number[1].lower())]:
        changing = [number for number in steps if number[3] == steps[-1][3]] + list(filter(_is_epoch, numbers))
        return _Name({_without(name, changing): steps[-1]}, int(steps[-1][3]), epochs)
    is_named = len(numbers) == 1 and numbers[0][1].lower() in _CHECKPOINT_WORDS
    shapes = {_without(name, [number]): number for number in numbers}
    return _Name(shapes, int(numbers[0][3]) if is_named else None, epochs)


def _counts_steps(members: list[re.Match[str]], written: Mapping[str, float]) -> bool:
    """Whether the number that differs among these names is a step, and not an index, a slot or a place in an epoch."""
    members = sorted(members, key=lambda number: int(number[3]))
    values, word = [int(number[3]) for number in members], members[0][1].lower()
    if _STEP_WORD.fullmatch(word):
        epochs = [_read_name(number.string).epochs for number in members]
        return epochs == sorted(epochs) and len(set(values)) == len(values)
    if word in _EPOCH_WORDS or values != list(range(len(values))):
        return True
    if word not in _CHECKPOINT_WORDS:
        return False  # consolidated.00.pth, consolidated.01.pth
    # A script that rotates a few slots writes the lowest again after the highest.
    times = [written.get(number.string, 0.0) for number in members]
    return len(values) > _MOST_SLOTS or times[-1] == max(times)


class StepNames:
    """Finds the steps in `names`, which are paths below a shared folder, so a step may be in a folder's name.

    `written` has the time at which each was written, where that is known.
    """

    def __init__(self, names: Iterable[str], written: Mapping[str, float] | None = None) -> None:
        self.steps: dict[str, int] = {}
        """The steps that are certain."""
        self.series: dict[str, str] = {}
        """For a name that differs from another in its step alone, a key that they share."""
        read = {name: _read_name(name) for name in names}
        members: dict[str, list[re.Match[str]]] = defaultdict(list)
        for each in read.values():
            for shape, number in each.shapes.items():
                members[shape].append(number)
        is_series = {shape: _counts_steps(found, written or {}) for shape, found in members.items() if len(found) > 1}
        for name, (found, named_step, _) in read.items():
            varying = [shape for shape in found if is_series.get(shape)]
            if len(varying) == 1:
                self.steps[name], self.series[name] = int(found[varying[0]][3]), varying[0]
            elif is_series.keys().isdisjoint(found) and named_step is not None:
                self.steps[name] = named_step
