"""Answers from a run's record which checkpoint it would go on from, and which a later stage may read."""

import os

from containerrun.checkpoints.choosing import Checkpoints
from containerrun.checkpoints.rules import Doubts
from containerrun.config.schema import Stage
from containerrun.errors import Error
from containerrun.record import events
from containerrun.record.history import History
from containerrun.record.layout import RunDir
from containerrun.trainers.base import Checkpoint


def next_checkpoint(run: RunDir, history: History) -> str | None:
    """Returns the path that the next attempt would take or, of a stage that has finished, its last."""
    last = history.checkpoint
    # With no driver, a stage may have saved checkpoints that nobody has recorded.
    name = last.stage if last else history.stage
    path = last.path if last else ""
    if not name or name in history.finished:
        return path or None
    if last and not os.path.exists(path) and run.plan.is_remote:  # it is on hosts that share nothing with us
        stage = [event for event in history.of_kind(events.CheckpointSaved) if event.stage == last.stage]
        known = {event.path: Checkpoint(event.path, None, event.modified, ()) for event in stage}
        return Doubts.of(history.events, last.stage).choose(list(known.values())[::-1]).path
    try:
        chosen = Checkpoints(run, history, run.plan.stage(name)).choose().checkpoint
    except Error:
        return None
    return chosen.path if chosen else None


def check_stage_checkpoint(history: History, name: str, reader: Stage) -> None:
    """Raises Error unless `${stages.NAME.checkpoint}` is a checkpoint, and still the one that that stage wrote."""
    saved, needs = history.of_kind(events.CheckpointSaved), f"stage {reader.name} needs ${{stages.{name}.checkpoint}}"
    if not (paths := [event.path for event in saved if event.stage == name]):
        raise Error(f"{needs}, and stage {name} wrote none.")
    if (writer := [event.stage for event in saved if event.path == paths[-1]][-1]) != name:
        raise Error(
            f"{needs}, and stage {writer} has written over {paths[-1]}. Have each stage save in its own folder."
        )
