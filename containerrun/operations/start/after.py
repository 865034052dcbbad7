"""Checks `--after`: that the other run can still succeed, and that this one can wait for it.

The waiting run holds no card and no place in line. It ends `stopped` if the other fails or is stopped. Under Slurm the
wait is the job's `--dependency`, so a job cannot wait for a run outside Slurm.
"""

from msgspec.structs import replace

from containerrun.backends.base import Scheduler
from containerrun.driver.after import last_checkpoint
from containerrun.errors import Error, Findings
from containerrun.operations.resume.revision import Revision
from containerrun.plan.batch_jobs import can_wait_for
from containerrun.plan.model import Plan
from containerrun.plan.suggested import command, start_command
from containerrun.record import events, links
from containerrun.record.after import awaited, awaited_job
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import State
from containerrun.status.observer import Observer


def check_no_circle(plan: Plan) -> None:
    """Raise Error if the run would wait for a run of its own name and tag, of which one is live at a time."""
    chain, other = [plan.identity], RunDir(plan.after) if plan.after else None
    while other and (identity := links.identity_of(other)):
        if identity in chain:
            circle = " -> ".join(map(str, [*chain, identity]))
            raise Error(f"--after: the runs would wait in a circle: {circle}. Name another run, or give this a --tag.")
        chain.append(identity)
        history = read_history(other)
        other = None if history.outcome else awaited(other.plan, history)


def with_other_run(revision: Revision, after: str, findings: Findings) -> Revision:
    """Have a resume wait for that run."""
    plan = revision.plan
    if after != plan.after and plan.uses_after_checkpoint and revision.history.last(events.AfterMet):
        findings.add(f"--after: {revision.run.label} has begun with another run's checkpoint. Leave out --resume.")
    return revision._replace(plan=replace(plan, after=after))


def check_after(plan: Plan, scheduler: Scheduler, findings: Findings) -> bool:
    """Return whether the run has yet to be told that the other has succeeded."""
    if not plan.after:
        if plan.uses_after_checkpoint:
            findings.add("after.checkpoint: it comes from the run that --after names. Add --after RUN to `up`.")
        return False
    if plan.after_checkpoint is not None:
        return False
    if not links.identity_of(other := RunDir(plan.after)):
        findings.add(f"--after: {plan.after} has been removed. Name another run.")
        return False
    status = Observer().status(other)
    if status.state == State.SUCCEEDED:
        if plan.uses_after_checkpoint and not last_checkpoint(status):
            findings.add(f"after.checkpoint: {other.label} has no checkpoint. Name a run that has saved one.")
    elif not status.is_live:
        resume = start_command(other.plan, "up", "--resume")
        findings.add(f"--after: {other.label} has not succeeded ({status.state}). Go on with it first: `{resume}`.")
    elif scheduler.batch.queues and not (can_wait_for(plan, other.plan) and awaited_job(plan)):
        wait = command(other.plan.file, "wait", other.label)
        findings.add(f"--after: the cluster cannot hold a job until {other.label} ends. Put `{wait} &&` before this.")
    return True
