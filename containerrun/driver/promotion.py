"""Which success becomes `promoted`, the run that the next one starts from."""

import os
import re

from containerrun.config.placeholders import Scope
from containerrun.errors import Error
from containerrun.plan.model import Plan
from containerrun.record import events, links
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir

# Not infinity, which expressions refuse: `val_loss < previous_val_loss - 0.01` must hold on the first night.
_NO_PREVIOUS_LOSS = 1e30


def _promoted(plan: Plan) -> RunDir | None:
    return links.linked(plan.config.run_root, links.PROMOTED, plan.identity)


def previous_checkpoint(plan: Plan) -> str:
    promoted = _promoted(plan)
    broken = None if promoted else links.broken(plan.config.run_root, links.PROMOTED, plan.identity)
    if broken and plan.uses_previous_checkpoint:
        raise Error(
            f"previous_checkpoint: {broken} points at {os.readlink(broken)}, which is gone or cannot be read. "
            "Point it at the run's new name with `ln -sfn`, or remove it to start afresh."
        )
    checkpoint = promoted and read_history(promoted).checkpoint
    if not (promoted and checkpoint):
        return ""
    path: str = checkpoint["path"]
    # The run directory may have been moved or renamed since.
    inside = re.fullmatch(rf".*/{re.escape(promoted.id[:15])}[^/]*/(.+)", path, re.DOTALL)
    if inside and (promoted.path / inside[1]).exists():
        return str(promoted.path / inside[1])
    if plan.uses_previous_checkpoint and not plan.config.hosts:  # other hosts are asked for it later
        _check_intact(promoted, path, checkpoint["modified"])
    return path


def _check_intact(promoted: RunDir, path: str, modified: float) -> None:
    """Outside its run directory, a checkpoint may have been overwritten by a worse, failed or tagged run."""
    afresh = f"remove the `promoted` link in {promoted.path.parent} to start afresh"
    if not os.path.exists(path):
        raise Error(f"previous_checkpoint: {path}, of the promoted run, is gone. Restore it, or {afresh}.")
    if abs(os.path.getmtime(path) - modified) > 0.002:
        raise Error(
            f"previous_checkpoint: {path} has been written again since {promoted.label} was promoted. "
            f"Have each run save under ${{run_dir}}, and {afresh}."
        )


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
    values = _losses(history) | {"previous_val_loss": _NO_PREVIOUS_LOSS if previous is None else previous}
    values = {name: value for name, value in values.items() if re.search(rf"\b{name}\b", condition)}
    if unknown := [name for name, value in values.items() if value is None]:
        return f"promote_if needs {unknown[0]}, and the log has none (see progress_regex)"
    try:
        if Scope({}, values, {}).evaluate(condition):
            return None
    except Error as error:
        return f"promote_if: {error}"
    shown = ", ".join(f"{name} {value}" for name, value in values.items())
    return f"{condition} is false" + (f" ({shown})" if shown else "")


def promote_if_better(run: RunDir, history: History) -> None:
    current = _promoted(run.plan)
    # It is the current one already if a driver was killed just after moving the link.
    if not (current and current.id == run.id):
        if objection := _objection(run, history, read_history(current) if current else None):
            events.append(run, "not_promoted", reason=objection)
            return
        links.point(links.PROMOTED, run)
    events.append(run, "promoted")
