"""Evaluates `promote_if` at the end of a run, or the default rule where a run has none."""

from typing import Any

from containerrun.config.objective import Objective
from containerrun.config.placeholders import Scope, names_in
from containerrun.errors import Error
from containerrun.text import suggestion

Snapshot = dict[str, Any]
NAMES = ("val_loss", "initial_val_loss", "previous_val_loss", "step", "total")
ALWAYS = "always"
_METRICS = "metrics."
# Not infinity, which expressions refuse: `val_loss < previous_val_loss - 0.01` must hold on the first night.
_NO_PREVIOUS_LOSS = 1e30


def _names(condition: str) -> list[str]:
    used = dict.fromkeys(names_in(condition))
    return [name for name in NAMES if name in used] + [name for name in used if name.startswith(_METRICS)]


def check(condition: str) -> None:
    if condition == ALWAYS:
        return
    names = _names(condition)
    for name in names_in(condition):
        if name not in (*names, "true", "false"):
            fix = suggestion(name, NAMES, f"Use {', '.join(NAMES)}, or metrics.NAME for another value in the log.")
            raise Error(f"unknown name {name}. {fix}")
    Scope({}, {name: float(number) for number, name in enumerate(names, 1)}, {}).evaluate(condition)


def _last_with(name: str, snapshots: list[Snapshot]) -> Snapshot:
    return next((snapshot for snapshot in reversed(snapshots) if name in snapshot), {})


def _values(snapshots: list[Snapshot], previous: list[Snapshot]) -> dict[str, float | None]:
    """Takes each value from the last stage that printed it. One that was not finite is None."""
    validated = _last_with("val_loss", snapshots)
    trained = _last_with("loss", snapshots) or _last_with("step", snapshots)  # not a later stage's bar
    values = {name: value for name, value in validated.items() if name in ("val_loss", "initial_val_loss")}
    values |= {name: trained[name] for name in ("step", "total") if trained.get(name) is not None}
    for snapshot in snapshots:
        values |= {_METRICS + name: value for name, value in (snapshot.get("metrics") or {}).items()}
    loss = _last_with("val_loss", previous).get("val_loss")
    return values | {"previous_val_loss": _NO_PREVIOUS_LOSS if loss is None else loss}


def needs_promoted_run(condition: str) -> bool:
    return not condition or "previous_val_loss" in _names(condition)


def default_objection(
    snapshots: list[Snapshot], objective: Objective, own: float | None, theirs: float | None, *, ended_early: str
) -> str | None:
    """Returns why a run with no promote_if is not promoted, or None. `theirs` is the promoted model's score."""
    for name in ("loss", "val_loss"):
        if _last_with(name, snapshots).get(name, 0) is None:
            return f"its last {name} was NaN or infinite"
    name = objective.name
    if own is None or theirs is None:
        return f"it ended early, and no {name} shows it to be as good as the promoted model" if ended_early else None
    if objective.cost(own) > objective.cost(theirs) + (0 if ended_early else abs(theirs) / 10 * (1 + 1e-9)):
        how = f"it ended early, and its {name} is" if ended_early else f"its {name} is over a tenth"
        return f"{how} worse than the promoted model's ({own:g} against {theirs:g})"
    return None


def initial_score(snapshots: list[Snapshot], objective: Objective) -> float | None:
    """Returns what a run measured of the model that it started from. One that validates only once has not."""
    if objective.among(["val_loss"]):
        last = _last_with("val_loss", snapshots)
        return None if last.get("initial_val_loss") == last.get("val_loss") else last.get("initial_val_loss")
    # Only of a stage that went on to train. A later one's first value is that of the new model.
    trained = _last_with("loss", snapshots) or _last_with("step", snapshots)
    initial: dict[str, float] = trained.get("initial_metrics", {})
    return initial.get(objective.among(initial) or "")


def objection(condition: str, snapshots: list[Snapshot], previous: list[Snapshot]) -> str | None:
    """Returns why the condition fails, or None. The snapshots are each stage's last progress, here and previously."""
    values = _values(snapshots, previous)
    try:
        names = _names(condition)
        for name in names:
            if name not in values:
                return f"promote_if needs {name}, and the log has none (see progress_regex)"
            if values[name] is None:
                return f"promote_if needs {name}, which was NaN or infinite"
        if Scope({}, values, {}).evaluate(condition):
            return None
    except Error as error:
        return f"promote_if: {error}"
    shown = ", ".join(f"{name} {values[name]}" for name in names)
    return f"{condition} is false" + (f" ({shown})" if shown else "")
