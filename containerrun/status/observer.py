"""Finds a run's true status from its record and a look at what is alive. It changes nothing."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from containerrun.errors import Unreachable
from containerrun.record import event_log, events, heartbeat
from containerrun.record.history import History, read_history
from containerrun.record.journal import read_journals
from containerrun.record.layout import RunDir
from containerrun.record.provenance import original_of
from containerrun.record.states import LOST, Outcome, State
from containerrun.status.model import Status

# A run that has ended, or whose driver is well, is told by its record. Only the others load a backend.
if TYPE_CHECKING:
    from containerrun.backends.base import Scheduler


class Observer:
    """Finds the status of runs.

    Keep one for as long as a command watches: it holds the schedulers' last answers, and their connections.
    """

    def __init__(self) -> None:
        self._schedulers: dict[str, Scheduler] = {}
        self._peers: dict[type[Scheduler], Scheduler] = {}

    def scheduler(self, run: RunDir) -> "Scheduler":
        from containerrun.backends.registry import scheduler_class

        if run.plan.uid not in self._schedulers:
            kind = scheduler_class(run.plan.config)
            self._schedulers[run.plan.uid] = self._peers[kind] = kind(run.plan, self._peers.get(kind))
        return self._schedulers[run.plan.uid]

    def statuses(self, runs: Iterable[RunDir]) -> list[Status]:
        histories = [(run, read_history(run)) for run in runs]
        for run, history in histories:
            if history.slurm_job and not history.outcome:
                self.scheduler(run).batch.expect(history)
        return [self.status(run, history) for run, history in histories]

    def status(self, run: RunDir, history: History | None = None) -> Status:
        while True:
            history = history or read_history(run)
            if not history.outcome and (original := original_of(run)):
                return Status(run, history, LOST, f"this is a copy, made while it was live, of {original}")
            if history.outcome:
                return Status(run, history)
            # A queue may suspend or requeue a job whose driver looks alive, so there it has the last word.
            if history.slurm_job or not heartbeat.driver_is_alive(run, history):
                status = self._without_driver(run, history)
            elif heartbeat.driver_is_frozen(run, history):
                status = self._with_frozen_driver(run, history)
            else:
                return Status(run, history)
            # The driver may have written its last events and left since we read them.
            if status.is_live or len(event_log.read(run)) == len(history.events):
                return status
            history = None

    def is_closing(self, status: Status) -> bool:
        """Tell whether the driver of a finished run is still at its hooks."""
        history = status.history
        if not history.outcome or history.closed or not heartbeat.driver_is_alive(status.run, history):
            return False
        return not heartbeat.driver_is_frozen(status.run, history)

    def _with_frozen_driver(self, run: RunDir, history: History) -> Status:
        """Ask the supervisors how the run is. A frozen driver may yet go on, with a retry or the next stage."""
        assert history.driver
        status = self._without_driver(run, history)
        frozen = f"its driver (pid {history.driver.pid}) is frozen"
        if status.state == State.LOST or (status.state == State.FAILED and run.plan.config.retries):
            why = f"{status.failure.message}, and " if status.failure else "no rank is running, and "
            why += f"{frozen}. Let it go on with `kill -CONT {history.driver.pid}`, or end the run with `down`."
            return Status(run, history, Outcome(State.UNREACHABLE), why)
        if status.is_live and status.state != State.UNREACHABLE:
            status.reason = f"{frozen}, so the current stage goes on unwatched"
        return status

    def _in_job_with_silent_driver(self, run: RunDir, history: History) -> Status:
        journals = [found for name in history.active for found in read_journals(run, history.attempt, name).values()]
        silent = f"its driver in job {history.slurm_job} has gone silent"
        if all(journal.done for journal in journals):
            why = f"no rank is running, and {silent}. End the run with `down`."
            return Status(run, history, Outcome(State.UNREACHABLE), why)
        return Status(run, history, reason=f"{silent}, so the current stage goes on unwatched")

    def _without_driver(self, run: RunDir, history: History) -> Status:
        from containerrun.backends.base import UNWATCHED, Alive
        from containerrun.status.lost import status_when_gone
        from containerrun.status.queued import describe_queued

        if history.last(events.HostReplaced) and (stored := RunDir(run.path).plan) != run.plan:
            run.plan = stored  # a spare has taken a host's place since we began to watch
            self._schedulers.pop(stored.uid, None)
        try:
            queued = history.waiting
            found = describe_queued(run, queued) if queued else self.scheduler(run).describe(run, history)
        except Unreachable as error:
            return Status(run, history, Outcome(State.UNREACHABLE), str(error))
        if not isinstance(found, Alive):
            return status_when_gone(run, history, found)
        has_driver = history.driver and history.last(events.DriverStarted)
        if found == Alive() and history.slurm_job and has_driver and not heartbeat.is_beating(run, history):
            return self._in_job_with_silent_driver(run, history)
        if found == UNWATCHED:
            history.unreachable.clear()  # that was the driver's view, and we have just reached every node
        return Status(run, history, Outcome(found.state) if found.state else None, found.reason)
