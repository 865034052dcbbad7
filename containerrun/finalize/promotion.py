"""Which success becomes `promoted`, the run that the next one starts from."""

import os
import re

import msgspec

from containerrun.errors import Error
from containerrun.plan import promote_if
from containerrun.plan.model import Plan
from containerrun.plan.paths import is_within
from containerrun.plan.seen import SeenShard
from containerrun.plan.shards import parse_shard_table
from containerrun.record import event_log, events, links, model_link
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir


def promoted_run(plan: Plan) -> RunDir | None:
    return links.linked(plan.config.run_root, links.PROMOTED, plan.identity)


def _check_link(plan: Plan, key: str) -> None:
    """A link that leads nowhere does not mean that nothing has been promoted."""
    if broken := links.broken(plan.config.run_root, links.PROMOTED, plan.identity):
        raise Error(
            f"{key}: {broken} points at {os.readlink(broken)}, which is gone or cannot be read. "
            "Point it at the run's new name with `ln -sfn`, or remove it to start afresh."
        )


def _checkpoint_path(run: RunDir, history: History) -> str:
    path = history.checkpoint.path if history.checkpoint else ""
    # The run directory may have been moved or renamed since.
    inside = re.fullmatch(rf".*/{re.escape(run.id[:15])}[^/]*/(.+)", path, re.DOTALL)
    return str(run.path / inside[1]) if inside and (run.path / inside[1]).exists() else path


def previous_checkpoint(plan: Plan) -> str:
    if not (promoted := promoted_run(plan)):
        if plan.uses_previous_checkpoint:
            _check_link(plan, "previous_checkpoint")
        return ""
    history = read_history(promoted)
    if not history.checkpoint:
        return ""
    path = _checkpoint_path(promoted, history)
    is_its_own = is_within(path, str(promoted.path)) and os.path.exists(path)
    if plan.uses_previous_checkpoint and not (is_its_own or plan.is_remote):  # other hosts are asked for it later
        _check_intact(promoted, path, history.checkpoint.modified)
    return path


def seen_shards(plan: Plan) -> list[SeenShard]:
    """What the promoted model has been trained on, where `data.only_new` asks."""
    if not (plan.config.data and plan.config.data.only_new):
        return []
    if not (promoted := promoted_run(plan)):
        _check_link(plan, "data.only_new")
        return []
    data = promoted.plan.config.data
    if not (data and data.train) or (plan.uses_previous_checkpoint and not read_history(promoted).checkpoint):
        return []
    file = promoted.seen_shards if data.only_new else promoted.shards
    try:
        if data.only_new:
            seen = msgspec.json.Decoder(SeenShard).decode_lines(file.read_bytes())
        else:
            seen = [
                SeenShard(*shard[:3]) for shard in parse_shard_table(os.fsdecode(file.read_bytes()))["train"].shards
            ]
    except (OSError, msgspec.DecodeError, ValueError, LookupError, SyntaxError):
        seen = []
    if not seen:
        raise Error(
            f"data.only_new: {file} is missing or damaged, so what the promoted model has seen is not known. "
            "Restore it, or train on every shard once with --set data.only_new=false."
        )
    return seen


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


def _objection(run: RunDir, history: History, earlier: History | None) -> str | None:
    plan = run.plan
    if not history.data and (skip := history.last(events.TooLittleData)):
        return skip.reason
    # Without a model to go on from, the shards would count as seen and what was learned from them would be lost.
    continues = plan.config.data and plan.config.data.only_new and plan.uses_previous_checkpoint
    if not history.checkpoint and (continues or (earlier and earlier.checkpoint)):
        return "it wrote no checkpoint"
    if not plan.config.promote_if:
        return None
    return promote_if.objection(plan.config.promote_if, _snapshots(history), _snapshots(earlier) if earlier else [])


def _snapshots(history: History) -> list[promote_if.Snapshot]:
    return [event.snapshot for event in history.of_kind(events.StageEnded) if event.snapshot]


def promote_if_better(run: RunDir, history: History) -> None:
    current = promoted_run(run.plan)
    earlier = read_history(current) if current else None
    # It is the current one already if a driver was killed just after moving the link.
    if not (current and current.id == run.id):
        if objection := _objection(run, history, earlier):
            event_log.append(run, events.NotPromoted(objection))
            return
        links.point(links.PROMOTED, run)
    replaced = _checkpoint_path(current, earlier) if current and earlier else ""
    if problem := model_link.point(run, _checkpoint_path(run, history), replaced):
        event_log.append(run, events.Warned(problem))
    event_log.append(run, events.Promoted())
