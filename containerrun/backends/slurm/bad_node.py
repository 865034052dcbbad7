"""Keeping a requeued job off a node that has a bad card."""

import os
import re
import time

from containerrun.backends.slurm import commands as slurm
from containerrun.backends.slurm.batch_script import overriding_variables
from containerrun.errors import Error, Refusal
from containerrun.record import event_log, events
from containerrun.record.history import History
from containerrun.record.layout import RunDir, text_of


def nodes_left(history: History) -> int:
    """How many nodes the run has left since it last got further."""
    left = 0
    for event in history.events:
        match event:
            case events.Resumed() | events.CheckpointSaved(further=True) | events.StageEnded(succeeded=True):
                left = 0
            case events.Requeued() if event.excluded:
                left += 1
    return left


def _names(nodes: str) -> list[str]:
    return slurm.command(["scontrol", "show", "hostnames", nodes]).split() if nodes not in ("", "(null)") else []


def exclusion(run: RunDir, fields: dict[str, str], rank: int) -> tuple[str, str]:
    """Slurm's name for the node, and all that the job is to stay off. Raises Error if it has nowhere to go."""
    node = _names(os.environ["SLURM_JOB_NODELIST"])[rank]
    if fields.get("Requeue") == "0":
        raise Error("this site does not requeue jobs unless asked. Set slurm.requeue = true.")
    if node in _names(fields.get("ReqNodeList", "")):
        raise Error(f"slurm.options ask for {node} by name. Leave the choice of nodes to Slurm.")
    excluded, script = ",".join([*_names(fields.get("ExcNodeList", "")), node]), text_of(run.batch_script)
    try:
        slurm.command(["sbatch", "--test-only", f"--exclude={excluded}"], script, overriding_variables(script))
    except Refusal as error:
        # Other refusals pass: nodes that are down, or a site that takes no submissions from its nodes.
        if re.search("node configuration is not available|Node count specification invalid", error.said):
            raise Error(f"without {excluded}, the partition has too few nodes that fit it.") from None
    return node, excluded


def exclude(run: RunDir, job: str, nodes: str) -> None:
    """Slurm takes this only of a job that waits. A requeued one waits until we have gone, and some seconds more."""
    for tries_left in reversed(range(3)):  # the SIGTERM that ends the job may hit scontrol too
        try:
            slurm.command(["scontrol", "update", f"JobId={job}", f"ExcNodeList={nodes}"])
            return
        except Error as error:
            if not tries_left:
                event_log.append(run, events.Warned(f"the job may get {nodes} again: {error}"))
            time.sleep(0.2)
