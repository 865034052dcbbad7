"""Which success becomes `promoted`, the run that the next one starts from."""

import math

from containerrun.config.placeholders import Scope
from containerrun.errors import Error
from containerrun.plan.model import Plan
from containerrun.record import events, links
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir


def _promoted(plan: Plan) -> RunDir | None:
    return links.linked(plan.config.run_root, links.PROMOTED, plan.identity)


def previous_checkpoint(plan: Plan) -> str:
    promoted = _promoted(plan)
    checkpoint = promoted and read_history(promoted).checkpoint
    if not (promoted and checkpoint):
        return ""
    # The run directory may have been moved since.
    _, found, rest = checkpoint["path"].rpartition(f"/{promoted.id}/")
    return str(promoted.path / rest if found else rest)


def _losses(history: History) -> dict[str, float | None]:
    """From the last stage that printed a validation loss."""
    ends = [event["progress"] for event in history.of_kind("stage_ended") if event.get("progress")]
    progress: dict[str, float] = next((one for one in reversed(ends) if "val_loss" in one), {})
    return {name: progress.get(name) for name in ("val_loss", "initial_val_loss")}


def _objection(run: RunDir, history: History, earlier: History | None) -> str | None:
    if earlier and earlier.checkpoint and not history.checkpoint:
        return "it wrote no checkpoint"
    if not (condition := run.plan.config.promote_if):
        return None
    previous = _losses(earlier)["val_loss"] if earlier else None
    values = _losses(history) | {"previous_val_loss": math.inf if previous is None else previous}
    if unknown := [name for name, value in values.items() if value is None and name in condition]:
        return f"promote_if needs {unknown[0]}, and the log has none (see progress_regex)"
    try:
        if Scope({}, values, {}).evaluate(condition):
            return None
    except Error as error:
        return f"promote_if: {error}"
    return (
        f"{condition} is false ("
        + ", ".join(f"{name} {value}" for name, value in values.items() if name in condition)
        + ")"
    )


def promote_if_better(run: RunDir, history: History) -> None:
    current = _promoted(run.plan)
    # It is the current one already if a driver was killed just after moving the link.
    if not (current and current.id == run.id):
        if objection := _objection(run, history, read_history(current) if current else None):
            events.append(run, "not_promoted", reason=objection)
            return
        links.point(links.PROMOTED, run)
    events.append(run, "promoted")
