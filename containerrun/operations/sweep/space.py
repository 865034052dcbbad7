"""Reads a search from `[runs.NAME.sweep]`: its sampler, its count, and the range or the choices of each key."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from containerrun import limits
from containerrun.config import kinds
from containerrun.config.merge import Table, path_of
from containerrun.errors import Error, Findings
from containerrun.operations.sweep.trials import Overrides, as_typed, flat
from containerrun.record.events import Range

_FORMS = 'Write "log(1e-5, 1e-2)", "uniform(0, 0.3)", "int(2, 8)" or a list such as ["relu", "gelu"].'
_KEYS = ("search", "count", "space", "seed")
_COUNT = 20

Space = dict[str, Range | list[str]]
"""By key, a range, or the choices as they would be typed after `--set KEY=`."""


class SearchSettings(NamedTuple):
    sampler: str
    count_of_trials: int
    space: Space
    seed: int | None


def _range(text: str) -> Range:
    if not (found := re.fullmatch(r"\s*(log|uniform|int)\s*\(([^,]*),([^,]*)(?:,([^,]*))?\)\s*", text)):
        raise Error(f"{text!r} is not a range. {_FORMS}")
    kind, *words = found.groups()
    try:
        low, high, step = (float(word if word is not None else 1) for word in words)
    except ValueError:
        raise Error(f"{text} has something that is not a number. {_FORMS}") from None
    if not math.isfinite(high - low + step):
        raise Error(f"{text} has no end. Give it finite numbers.")
    if low >= high:
        fix = "Put the lower end first." if low > high else f"Widen it, or write [{words[0].strip()}] for one value."
        raise Error(f"the range {text} is empty. {fix}")
    if kind == "log" and low <= 0:
        raise Error(f"{text} must begin above 0. Raise its lower end, or use uniform.")
    if kind != "int" and words[2] is not None:
        raise Error(f"only int takes a step. Write {kind}({words[0]},{words[1]}).")
    if kind == "int" and not all(number.is_integer() for number in (low, high, step)):
        raise Error(f"{text} takes whole numbers. For fractions, use uniform.")
    if kind == "int" and (step < 1 or (high - low) % step):
        raise Error(f"the steps of {text} do not lead from its lower end to its upper. Change the step or an end.")
    return Range(kind, low, high, int(step))


def _values(given: Any) -> Range | list[str]:
    if isinstance(given, str):
        return _range(given)
    if not isinstance(given, list):
        raise Error(f"{as_typed(given)} is not a range. {_FORMS}")
    if not given:
        raise Error("the list is empty. Give it values, or remove it.")
    return list(dict.fromkeys(map(as_typed, given)))


def is_search(table: Any) -> bool:
    return isinstance(table, dict) and any(key in table for key in _KEYS)


def read_search(table: Table, overrides: Sequence[str], params: Table) -> SearchSettings:
    """Read the table of a search, or refuse it. A key that `overrides` set for every trial is not searched."""
    findings, space, count, seed = Findings(), Space(), _COUNT, None
    if (sampler := table.get("search")) not in ("random", "tpe"):
        findings.add('sweep.search: write search = "tpe" or search = "random", to say how `space` is searched.')
    for key in (key for key in ("grid", "trials") if table.get(key)):
        findings.add(f"sweep.{key}: a search chooses its own trials. Move these values to `space`, as lists.")
    with findings.collect("sweep.count: "):
        count = kinds.whole(1, limits.TRIALS).read(table.get("count", _COUNT))
    with findings.collect("sweep.seed: "):
        seed = kinds.whole(0).read(table["seed"]) if "seed" in table else None
    fixed = [path_of(override.partition("=")[0].strip(), params) for override in overrides]
    given = dict(flat(table["space"])) if isinstance(table.get("space"), dict) else {}
    if not (given := {key: values for key, values in given.items() if path_of(key, params) not in fixed}):
        findings.add('sweep.space: there is nothing to search. Give it keys, as in space = { lr = "log(1e-5, 1e-2)" }.')
    for key, values in given.items():
        with findings.collect(f"sweep.space.{key}: "):
            space[key] = _values(values)
    findings.refuse()
    return SearchSettings(str(sampler), count, space, seed)


def lifted(settings: SearchSettings, lift: Callable[[str], str]) -> SearchSettings:
    """Take the secrets out of the choices. `lift` does so for one override."""
    space = {
        key: [lift(f"{key}={one}").partition("=")[2] for one in values] if isinstance(values, list) else values
        for key, values in settings.space.items()
    }
    return settings._replace(space=space)


def spelled(values: Range, number: float) -> str:
    """Spell the nearest number of a range, with few enough digits to read and enough to tell its trials apart."""
    if values.kind == "int":
        return str(int(min(max(number, values.low), values.high)))
    narrowness = max(abs(values.low), abs(values.high)) / (values.high - values.low)
    rounded = float(f"{number:.{4 + max(0, round(math.log10(narrowness)))}g}")
    return repr(min(max(rounded, values.low), values.high))


def ends_of(values: Range | list[str]) -> list[str]:
    """List all the choices, or a range's ends, with a fraction between them unless it has only whole numbers."""
    if isinstance(values, list):
        return values
    between = [values.low + (values.high - values.low) / math.pi] * (values.kind != "int")
    return [spelled(values, number) for number in (values.low, *between, values.high)]


def examples(space: Space) -> Iterator[tuple[str, Overrides]]:
    """Yield a trial for each end and choice of each key, with that key. The other keys have their first values."""
    first = {key: ends_of(values)[0] for key, values in space.items()}
    for key, values in space.items():
        for value in ends_of(values):
            yield key, tuple(f"{name}={text}" for name, text in (first | {key: value}).items())


def size_of(space: Space) -> float:
    """Count the different trials that there are."""
    return math.prod(
        len(one) if isinstance(one, list) else (one.high - one.low) // one.step + 1 if one.kind == "int" else math.inf
        for one in space.values()
    )
