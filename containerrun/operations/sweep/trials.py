"""Lists the trials of a sweep as overrides, from `[runs.NAME.sweep]` and from KEY=V1,V2 on the command line."""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import Any

from containerrun import limits
from containerrun.config.merge import Table, path_of, typed, value_of
from containerrun.config.placeholders import as_text, plain
from containerrun.errors import Error

Overrides = tuple[str, ...]
_PIECE = re.compile(r"""(?<!\w)"(?:\\.|[^"\\])*"|(?<!\w)'[^']*'|.""", re.DOTALL)


def split_values(text: str) -> list[str]:
    """Split text at the commas that are outside quotes and brackets."""
    values, depth = [""], 0
    for piece in _PIECE.findall(text):
        depth += (piece in ("[", "{", "(")) - (piece in ("]", "}", ")"))
        if piece == "," and depth <= 0:
            values.append("")
        else:
            values[-1] += piece
    return [value.strip() for value in values]


def _as_toml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_as_toml, value))}]"
    return as_text(value) if isinstance(value, float) else json.dumps(value, ensure_ascii=False)


def as_typed(value: Any) -> str:
    """Spell a value as it would be typed after `--set KEY=`."""
    return value if isinstance(value, str) and typed(value) == value else _as_toml(value)


def flat(table: Table, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in table.items():
        yield from flat(value, f"{prefix}{name}.") if isinstance(value, dict) else [(prefix + name, value)]


def values_in(overrides: Sequence[str]) -> dict[str, str]:
    return {key: text for key, _, text in (override.partition("=") for override in overrides)}


def overrides_of(values: dict[str, str]) -> Overrides:
    return tuple(f"{key}={text}" for key, text in values.items())


def _file_grid(grid: Any) -> dict[str, list[str]]:
    if not isinstance(grid, dict):
        raise Error("sweep.grid: expected a table of lists, such as { lr = [1e-4, 1e-3] }.")
    axes = {key: values if isinstance(values, list) else [values] for key, values in flat(grid)}
    if empty := [key for key, values in axes.items() if not values]:
        raise Error(f"sweep.grid.{empty[0]}: the list is empty. Give it values, or remove it.")
    return {key: list(map(as_typed, values)) for key, values in axes.items()}


def _typed_grid(words: Sequence[str]) -> dict[str, list[str]]:
    axes: dict[str, list[str]] = {}
    for word in words:
        key, equals, text = (part.strip() for part in word.partition("="))
        if not (key and equals):
            raise Error(f"{word}: write it as KEY=V1,V2, with no spaces. Arguments for the command go after --.")
        if key in axes:
            raise Error(f"{key} is given twice. List all of its values once: {key}=V1,V2.")
        axes[key] = split_values(text)
        if "" in axes[key]:
            raise Error(f"""{word}: a value is missing. Remove the extra comma, or write '""' for empty text.""")
    return axes


def _arriving(value: Any) -> Any:
    return list(map(_arriving, value)) if isinstance(value, list) else as_text(value)


def identity_of(overrides: Sequence[str], params: Table, respell: Callable[[Any], Any] = plain) -> str:
    """Make a key that trials share if their programs get the same text. `respell` is for an earlier format."""
    values = {}
    for key, _, text in (override.partition("=") for override in overrides):
        path = path_of(key, params)
        values[".".join(path)] = _arriving(respell(value_of(path, text, params)))
    return json.dumps(values, sort_keys=True)


def expand(table: Any, words: Sequence[str], params: Table) -> list[Overrides]:
    """List the file's trials, its grid, then the command line's, without repeats. The last key changes fastest."""
    if not isinstance(table, dict):
        raise Error("sweep: expected a table, such as [runs.NAME.sweep].")
    listed = table.get("trials", [])
    if not isinstance(listed, list) or not all(isinstance(trial, dict) for trial in listed):
        raise Error("sweep.trials: expected a list of tables, such as [{ lr = 1e-4 }, { lr = 1e-3, warmup = 100 }].")
    grids = [grid for grid in (_file_grid(table.get("grid", {})), _typed_grid(words)) if grid]
    count = len(listed) + sum(math.prod(map(len, grid.values())) for grid in grids)
    if not count:
        raise Error("there is nothing to sweep over. Add KEY=V1,V2 to the command, or a grid to [runs.NAME.sweep].")
    if count > limits.TRIALS:
        raise Error(f"that is {count:,} trials, and a sweep may have {limits.TRIALS:,}. Give fewer values.")
    trials = [tuple(f"{key}={as_typed(value)}" for key, value in flat(trial)) for trial in listed]
    for grid in grids:
        trials += product(*([f"{key}={value}" for value in values] for key, values in grid.items()))
    unique: dict[str, Overrides] = {}
    for trial in trials:
        unique.setdefault(identity_of(trial, params), trial)
    return list(unique.values())
