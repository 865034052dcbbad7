"""Chooses the run and the checkpoint that `continue` goes on from."""

import os

from containerrun.backends.registry import scheduler_for
from containerrun.checkpoints.choosing import Checkpoints
from containerrun.driver.after import last_checkpoint
from containerrun.errors import Busy, Error
from containerrun.operations.stop import settle
from containerrun.plan.suggested import command
from containerrun.plan.usage import first_to_resume
from containerrun.record.states import State
from containerrun.status import score
from containerrun.status.model import Status
from containerrun.status.observer import Observer


def best_of(statuses: list[Status]) -> Status:
    """Choose by the objective. One that was stopped or has failed is taken only if none has succeeded."""
    if len(statuses) == 1:
        return statuses[0]
    objective = score.objective_of(statuses)
    score.check_given(statuses, objective)
    if not (ranked := score.best_first(statuses, objective)):
        raise Error(f"none of these runs has given {objective.name}. Name one, or set their `objective`.")
    return min(ranked, key=lambda status: (status.state != State.SUCCEEDED, status.is_live))


def checkpoint_of(status: Status, observer: Observer) -> str:
    """Find the checkpoint that a resume would take, or else the last model that the run saved."""
    run = status.run
    if status.is_live:  # its trainer may yet remove the checkpoint, or write over it
        wait = command(run.plan.file, "wait", run.label)
        raise Busy(f"{run.label} is still {status.state}. Stop it with `down`, or put `{wait} &&` before this.")
    status = settle(observer, status)
    history, stage = status.history, first_to_resume(run.plan)
    if stage and stage.name in history.stages:
        hosts = scheduler_for(run.plan).known_hosts
        found = Checkpoints(run, history, stage, hosts.files_by_host(run, stage), hosts.machines(stage)).choose()
        if found.checkpoint:
            return found.checkpoint.path
    is_another_stages = stage and history.checkpoint and history.checkpoint.stage != stage.name
    path = "" if is_another_stages else last_checkpoint(status)
    if not (path and (run.plan.is_remote or os.path.exists(path))):
        again = command(run.plan.file, "rerun", run.label)
        raise Error(f"{run.label} has no checkpoint to continue from. To start it afresh: `{again}`.")
    return path
