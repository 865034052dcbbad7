"""Tells whether the job that Slurm lists under a run's id is that run's. Ids are unique only within one cluster."""

import os
from functools import cache
from pathlib import Path
from shlex import quote

from containerrun.backends.slurm import commands as slurm
from containerrun.backends.slurm import site
from containerrun.backends.slurm.allocation import slurm_ending, slurm_words
from containerrun.errors import Refusal, Unreachable
from containerrun.log import passed_over
from containerrun.record import events, heartbeat
from containerrun.record.history import History
from containerrun.record.layout import RunDir


class OutOfSight(Unreachable):
    """Slurm answers, but not about this run's job."""


def check_cluster(job: str, cluster: str) -> None:
    """Raise OutOfSight if the job is on another cluster. An older record may name none."""
    if cluster and cluster != (here := site.cluster_name()):
        raise OutOfSight(f"its Slurm job {job} is on the cluster {cluster}, and this is {here}. Ask on {cluster}.")


@cache
def _script_names(job: str, path: str) -> bool:
    with passed_over(Refusal):
        return quote(path) in slurm.command(["scontrol", "write", "batch_script", job, "-"])
    return False


def _check_job(run: RunDir, submitted: events.Submitted, listed: slurm.Listed | None) -> None:
    job, uid = submitted.job, submitted.uid
    if not listed:
        if uid is not None and os.getuid() not in (0, uid) and site.hides_others_jobs():
            raise OutOfSight(f"its Slurm job {job} is another user's, and this cluster hides those. Ask as its owner.")
        return
    # A site's plugin or the user may have renamed our job, but its script still names the run.
    is_named = listed.name == (submitted.name or str(run.plan.identity))
    path = Path(submitted.seat).parents[1] if submitted.seat else run.path
    if uid not in (None, listed.uid) or not (is_named or _script_names(job, str(path))):
        raise OutOfSight(
            f"job {job} on this cluster is not this run's, but {listed.name!r} of uid {listed.uid}. Ask on the "
            "cluster that it was submitted to. If Slurm has since lost its jobs, move the run directory away."
        )


def find_job(queue: slurm.Queue, run: RunDir, history: History) -> slurm.Listed | None:
    """Find the run's job, or None if it has left the queue. Raises OutOfSight where this Slurm cannot tell."""
    submitted = history.last(events.Submitted)
    assert submitted
    listed = queue.find(submitted.job)
    check_cluster(submitted.job, submitted.cluster)
    try:
        _check_job(run, submitted, listed)
        # Two clusters may have one name. Slurm takes minutes to forget a job, so this one it never had.
        if not listed and heartbeat.driver_is_alive(run, history):
            raise OutOfSight(
                f"its driver was alive just now, but this cluster has no job {submitted.job}. "
                "Ask on the cluster that it was submitted to."
            )
    except OutOfSight:
        if slurm_ending(slurm_words(run, history), submitted.job, "", None):
            return None  # its own Slurm has written that it ended
        raise
    return listed
