"""A run's settings by dotted key, as `--if-changed` and `--resume` compare them."""

from collections.abc import Iterable, Iterator
from typing import Any

import msgspec

from containerrun.config.placeholders import Scope, as_text, differ, plain
from containerrun.config.schema import Run, Stage, Work, keys
from containerrun.plan.bind import Binding, Facts, late
from containerrun.plan.model import Plan
from containerrun.secrets.references import revealed

_IGNORED = {"gpus", "gpu_pool", "pass_env", "env_file", "on_success", "on_failure", "hook_timeout", "schedule", "keep"}
_IGNORED |= {"allow_busy_gpus", "runs_per_gpu", "gpu_health", "spare_hosts"}
_IGNORED |= {"notify", "if_changed", "on"}
_TEMPLATES = {"command", "launcher_args", "resume_args", "env", "checkpoint_glob"}


def _flat(table: Any, default: Any, scope: Scope, prefix: str, names: Iterable[str]) -> Iterator[tuple[str, Any]]:
    """Yield the keys that are not at their default, so that a release with a new key changes nobody's settings."""
    for name in names:
        value = getattr(table, name)
        if name in _IGNORED or value == getattr(default, name):
            continue
        if isinstance(value, msgspec.Struct):
            yield from _flat(value, type(value)(), scope, f"{prefix}{name}.", keys(type(value)))
            continue
        if name in _TEMPLATES:
            value = scope.fill(value, prefix + name)
        if isinstance(value, dict):
            yield from ((f"{prefix}{name}.{key}", as_text(item)) for key, item in value.items())
        else:
            yield prefix + name, [as_text(item) for item in value] if isinstance(value, list) else value


def settings(plan: Plan) -> dict[str, Any]:
    """Return the config by dotted key. What depends on the data or on an earlier run stays unfilled."""
    unfilled = {name: late(name) for name in ("previous_checkpoint", "train_tokens")}
    own = [name for name in keys(Run) if name not in {*keys(Work), "stages", "params", "extends"}] + ["timeout"]
    scope = Binding(msgspec.structs.replace(plan, pinned_suffixes={}), None, Facts()).scope(**unfilled)
    found = dict(_flat(plan.config, Run(), scope, "", own))
    found |= {f"params.{name}": scope[name] for name in plan.config.params}
    for stage in plan.stages:
        prefix = f"stages.{stage.name}." if plan.pipeline else ""
        found |= _flat(stage, Stage(), scope, prefix, [name for name in keys(Stage) if name != "name"])
    if plan.pipeline:
        found["stages"] = [stage.name for stage in plan.stages]
    if plan.args:
        found["ARGS"] = plan.args
    found |= {f"${name}": value for name, value in scope.used_environment.items() if value is not None}
    return dict(plain(found))


def changed_settings(before: dict[str, Any], after: dict[str, Any]) -> list[str]:
    def shown(value: Any) -> str:
        words = value if isinstance(value, list) else ["unset" if value is None else value]
        text = " ".join(map(as_text, words))
        return text if len(text) < 60 else "..."

    changed = [key for key in {**before, **after} if differ(*revealed([before.get(key), after.get(key)]))]
    # A variable's effect is the clearer thing to name, where it has one.
    changed = [key for key in changed if not key.startswith("$")] or changed
    lines = (f"{key}: {shown(before.get(key))} -> {shown(after.get(key))}" for key in changed)
    return [line.replace(": ... -> ...", ": changed") for line in lines]
