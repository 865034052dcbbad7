"""Finding a run's true status: its record, and a look at what is alive. It changes nothing."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

from containerrun.errors import Unreachable
from containerrun.record import event_log, heartbeat
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import Outcome, State
from containerrun.status.model import Status

if TYPE_CHECKING:
    from containerrun.backends.base import Scheduler


class Observer:
    """Keep one for as long as a command watches: it holds the schedulers' last answers, and their connections.

    Most runs are finished or have a live driver, so what the others need is imported only for them.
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
                self.scheduler(run).expect(history)
        return [self.status(run, history) for run, history in histories]

    def status(self, run: RunDir, history: History | None = None) -> Status:
        while True:
            history = history or read_history(run)
            # A queue may suspend or requeue a job whose driver looks alive, so there it has the last word.
            if history.outcome or (not history.slurm_job and heartbeat.driver_is_alive(run, history)):
                return Status(run, history)
            status = self._without_driver(run, history)
            # The driver may have written its last events and left since we read them.
            if status.is_live or len(event_log.read(run)) == len(history.events):
                return status
            history = None

    def is_closing(self, status: Status) -> bool:
        """Whether the driver of a finished run is still at its hooks."""
        history = status.history
        return bool(history.outcome) and not history.closed and heartbeat.driver_is_alive(status.run, history)

    def _without_driver(self, run: RunDir, history: History) -> Status:
        from containerrun.backends.base import UNWATCHED, Alive
        from containerrun.status.recover import status_when_gone

        try:
            found = self.scheduler(run).describe(run, history)
        except Unreachable as error:
            return Status(run, history, Outcome(State.UNREACHABLE), str(error))
        if not isinstance(found, Alive):
            return status_when_gone(run, history, found)
        if found == UNWATCHED:
            history.unreachable.clear()  # that was the driver's view, and we have just reached every node
        return Status(run, history, Outcome(found.state) if found.state else None, found.reason)
