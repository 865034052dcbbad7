"""Tells which numbers of a log line are its step, its losses and its metrics, by the words before each.

That covers llm.c, nanoGPT, nanochat, llama2.c, torchtitan, litgpt, Megatron, timm, MMEngine, fairseq, tqdm's bars,
`key=value` pairs, JSON and Python's dicts. Other losses and settings, such as `best_loss` and `loss scale`, a test
set's loss, and lines that only recall a loss are passed over.
"""

import re
from functools import lru_cache
from typing import NamedTuple

_NUMBER = re.compile(
    r"(?<![\w.])(?P<value>[-+]?(?:(?:\d{1,3}(?:,\d{3}){1,6}(?![\d.])|\d+)(?:\.\d+)?(?:e[-+]?\d+)?|(?:nan|inf(?:inity)?)\b))"
    r"(?:(?: ?/ {0,12}| of )(?P<total>\d+(?:,\d{3}){0,6}))?(?P<unit>[\w%/]*)"
)
_WHOLE = re.compile(r"[\d,]{1,18}")
_BAR = re.compile(r"(?:%(?:\|[^|]{0,500}\|)? *(?P<step>\d+)/(?P<total>\d+)|(?<!\d)(?P<count>\d+)it) \[\d+:\d\d")
_CHORE_BAR = re.compile(
    r"\b(?:(?:down|up)?load(?:ing)?|map(?:ping)?|filter(?:ing)?|fetching|resolving|casting|extracting|tokeniz\w+"
    r"|generating|sampling|saving|writing|converting|packing|grouping|(?:examples|files?|shards?|b)/s)\b"
)
_EVALUATION_BAR = re.compile(r"\W*(?:val(?:id\w*)?|eval\w*|test(?:ing)?|sanity)\b(?! loss)")
_WRAPPER = re.compile(r"(?:tensor|array|np\.float\d+)\($")
_NAME = re.compile(r"[\w/.]+(?: [\w/.]+)*$")
_SETTING = re.compile(r"(?<!\S)(?!split=|phase=|mode=|stage=)\w+=\S+ ")
_CONTEXT_WORD = re.compile(r"(?<![\w/.-])[a-z]+(?![\w/-]|\.\w)")
_TRAILING_NAME = re.compile(r" (?:(?P<rate>tok(?:en)?s?/s(?:ec)?)|(?:\w+ )?mfu)\b(?! ?[:=]| +\d)")
_REST_OF_A_DATE = re.compile(r" +\d\d:\d\d")
# timm's `Train: 3 [50/200` counts its epochs from 0, and MMEngine's `Epoch(train) [3][50/200]` from 1. So does
# `epoch 3 | 50/200 batches`, of PyTorch's examples and tutorials.
_EPOCH = re.compile(
    r"\b(?:(?P<from_0>train: (?=\d+ \[))|(?P<from_1>epoch\(train\)|epoch(?= +\d+ \| +\d+/ *\d+ batches))|epoch|ep)"
    r"""[ :=\["']{0,8}"""
    r"(?P<epoch>\d{1,9})(?!\.?\d)(?: ?/ ?(?P<epochs>\d{1,9}))?"
)
_KERAS_BAR = re.compile(r" *(?P<step>\d{1,15})/(?P<total>\d{1,15}|unknown) (?:━|\[[=>.]+\]|(?:- )?\d+s )")

_LOG_LEVELS = {"info", "debug", "warning", "warn"}
_VALIDATION = {"val", "valid", "validate", "validation", "eval", "evaluation", "dev"}
_OF_THE_LOSS = {"train", "training", "lm", "mlm", "ce", "nll", "step", "batch", "avg", "average", "mean", "total"}
_OF_THE_LOSS |= {"running", "smooth", "smoothed", "global", "current", "value"}
_OF_THE_STEP = {"global", "train", "training", "trainer", "optimizer", "current", "num"}
_NOT_THE_STEP = {"max", "total", "per", "warmup", "start", "last", "every"}
# A line that opens with one of these recalls a loss, or is about something else.
_NOT_TRAINING = {"best", "lowest", "test", "testing", "sanity", "namespace", "config", "args", "arguments", "sample"}
_NOT_TRAINING |= {"resuming", "resumed", "restored", "loading", "loaded", "saving", "saved", "prompt", "generated"}
_COUNTERS = ("step", "iter", "iteration", "it", "update", "updates")
_METRICS = {
    **dict.fromkeys(("grad_norm", "gradient_norm", "gradnorm", "gnorm", "norm"), "grad_norm"),
    **dict.fromkeys(("lr", "learning_rate"), "lr"),
    **dict.fromkeys(("hellaswag", "hellaswag_acc", "hellaswag_accuracy"), "hellaswag"),
    **dict.fromkeys(("tok_s", "tok_sec", "tokens_s", "tokens_sec", "tokens_per_sec", "tokens_per_second"), "rate"),
    "mfu": "mfu",
}
METRIC_NAMES = frozenset(_METRICS.values())


class Layout(NamedTuple):
    """Says where each value stands in every line of one shape."""

    step: slice | None = None
    total: slice | None = None
    loss: slice | None = None
    val_loss: slice | None = None
    rate: slice | None = None
    metrics: tuple[tuple[str, slice], ...] = ()
    is_bar: bool = False
    is_plain: bool = False
    """Whether `int` and `float` can take the numbers as they stand, which is much quicker."""
    epoch: slice | None = None
    """An epoch that is named before the step, which may then count within it."""
    epochs: slice | None = None
    first_epoch: int | None = None
    """Where the format is known to count within epochs, the number of its first."""
    is_keras: bool = False


class _Field(NamedTuple):
    key: list[str]
    """The parts of the word next to the number: `train/loss` has two."""
    before: list[str]
    """The words that lead up to it."""
    number: re.Match[str]
    start: int

    @property
    def value(self) -> slice:
        return slice(*self.number.span("value"))

    @property
    def total(self) -> slice | None:
        return slice(*self.number.span("total")) if self.number["total"] else None

    @property
    def is_finite(self) -> bool:
        return self.number["value"][-1].isdigit()


def _fields(shape: str) -> list[_Field]:
    fields, end = [], 0
    for number in _NUMBER.finditer(shape):
        start = max(end, number.start() - 80)
        gap = _WRAPPER.sub("", shape[start : number.start()])
        label = gap.rstrip(" \t'\":=[")
        name = _NAME.search(_SETTING.sub(lambda setting: "|" * len(setting[0]), label))
        *before, key = name[0].split() if name else [""]
        before = [word for word in before if word not in _LOG_LEVELS]
        fields.append(_Field(re.findall(r"[^_/.]+", key), before, number, start + (name.start() if name else len(gap))))
        end = number.end()
    return fields


def _loss_kind(field: _Field, *, is_bar: bool) -> str | None:
    """Returns `loss`, `val_loss`, or None for anything else, such as `best_loss` or `loss scale`."""
    words = {*field.before, *field.key}
    if field.number["unit"] or field.number["total"] or not words & {"loss", "bpb"}:
        return None
    if is_bar and not words & _NOT_TRAINING and "loss" in field.key:
        words = {*field.key} | (_VALIDATION & {*field.before[-1:]})  # a bar's description is free text
    others = words - _OF_THE_LOSS - {"loss", "ms", "s"}
    if others & _VALIDATION:
        return None if others - _VALIDATION - {"bpb", "final"} else "val_loss"
    return None if others else "loss"


def _counter_rank(field: _Field, shape: str) -> int | None:
    """Rates how surely a field counts the steps. The lowest is the surest."""
    number, (*parts, last) = field.number, field.key or [""]
    if number["unit"] or not _WHOLE.fullmatch(number["value"]):
        return None
    if not last and field.total and _REST_OF_A_DATE.match(shape, number.end()):
        return None
    if last == "updates" and "num" not in parts:  # only fairseq's num_updates is known to be a count so far
        return None
    if last in _COUNTERS and {*parts} <= _OF_THE_STEP and not {*field.before[-1:]} & _NOT_THE_STEP:
        return _COUNTERS.index(last)
    opens_the_line = not shape[: number.start()].strip() and shape.startswith(" |", number.end())
    if opens_the_line or (field.total and last in ("", "batch", "steps")):
        return len(_COUNTERS)
    return len(_COUNTERS) + 1 if field.total and last == "epoch" else None


def _metric(field: _Field, shape: str) -> str | None:
    if trailing := _TRAILING_NAME.match(shape, field.number.end()):
        return "rate" if trailing["rate"] else "mfu"
    words = [word for word in (*field.before, *field.key) if word not in ("train", "total", "optim", "eval")]
    name = _METRICS.get("_".join(words))
    # nanoGPT's MFU is -100 until it has been measured.
    return None if field.total or (field.is_finite and field.number["value"][0] == "-") else name


def _context(shape: str, fields: list[_Field], loss: _Field) -> set[str]:
    """Returns the words before the loss that name no number, and those that lead up to a counter."""
    pieces, end = [], 0
    for field in fields[: fields.index(loss) + 1]:
        pieces.append(shape[end : field.start])
        if field is not loss and {*field.key} & {*_COUNTERS, "batch", "epoch"}:
            pieces += field.before
        elif field.total and len(field.key) == 1:  # as in `Test: [24/48]`
            pieces += field.key
        end = field.number.end()
    return set(_CONTEXT_WORD.findall(_SETTING.sub("", " ".join(pieces))))


def _bar_layout(shape: str, bar: re.Match[str], named: dict[str, _Field]) -> Layout | None:
    step = slice(*bar.span("step" if bar["step"] else "count"))
    total = slice(*bar.span("total")) if bar["total"] else None
    if _EVALUATION_BAR.match(shape):  # its loss is only a batch's
        named = {}
    if "val_loss" in named and not named["val_loss"].is_finite:  # a placeholder until there has been a validation
        del named["val_loss"]
    if "loss" not in named and (not total or _CHORE_BAR.search(shape)):
        return None
    return _layout(step, total, named)._replace(is_bar=True)


def _layout(step: slice | None, total: slice | None, named: dict[str, _Field]) -> Layout:
    places = {name: field.value for name, field in named.items()}
    loss, val_loss, rate = (places.pop(name, None) for name in ("loss", "val_loss", "rate"))
    return Layout(step, total, loss, val_loss, rate, tuple(places.items()))


def _judge(shape: str) -> Layout | None:
    fields, bar = _fields(shape), _BAR.search(shape)
    named: dict[str, _Field] = {}
    for field in fields:
        follows_loss = field.key == ["val"] and "loss" in named  # as in `loss train: 2.1, val: 2.3`
        if name := "val_loss" if follows_loss else _loss_kind(field, is_bar=bool(bar)) or _metric(field, shape):
            named.setdefault(name, field)
    if (keras := _KERAS_BAR.match(shape)) and "loss" in named:
        total = None if keras["total"] == "unknown" else slice(*keras.span("total"))
        return _layout(slice(*keras.span("step")), total, named)._replace(is_keras=True)
    if bar:
        return _bar_layout(shape, bar, named)
    ranked = [(rank, at) for at, field in enumerate(fields) if (rank := _counter_rank(field, shape)) is not None]
    counter = fields[min(ranked)[1]] if ranked else None
    step, total = (counter.value, counter.total) if counter else (None, None)
    if not (loss := named.get("loss") or named.get("val_loss")):
        is_timed_step = counter and total and counter.key[-1:] == ["step"] and any("time" in f.key for f in fields)
        is_score = "hellaswag" in named and "." in named["hellaswag"].number["value"]
        return _layout(step, total, named) if is_timed_step or is_score else None
    context = _context(shape, fields, loss)
    # Hugging Face's last line has the mean loss of the whole run. What is indented is source code or a table.
    if context & _NOT_TRAINING or "train_runtime" in shape or (not counter and shape[0].isspace()):
        return None
    if context & _VALIDATION and "val_loss" not in named:
        if total:  # it counts the evaluation's own batches
            return None
        named = {"val_loss": loss}
    if "'eval_loss'" in shape and "val_loss" in named and not named["val_loss"].is_finite:
        return None  # Hugging Face's is NaN for a batch without labels, which is no harm
    return _layout(step, total, named)


def _with_epoch(layout: Layout, shape: str) -> Layout:
    found = _EPOCH.search(shape) if layout.step and layout.total else None
    if not (found and layout.step and found.end() < layout.step.start):
        return layout
    return layout._replace(
        epoch=slice(*found.span("epoch")),
        epochs=slice(*found.span("epochs")) if found["epochs"] else None,
        first_epoch=0 if found["from_0"] else 1 if found["from_1"] else None,
    )


@lru_cache(maxsize=2048)
def layout_of(zeroed: bytes) -> Layout | None:
    """Judges a line that is in lower case with 0 for each digit. A log has few such shapes, so each is cached."""
    shape = zeroed.decode()
    if not (layout := _judge(shape)):
        return None
    counts = [shape[place] for place in (layout.step, layout.total, layout.rate) if place]
    is_plain = "0,0" not in shape and all(count.isdigit() and len(count) < 18 for count in counts)
    return _with_epoch(layout, shape)._replace(is_plain=is_plain)
