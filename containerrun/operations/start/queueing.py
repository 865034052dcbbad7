"""Queues a run for GPUs: in the background with `--queue`, or in `up` itself with `--wait-gpus`."""

import time

from containerrun.backends.base import Scheduler
from containerrun.errors import Findings
from containerrun.gpu.cards import GpuRequest, GpusBusy
from containerrun.gpu.line import Line, Ticket, Waiter
from containerrun.nodes import waiting_room
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan
from containerrun.record import events
from containerrun.record.layout import RunDir
from containerrun.text import duration

_LOOK_SECONDS = 0.5


def check_sharing(plan: Plan, scheduler: Scheduler, findings: Findings) -> None:
    """Refuse `runs_per_gpu` where it would do nothing."""
    config = plan.config
    if config.runs_per_gpu == 1 or not config.gpus:
        return
    if scheduler.batch.queues and not scheduler.batch.shares_jobs:
        findings.add("runs_per_gpu: the cluster gives each job whole cards. Go without: --set runs_per_gpu=1.")
    elif config.master_port:
        findings.warn(f"master_port: runs that share a machine cannot all listen on {config.master_port}. Remove it.")


def entry(
    scheduler: Scheduler, gpus: GpuRequest, unfinished: RunDir | None, *, group: str = "", parallel: int = 0
) -> events.Queued | None:
    """Say what a run will wait for in the background. None if for nothing, or if its scheduler has a queue."""
    needs = scheduler.gpus.needs(gpus)
    if scheduler.batch.queues or not (needs or parallel or scheduler.plan.after):
        return None
    Line().make()
    waiting_room.make()
    with scheduler.gpus.reserve(GpuRequest(0), unfinished):  # what the last run left on a host would be in our way
        pools = [(sorted(need.pool), need.count) for need in needs]
    return events.Queued(gpus.wanted, scheduler.plan.config.gpu_pool, pools, gpus.share, group, parallel)


class ForegroundWait:
    """Waits for `--wait-gpus`. The place is kept while all is checked again, and left once the cards are held."""

    def __init__(self, seconds: float, progress: Progress) -> None:
        self._seconds, self._progress = seconds, progress
        self._deadline = time.monotonic() + seconds
        self._ticket: Ticket | None = None

    def in_turn(self, scheduler: Scheduler, gpus: GpuRequest) -> GpuRequest:
        """Take from the request the cards that are kept for those ahead. A run that will not wait comes last."""
        line = Line()
        if self._ticket:
            self._ticket.renew()
            return gpus._replace(kept=self._ticket.kept())
        if not (self._seconds or line.names()) or not (needs := scheduler.gpus.needs(gpus)):
            return gpus
        waiter = Waiter(str(scheduler.plan.identity), scheduler.plan.uid, needs)
        self._ticket = line.join(waiter) if self._seconds else None
        return gpus._replace(kept=(self._ticket or line.last_place(waiter)).kept())

    def until_free(self, scheduler: Scheduler, gpus: GpuRequest, busy: GpusBusy) -> None:
        while (left := self._deadline - time.monotonic()) > 0:
            self._progress(f"waiting for GPUs, {duration(left)} left: {busy.lines[-1]}")
            time.sleep(min(left, _LOOK_SECONDS))
            try:
                scheduler.gpus.check_gpus_are_free(self.in_turn(scheduler, gpus))
                return
            except GpusBusy as still:
                busy = still
        raise busy.reworded(f"gave up after waiting {duration(self._seconds)}. {busy}") if self._seconds else busy

    def leave(self) -> None:
        if self._ticket:
            self._ticket.leave()
        self._ticket = None
