"""Hands runs to Slurm: one as a job, or several as an array, whose tasks are ordinary jobs named JOB_INDEX."""

import os
import shutil
from pathlib import Path
from shlex import join

from containerrun import log
from containerrun.backends.base import Allocation, BatchQueue, JobArray
from containerrun.backends.slurm import commands as slurm
from containerrun.backends.slurm import ownership, seats, sharing, site
from containerrun.backends.slurm.allocation import SlurmAllocation
from containerrun.backends.slurm.batch_script import (
    DRIVER,
    batch_script,
    directives,
    overriding_variables,
    request_of,
    script_text,
)
from containerrun.errors import Findings, Unreachable
from containerrun.log import passed_over
from containerrun.plan.batch_jobs import runs_per_job
from containerrun.plan.model import Plan
from containerrun.record import events, release
from containerrun.record.history import History
from containerrun.record.layout import RunDir, size_of, write_whole


def _submit(runs: list[RunDir], script: str, name: str, *, as_array: bool) -> list[events.Submitted]:
    cluster, sizes = site.cluster_name(), [size_of(run.slurm_log) for run in runs]
    for run in runs:
        write_whole(run.batch_script, script)
    job = slurm.submit(script, overriding_variables(script))
    return [
        events.Submitted(f"{job}_{index}" if as_array else job, size, cluster, name, os.getuid())
        for index, size in enumerate(sizes)
    ]


def _check_array(plans: list[Plan], findings: Findings) -> None:
    first, *others = (request_of(plan, "") for plan in plans)
    for plan, request in zip(plans[1:], others, strict=True):
        flags = sorted(flag for flag in {*first, *request} - {"--job-name"} if first.get(flag) != request.get(flag))
        if flags:
            findings.add(
                f"slurm: the trials are one job array, so they must ask for equal resources, but {plans[0].identity} "
                f"and {plan.identity} differ in {', '.join(flags)}. Make a sweep of each size."
            )
            break
    if len(plans) > (most := site.max_array_size()):
        findings.add(f"slurm: this cluster's arrays hold {most} jobs, and there are {len(plans)} trials. Split them.")


def _link_logs(runs: list[RunDir]) -> Path:
    """Make a folder in which INDEX.log leads to that run's slurm.log: an array has one pattern for all its output."""
    home = release.own_folder(runs[0].plan.config.run_root)
    for old in home.glob("array-*"):
        with passed_over(OSError):
            if (links := list(old.iterdir())) and not any(link.resolve().parent.exists() for link in links):
                shutil.rmtree(old)  # all its runs have been removed
    (folder := home / f"array-{os.urandom(8).hex()}").mkdir()
    for index, run in enumerate(runs):
        run.slurm_log.touch()
        (folder / f"{index}.log").symlink_to(run.slurm_log)
    return folder


def _array_script(runs: list[RunDir], parallel: int | None, logs: Path) -> tuple[str, str]:
    """Write the array's batch script, and name its jobs."""
    plan = runs[0].plan
    request = request_of(plan, str(logs), name=plan.name)
    if request["--output"] == str(logs).replace("%", "%%"):
        request["--output"] = f"{request['--output']}/%a.log"
    request["--array"] = f"0-{len(runs) - 1}" + f"%{parallel}" * bool(parallel)
    starts = [[*release.module_argv(run, DRIVER), str(run.path)] for run in runs]
    cases = [f"{index}) exec {join(argv)} ;;" for index, argv in enumerate(starts)]
    script = script_text(directives(request), ['case "$SLURM_ARRAY_TASK_ID" in', *cases, "esac"])
    return script, request["--job-name"] or ""


class _SlurmArray(JobArray):
    def check(self, plans: list[Plan], findings: Findings) -> None:
        with findings.collect():
            _check_array(plans, findings)

    def submit(self, runs: list[RunDir], parallel: int | None) -> list[events.Submitted]:
        release.keep(runs)
        if all(runs_per_job(run.plan) > 1 for run in runs):
            return sharing.submit_trials(runs, parallel)
        return _submit(runs, *_array_script(runs, parallel, _link_logs(runs)), as_array=True)


class SlurmBatch(BatchQueue):
    shares_jobs = True

    def __init__(self, queue: slurm.Queue) -> None:
        self._queue, self.queues = queue, not slurm.in_allocation()

    def submit(self, run: RunDir) -> events.Submitted | None:
        release.keep([run])
        if not self.queues:
            return None
        if runs_per_job(run.plan) > 1:
            return sharing.submit_one(run)
        script = batch_script(run.plan, str(run.path), str(run.slurm_log), release.module_argv(run, DRIVER))
        return _submit([run], script, request_of(run.plan, "")["--job-name"] or "", as_array=False)[0]

    def room_for(self, plan: Plan) -> int:
        return runs_per_job(plan) if self.queues or runs_per_job(plan) == 1 else sharing.room_in_allocation(plan)

    def remove(self, run: RunDir, history: History) -> None:
        if (seat := seats.seat_of(history)) and history.slurm_job and ownership.find_job(self._queue, run, history):
            sharing.cancel_if_unused(history.slurm_job, seat.parent)

    def job_array(self) -> JobArray | None:
        return _SlurmArray() if self.queues else None

    def allocation(self, run: RunDir) -> Allocation:
        return SlurmAllocation(run)

    def expect(self, history: History) -> None:
        self._queue.expect(filter(None, [history.slurm_job]))

    def check_may_stop(self, run: RunDir, history: History) -> None:
        if history.outcome:
            return
        try:
            if history.slurm_job:
                ownership.find_job(self._queue, run, history)
            elif start := history.last(events.AllocationEntered):
                ownership.check_cluster(start.job, start.cluster)
        except ownership.OutOfSight as error:
            raise Unreachable(f"{run.label} was not stopped: {error}") from None
        except Unreachable as error:  # the request is a file, and needs no controller
            log.info("stopping without Slurm: %s", error)
