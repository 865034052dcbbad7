"""Formats the `key=value` lines of a run's meta files."""

from typing import Any

from containerrun.config.placeholders import as_text
from containerrun.plan.bind import Binding, known_values

_META_NAMES = ("train_tokens", "epochs", "steps_per_epoch", "max_steps", "total_batch_size")


def meta_text(binding: Binding, first: dict[str, Any]) -> str:
    """Format the given values, the data's arithmetic, and every param."""
    values = known_values(binding.scope(), keep_late=True)
    names = ("run_dir", *_META_NAMES, *binding.plan.config.params, "train_pattern", "val_pattern")
    lines = first | {name: values[name] for name in names if name in values and name not in first}
    one_line = str.maketrans({"\n": "\\n", "\r": "\\r"})
    return "".join(f"{key}={as_text(value)}".translate(one_line) + "\n" for key, value in lines.items())
