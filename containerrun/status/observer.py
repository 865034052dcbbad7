"""Finding a run's true status: its record, and a look at what is alive. It changes nothing."""

import os
import time
from collections.abc import Iterable
from functools import cached_property
from shlex import quote
from typing import TYPE_CHECKING

from containerrun.errors import Unreachable
from containerrun.record import event_log, events
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import LOST, STOPPED, Failure, Outcome, State, failed
from containerrun.status.model import Status

if TYPE_CHECKING:
    from containerrun.backends.direct.orphan import Orphan
    from containerrun.backends.slurm.commands import Queue

_SILENT_DRIVER_SECONDS = 30


def _heartbeat_age(run: RunDir) -> float:
    return time.time() - max(
        path.stat().st_mtime for path in (run.events, run.heartbeat, run.plan_file) if path.exists()
    )


class Observer:
    """Keep one for as long as a command watches: it holds Slurm's last answer, and any connections.

    Most runs are finished or have a live driver, so what the others need is imported only for them.
    """

    def __init__(self) -> None:
        self._orphans: dict[str, Orphan] = {}
        self._seen: dict[str, object] = {}

    @cached_property
    def queue(self) -> "Queue":
        from containerrun.backends.slurm.commands import Queue

        return Queue()

    def orphan(self, run: RunDir) -> "Orphan":
        from containerrun.backends.direct.orphan import Orphan

        if run.plan.uid not in self._orphans:
            self._orphans[run.plan.uid] = Orphan(run)
        return self._orphans[run.plan.uid]

    def statuses(self, runs: Iterable[RunDir]) -> list[Status]:
        histories = [(run, read_history(run)) for run in runs]
        if jobs := [history.slurm_job for _, history in histories if history.slurm_job and not history.outcome]:
            self.queue.expect(jobs)
        return [self.status(run, history) for run, history in histories]

    def status(self, run: RunDir, history: History | None = None) -> Status:
        while True:
            history = history or read_history(run)
            if history.outcome:
                return Status(run, history)
            try:
                status = self._in_slurm(run, history) if history.slurm_job else self._by_processes(run, history)
            except Unreachable as error:
                found = (
                    None
                    if _heartbeat_age(run) < _SILENT_DRIVER_SECONDS and history.slurm_job
                    else Outcome(State.UNREACHABLE)
                )
                status = Status(run, history, found, str(error) if found else None)
            # The driver may have written its last events and left since we read them.
            if status.is_live or len(event_log.read(run)) == len(history.events):
                return status
            history = None

    def is_closing(self, status: Status) -> bool:
        """Whether the driver of a finished run is still at its hooks."""
        history, driver = status.history, status.history.driver
        if history.closed or not history.outcome or not driver:
            return False
        return driver.is_alive if driver.is_local else _heartbeat_age(status.run) < _SILENT_DRIVER_SECONDS

    def _by_processes(self, run: RunDir, history: History) -> Status:
        driver = history.driver
        elsewhere = driver is not None and not driver.is_local
        if driver and (_heartbeat_age(run) < _SILENT_DRIVER_SECONDS if elsewhere else driver.is_alive):
            return Status(run, history)
        if history.of_kind(events.AllocationEntered) and (status := self._in_users_job(run, history)):
            return status
        if driver and elsewhere and not run.plan.config.hosts:
            if (ended := _ended(run, history, None)).state != State.LOST:
                return ended
            raise Unreachable(
                f"it was started on {driver.host}, which has gone silent. Look there, or give it up with "
                f"`containerrun down {quote(str(run.path))}`."
            )
        if self.orphan(run).running_tasks(history):
            history.unreachable.clear()
            return Status(run, history, reason="its driver is gone, so the current stage finishes unwatched")
        return _ended(run, history, None)

    def _in_slurm(self, run: RunDir, history: History) -> Status:
        from containerrun.backends.slurm import commands as slurm

        job = str(history.slurm_job)
        signs = (history.driver, history.driver and _heartbeat_age(run) < 12)
        if self._seen.setdefault(job, signs) != signs:
            self._seen[job] = signs
            self.queue.hurry()
        listed = self.queue.find(job)
        if listed and listed.state in slurm.WAITING:
            return Status(run, history, Outcome(State.QUEUED), listed.reason if listed.reason != "None" else None)
        if listed and listed.state in ("SUSPENDED", "STOPPED"):
            return Status(run, history, reason=f"Slurm has suspended job {job}")
        if listed and listed.state not in slurm.ENDED:
            return Status(run, history)
        return _ended_by_slurm(run, history, job, listed.state if listed else "")

    def _in_users_job(self, run: RunDir, history: History) -> Status | None:
        """The status of a run in an allocation that we did not submit, if that has ended or been requeued."""
        from containerrun.backends.slurm import commands as slurm

        start = history.of_kind(events.AllocationEntered)[-1]
        job = start.job
        if os.environ.get("SLURM_JOB_ID") == job and int(os.environ.get("SLURM_RESTART_COUNT", 0)) > start.restarts:
            return _ended_by_slurm(run, history, job, "PREEMPTED")  # we are in the job's next start
        listed = self.queue.find(job)
        if listed and listed.state not in (*slurm.ENDED, *slurm.WAITING):
            return None
        state = listed.state if listed else ""
        return _ended_by_slurm(run, history, job, "PREEMPTED" if state in slurm.WAITING else state)


def _ended_by_slurm(run: RunDir, history: History, job: str, state: str) -> Status:
    """`state` is empty once Slurm has forgotten the job, which takes it five minutes."""
    from containerrun.backends.slurm.allocation import slurm_ending, slurm_words

    log = slurm_words(run, history)
    ending = slurm_ending(log, job, state, history.stage)
    if not ending and not history.driver:
        requeued = any(isinstance(event, events.Requeued) for event in history.since(events.Submitted))
        if not state and (requeued or not log):  # it left the queue without starting
            ending = STOPPED
        elif not requeued:
            said = " ".join(log.split()[-40:]) or "it wrote no output"
            hint = "Check that the nodes see run_root and containerrun's Python at the same paths as this machine."
            ending = failed(Failure("start", f"Slurm job {job} could not start: {said}", hint=hint))
    status = _ended(run, history, ending)
    if status.state == State.STOPPED and STOPPED not in (ending, history.verdict) and not run.stop_request.exists():
        status.found = LOST  # the SIGTERM was Slurm tidying up after a driver that died
    if status.state == State.LOST:
        status.reason = f"Slurm job {job} ended with no outcome ({state or 'forgotten'}): see {run.slurm_log}"
    return status


def _ended(run: RunDir, history: History, from_slurm: Outcome | None) -> Status:
    from containerrun.status.recover import recover

    recovered = recover(run, history)
    own = recovered.outcome
    outcome = own if own and own.state == State.SUCCEEDED else from_slurm or own or LOST
    history.progress = recovered.progress.get(history.stage or "") or history.progress
    reason = "it has no outcome, and nothing of it is alive" if outcome.state == State.LOST else None
    return Status(run, history, outcome, reason, recovered.at)
