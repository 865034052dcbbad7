"""Watches an attempt's stages until they end or a check ends them, and then tears them down."""

import time
from collections.abc import Callable
from typing import TypeVar

from containerrun import log
from containerrun.backends.base import Allocation, Executor
from containerrun.diagnosis import hints
from containerrun.diagnosis.hangs.culprit import TimeoutInquiry
from containerrun.driver.checks import Check, Turn
from containerrun.driver.checks.after_checkpoint import AfterCheckpointCheck
from containerrun.driver.checks.gpus import GpuCheck, with_gpu_fault
from containerrun.driver.checks.lost_node import LostNodeCheck
from containerrun.driver.checks.objective import ObjectiveCheck
from containerrun.driver.checks.save_every import SaveEveryCheck
from containerrun.driver.checks.stall import StallCheck
from containerrun.driver.checks.time_limit import TimeLimitCheck
from containerrun.driver.checks.timeout import TimeoutCheck
from containerrun.driver.checks.trial import LoserCheck
from containerrun.driver.saver import Saver
from containerrun.driver.signals import Signals
from containerrun.driver.stage import StageRun
from containerrun.errors import Unreachable
from containerrun.log import passed_over
from containerrun.record import event_log, events, requests
from containerrun.record.history import read_history
from containerrun.record.journal import StopDeadline
from containerrun.record.layout import RunDir
from containerrun.record.states import STOPPED, SUCCEEDED, Failure, Outcome, failed
from containerrun.secrets.references import Secrets

T = TypeVar("T")
# A turn after a sleep costs a millisecond or two, as the caches are cold. The end of a task wakes the driver at once.
_POLL_SECONDS, _SETTLED_POLL_SECONDS = 0.35, 0.7
_TEARDOWN_MARGIN = 8


class AttemptOver(Exception):
    """The attempt must end. With no outcome, the journals will say why."""

    def __init__(self, outcome: Outcome | None = None) -> None:
        self.outcome = outcome


def _pause(age: float, *, ranks_started: bool) -> float:
    """Choose the pause between turns: short while a stage's ranks start, and longer the older it is."""
    if ranks_started:
        return min(max(_POLL_SECONDS, age / 10), _SETTLED_POLL_SECONDS)
    return min(max(0.004, age / 50), _POLL_SECONDS)


class Monitor:
    def __init__(self, run: RunDir, executor: Executor, signals: Signals, allocation: Allocation) -> None:
        self._run, self._executor, self._signals, self._allocation = run, executor, signals, allocation
        trial = read_history(run).trial
        self._losers = LoserCheck(run, trial) if trial else None
        self._saver = Saver(run)
        self._after_checkpoint = AfterCheckpointCheck(run, self._saver)
        self._checks: list[Check] = [
            LostNodeCheck(run),
            TimeoutCheck(run.plan),
            TimeLimitCheck(run.plan, allocation, self._saver),
            self._after_checkpoint,
            StallCheck(),
            GpuCheck(run),
            ObjectiveCheck(run),
            SaveEveryCheck(self._saver),
        ]
        self.stages: list[StageRun] = []
        self._announced = False

    def add(self, stage: StageRun, secrets: Secrets) -> None:
        self.stages.append(stage)
        stage.start(secrets)

    def until(self, condition: Callable[[], bool]) -> None:
        """Watch the stages until the condition holds. Raises AttemptOver."""
        while True:
            unreachable = self._poll()
            if any(stage.in_trouble for stage in self.stages):
                raise AttemptOver
            self._announce_ranks()
            for stage in self.stages:
                stage.read_logs()
            if outcome := self._judge(Turn(self.stages, unreachable)):
                log.info("the attempt ends: %s", outcome.failure.kind if outcome.failure else outcome.state)
                raise AttemptOver(outcome)
            if condition():
                return
            self._sleep()

    def _judge(self, turn: Turn) -> Outcome | None:
        """Return the first reason to end the attempt. A stage's last lines are judged before its exit codes."""
        return (
            self._training_failure()
            or (self._losers.look(turn) if self._losers else None)
            or self._end_finished_stages(turn)
            or (self._saver.end(turn, STOPPED) if self._signals.should_stop else None)
            or next(filter(None, (check.look(turn) for check in self._checks)), None)
        )

    def _training_failure(self) -> Outcome | None:
        return next((failed(failure) for stage in self.stages if (failure := stage.training_failure)), None)

    def _end_finished_stages(self, turn: Turn) -> Outcome | None:
        """Record the stages whose ranks have all exited 0, and take them out of the turn."""
        for stage in [stage for stage in turn.stages if not stage.alive]:
            if stage.was_cut_short:
                return failed(self._allocation.time_limit_failure(stage.name))
            turn.stages.remove(stage)
            if not stage.stage.is_build:  # the build is not over until its log has been checked
                stage.end(SUCCEEDED, can_look=not turn.unreachable)
        return None

    def when_reachable(self, nodes: list[int], action: Callable[[], T]) -> T:
        """Do something that needs these nodes and is safe to repeat. One that drops off is waited for."""
        if not self._executor.is_remote:
            return action()
        deadline = None
        while True:
            self.until(self._executor.remote.ping(nodes))
            try:
                return action()
            except Unreachable as error:
                if deadline and time.monotonic() > deadline:
                    raise
                log.info("trying again after: %s", error)
                deadline = deadline or time.monotonic() + self._run.plan.config.node_timeout
                time.sleep(0.2)

    def _poll(self) -> dict[int, float]:
        """Bring the stages up to date, and return the nodes that cannot be reached."""
        poll = self._executor.poll([task for stage in self.stages for task in stage.alive])
        for stage in self.stages:
            stage.refresh(poll)
        return poll.silent

    def _announce_ranks(self) -> None:
        for stage in self.stages:
            if not (self._announced or stage.stage.is_build) and stage.ranks_started:
                self._announced = True
                event_log.append(self._run, events.RanksStarted(stage.name))

    def _sleep(self) -> None:
        now = time.monotonic()
        waits = [_pause(now - stage.started_at, ranks_started=stage.ranks_started) for stage in self.stages]
        pause = min(min(waits, default=_POLL_SECONDS), self._after_checkpoint.pause)
        self._signals.sleep(pause, self._executor.wakers())

    def _save_at_notice(self) -> None:
        """Let the ranks save although Slurm's SIGTERM has ended a background stage before we heard of it."""
        while any(self._allocation.has_notice(stage.tasks[0]) for stage in self.stages):
            unreachable = self._poll()
            healthy = [stage for stage in self.stages if stage.alive and not stage.in_trouble]
            if not healthy or self._saver.end(Turn(healthy, unreachable), STOPPED):
                return
            self._sleep()

    def tear_down(self, outcome: Outcome | None) -> Outcome:
        """Stop what still runs, and settle how the attempt ended."""
        troubled = [stage for stage in self.stages if stage.in_trouble]
        self._save_at_notice()
        unreachable = self._poll()
        inquiries = [] if outcome else [TimeoutInquiry(stage, unreachable) for stage in troubled]
        for stage in self.stages:
            stage.stop()
        if outcome and self.stages:
            with passed_over(OSError):
                event_log.append(self._run, events.AttemptEnded(*outcome))
        deadline = StopDeadline(max((stage.stage.grace for stage in self.stages), default=0) + _TEARDOWN_MARGIN)
        while True:
            unreachable = self._poll()
            waiting = [task for stage in self.stages for task in stage.alive if task.node not in unreachable]
            if not waiting or deadline.has_passed(found for stage in self.stages for found in stage.journals.values()):
                break
            if requests.is_asked_to_hurry(self._run.stop_request) or self._allocation.is_nearly_gone():
                for stage in self.stages:
                    stage.hurry()
            self._signals.sleep(0.05, self._executor.wakers())
        for stage in self.stages:
            stage.kill_the_rest()
            with passed_over(OSError):
                stage.read_logs()
        name, signals = Turn(self.stages, unreachable).stage_name, self._signals
        outcome = outcome or self._blame(troubled, unreachable, name)
        for inquiry in inquiries:
            outcome = failed(inquiry.explain(outcome.failure)) if outcome.failure else outcome
        outcome = with_gpu_fault(self._run, self._executor, self.stages, outcome)
        outcome = self._allocation.explain(
            outcome, name, stop_requested=signals.stop_requested, terminated=signals.terminated
        )
        for stage in self.stages:
            stage.end(outcome, can_look=not unreachable)
        return outcome

    def _blame(self, troubled: list[StageRun], unreachable: dict[int, float], stage_name: str | None) -> Outcome:
        # A trainer that diverges may go on to crash, and a retry would only diverge again.
        if outcome := self._training_failure():
            return outcome
        outcome = next(filter(None, (stage.blame(unreachable) for stage in troubled)), None)
        failure = outcome and outcome.failure
        # When everything is sent SIGTERM at once, a rank may die of it before we have heard.
        is_echo = not failure or failure.signal == "SIGTERM" or failure.cause == hints.PEER_LOST or failure.rank is None
        if self._signals.should_stop and is_echo:
            return STOPPED
        return outcome or failed(Failure("exit", "the ranks were stopped, and no record says why", stage_name))
