"""Holds a service while it runs: it must become ready in time, and must not end before the stages that use it.

Its probe runs in its own container and environment. A retry starts it again, and an idle one is no hang. With no
driver its death still stops the other stages, and it stops half a minute after its last client. On a host that does
not share the run directory it then stays until `wait` or `down`.
"""

import time

from msgspec.structs import replace

from containerrun.backends.base import Executor, Poll
from containerrun.config.schema import Stage
from containerrun.diagnosis.blame import NOT_READY, service_ending, service_failure
from containerrun.driver.stage import StageRun
from containerrun.nodes.activity_watch import Limits
from containerrun.nodes.task import Task
from containerrun.record import event_log, events
from containerrun.record.journal import StopDeadline
from containerrun.record.layout import RunDir, text_of
from containerrun.record.states import Failure, Outcome
from containerrun.secrets import hiding
from containerrun.secrets.references import Secrets
from containerrun.text import duration, printable

_NOT_FOUND = 127
_STOP_MARGIN = 8


class BesideRun(StageRun):
    """A service or an evaluation. It has no progress and no checkpoints, so to adopt it is only to follow its tasks."""

    adopted: events.StageStarted | None = None

    def start(self, secrets: Secrets) -> None:
        if not self.adopted:
            return super().start(secrets)
        self._secrets, self.alive, self.offsets = secrets, list(self.tasks), dict(self.adopted.offsets)
        self.started_at -= max(0, time.time() - self.adopted.seconds)
        return self.executor.attach(self.tasks)

    def end(self, outcome: Outcome, *, can_look: bool = True) -> None:
        """Record that it has ended, and not that it has finished: a later stage or checkpoint may need it again."""
        event_log.append(self.run, events.StageEnded(self.name, succeeded=False, progress=None, checkpoints=[]))


class ServiceRun(BesideRun):
    def __init__(self, run: RunDir, executor: Executor, stage: Stage, tasks: list[Task], peers: list[StageRun]) -> None:
        """`peers` is the attempt's own list of the stages that are running."""
        super().__init__(run, executor, stage, tasks)
        self._peers, self._must_stop = peers, False
        self._deadline: StopDeadline | None = None

    @property
    def is_ready(self) -> bool:
        return all(journal.serving for journal in self.journals.values())

    @property
    def is_leaving(self) -> bool:
        """Tell whether it has been told to stop, or has done so since it had no driver and no work."""
        return self._must_stop or any(journal.stopping == "unneeded" for journal in self.journals.values())

    @property
    def in_trouble(self) -> bool:
        has_ended = len(self.alive) < len(self.tasks) or any(journal.stopping for journal in self.journals.values())
        return has_ended and not self.is_leaving

    def stop(self) -> None:
        """Stop it once the other stages have gone, since a trainer may need it to finish a step and save."""
        self._must_stop = True
        if not (self._deadline or any(peer.alive for peer in self._peers if not peer.stage.service)):
            self._deadline = StopDeadline(self.stage.grace + _STOP_MARGIN)
            super().stop()

    def refresh(self, poll: Poll) -> None:
        super().refresh(poll)
        if self._must_stop:
            self.stop()
        if self.alive and self._deadline and self._deadline.has_passed(self.journals.values()):
            self.kill_the_rest()

    @property
    def why_never_ready(self) -> Failure | None:
        limit = self.stage.timeout or 30 * Limits.of(self.stage).minute
        for task in self.tasks:
            journal = self.journals[task.node]
            if journal.serving or not (journal.unready == _NOT_FOUND or time.monotonic() - self.started_at > limit):
                continue
            said = hiding.clean(printable(text_of(task.folder.supervisor_log).strip().rpartition("\n")[2]), quoted=True)
            last = f"exited with code {journal.unready}" if journal.unready else "has not returned"
            last = f"`ready` {last}" + f": {said[:200]}" * bool(said)
            if journal.unready == _NOT_FOUND:
                failure = service_failure(self.run, self.stage, task.node, "start", f"cannot be tested, as {last}")
                return replace(failure, hint="`ready` runs where the service does. Use a program that is there.")
            what = f"was not ready within its timeout of {duration(limit)}, and {last}"
            failure = service_failure(self.run, self.stage, task.node, "timeout", what)
            return replace(failure, hint="Check `ready`, or raise the stage's `timeout`.", cause=NOT_READY)
        return None

    def blame(self, unreachable: dict[int, float]) -> Outcome | None:
        return super().blame(unreachable) or service_ending(self.run, self.stage, self.journals, was_missed=False)
