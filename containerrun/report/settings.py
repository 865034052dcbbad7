"""Compares the settings of runs."""

import json
import shlex
from collections.abc import Sequence
from typing import Any, NamedTuple

from containerrun.config.placeholders import as_text
from containerrun.record.formats import settings_of
from containerrun.record.history import effective_plan
from containerrun.report.differences import Versions
from containerrun.status.model import Status
from containerrun.text import some

_DERIVED = ("world_size", "train_tokens", "steps_per_epoch", "max_steps")
UNSET = "\N{EM DASH}"


class Row(NamedTuple):
    key: str
    values: list[str]


def _settings(status: Status) -> dict[str, Any]:
    """List a run's settings, with what else tells runs apart: what the plan worked out, the GPUs and the code."""
    plan = status.run.plan
    params = {f"params.{name}": plan.values[name] for name in plan.config.params if name in plan.values}
    derived = {name: plan.values.get(name) for name in _DERIVED if name not in plan.config.params}
    derived["train_tokens"] = effective_plan(status.run, status.history).train_tokens
    derived |= {"gpus": plan.config.gpus, "git commit": plan.git_commit, "from checkpoint": plan.from_checkpoint}
    return settings_of(plan) | params | {name: value for name, value in derived.items() if value}


def _word(value: Any) -> str:
    text = json.dumps(value) if isinstance(value, dict) else as_text(value)
    return shlex.quote(text) if len(text.split()) != 1 else text


def _text(value: Any) -> str:
    if isinstance(value, list):
        return " ".join(map(_word, value))
    return UNSET if value is None else as_text(value) or '""'


def _differences(values: list[Any]) -> list[str]:
    """Show the values. Of long, alike commands, show only the words that differ, each with the flag before it."""
    if not all(isinstance(value, list) and len(value) == len(values[0]) > 8 for value in values):
        return [_text(value) for value in values]
    differing = {at for at, words in enumerate(zip(*values, strict=True)) if any(word != words[0] for word in words)}
    kept = differing | {at - 1 for at in differing}
    places = [at for at in range(len(values[0])) if at in kept or at == 0 or at - 1 in kept]
    return [
        " ".join(_word(value[at]) if at in kept else "\N{HORIZONTAL ELLIPSIS}" for at in places) for value in values
    ]


def compare(statuses: list[Status], versions: Sequence[Versions] = ()) -> tuple[list[Row], list[Row]]:
    """List the settings that differ, and those that all the runs share. The params come first."""
    each = [_settings(status) for status in statuses]
    differing, shared = [], []
    for key in sorted({key: None for values in each for key in values}, key=lambda key: not key.startswith("params.")):
        values = [values.get(key) for values in each]
        if len({_text(value) for value in values}) > 1:
            differing.append(Row(key, _differences(values)))
        else:
            shared.append(Row(key, [_text(values[0])]))
    rows = [Row(f"{own.what} ({some(own.files) or 'not fully recorded'})", own.labels) for own in versions if own.text]
    return rows + differing, shared
