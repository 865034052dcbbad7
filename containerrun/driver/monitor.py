"""Watching an attempt's running stages until they end or something ends them, and tearing them down."""

import time
from collections.abc import Callable
from contextlib import suppress

from containerrun.analysis import hints
from containerrun.backends.base import Executor
from containerrun.backends.slurm.allocation import Allocation
from containerrun.config.schema import BUILD
from containerrun.driver.signals import Signals
from containerrun.driver.stage import StageRun, node_lost
from containerrun.driver.watchdog import WARNING_SECONDS, StallDetector
from containerrun.record import event_log, events
from containerrun.record.layout import RunDir
from containerrun.record.states import STOPPED, SUCCEEDED, Failure, Outcome, failed
from containerrun.text import duration

_POLL_SECONDS = 0.35
_TEARDOWN_MARGIN = 8
_SUSPENDED_SECONDS = 30


class AttemptOver(Exception):
    """The attempt must end. With no outcome, the journals will say why."""

    def __init__(self, outcome: Outcome | None = None) -> None:
        self.outcome = outcome


class Monitor:
    def __init__(self, run: RunDir, executor: Executor, signals: Signals, allocation: Allocation | None) -> None:
        self._run, self._executor, self._signals, self._allocation = run, executor, signals, allocation
        self.running: list[StageRun] = []
        self._started_at = time.monotonic()
        self._silence = StallDetector(run)
        self._unreachable: set[int] = set()
        self._announced = self._warned = False

    def add(self, running: StageRun, secrets: dict[str, str]) -> None:
        self.running.append(running)
        self._silence.heard()
        running.start(secrets)

    def until(self, condition: Callable[[], bool]) -> None:
        """Raises Over."""
        while True:
            self._look()
            if condition():
                return
            # Quick while ranks start, and slower the longer that takes.
            waits = [(time.monotonic() - one.started_at) / 50 for one in self.running if not one.ranks_started]
            asleep_at = time.monotonic()
            self._signals.sleep(max(0.004, min([_POLL_SECONDS, *waits])), self._executor.wakers())
            if time.monotonic() - asleep_at > _SUSPENDED_SECONDS:
                self._silence.heard()  # we were suspended, as Slurm may do, and so were the ranks

    def _look(self) -> None:
        for one in self.running:
            one.refresh()
        if any(one.in_trouble for one in self.running):
            raise AttemptOver
        for one in list(self.running):
            self._look_at(one)
        if self._signals.should_stop:
            raise AttemptOver(STOPPED)
        self._check_nodes()
        self._check_time()

    def _look_at(self, one: StageRun) -> None:
        if one.name != BUILD and not self._announced and one.ranks_started:
            self._announced = True
            event_log.append(self._run, events.RanksStarted(one.name))
        if one.read_logs():
            self._silence.heard()
        if failure := one.training_failure:
            raise AttemptOver(failed(failure))
        if one.alive:
            return
        if self._allocation and self._allocation.was_cut_short(one):
            raise AttemptOver(failed(self._allocation.time_is_up(one.name)))
        self.running.remove(one)
        if one.name != BUILD:  # the build is not over until its log has been checked
            one.end(SUCCEEDED)

    def _check_nodes(self) -> None:
        silent = self._executor.silent_nodes()
        for node in sorted(silent.keys() ^ self._unreachable):
            event_log.append(self._run, events.NodeUnreachable(node) if node in silent else events.NodeReachable(node))
        self._unreachable = set(silent)
        for node, seconds in silent.items():
            self._silence.heard()  # unreachable is not stalled
            if seconds > self._run.plan.config.node_timeout:
                raise AttemptOver(failed(node_lost(self._run, node, self._stage_name)))

    @property
    def _stage_name(self) -> str | None:
        return next((one.name for one in reversed(self.running) if one.name != BUILD), None)

    def _check_time(self) -> None:
        now, stages = time.monotonic(), [one for one in self.running if one.name != BUILD]
        limits = [(self._run.plan.config.timeout, self._started_at, "the run", self._stage_name)]
        limits += [(one.stage.timeout, one.started_at, f"stage {one.name}", one.name) for one in stages]
        for limit, since, what, stage in limits:
            if limit and now - since > limit:
                hint = "Raise `timeout`, or resume for as long again."
                raise AttemptOver(
                    failed(Failure("timeout", f"{what} took over its timeout of {duration(limit)}", stage, hint=hint))
                )
        if self._allocation and self._allocation.must_stop(stages):
            raise AttemptOver(failed(self._allocation.time_is_up(self._stage_name)))
        if stages:
            self._check_silence(next((one for one in reversed(stages) if not one.stage.background), stages[-1]))

    def _check_silence(self, one: StageRun) -> None:
        limit = one.stage.stall_timeout
        if limit == 0 or (limit is None and self._warned):
            return
        machines = [self._executor.machine(task.node) for task in one.tasks]
        if not self._silence.has_lasted(
            limit or WARNING_SECONDS, machines, one.checkpoints.watched_folders if one.checkpoints else []
        ):
            return
        message = f"nothing was printed or written for {duration(limit or WARNING_SECONDS)}"
        if limit is None:
            self._warned = True
            event_log.append(self._run, events.Warned(f"{message}. Set stall_timeout to end a run that hangs."))
            return
        hint = "It may hang in a collective call, or wait for data. If such pauses are normal, raise stall_timeout."
        log = self._run.rank_log(one.name, min(one.offsets)).relative_to(self._run.path)
        raise AttemptOver(failed(Failure("stall", f"the run stalled: {message}", one.name, hint=hint, log=str(log))))

    def tear_down(self, outcome: Outcome | None) -> Outcome:
        """Stop what still runs, and settle how the attempt ended."""
        troubled = [one for one in self.running if one.in_trouble]
        for one in self.running:
            one.stop()
        if outcome and self.running:
            with suppress(OSError):
                record_verdict(self._run, outcome)
        deadline = time.monotonic() + max((one.stage.grace for one in self.running), default=0) + _TEARDOWN_MARGIN
        while True:
            silent = self._executor.silent_nodes()
            for one in self.running:
                one.refresh()
            waiting = [task for one in self.running for task in one.alive if task.node not in silent]
            if not waiting or time.monotonic() > deadline:
                break
            self._signals.sleep(0.05, self._executor.wakers())
        for one in self.running:
            one.kill_the_rest()
            with suppress(OSError):
                one.read_logs()
        outcome = outcome or self._blame(troubled, silent)
        if self._allocation:
            outcome = self._allocation.explain(outcome, self._signals, self._stage_name)
        for one in self.running:
            one.end(outcome)
        return outcome

    def _blame(self, troubled: list[StageRun], silent: dict[int, float]) -> Outcome:
        # A trainer that diverges may go on to crash, and a retry would only diverge again.
        if divergence := next(filter(None, (one.training_failure for one in self.running)), None):
            return failed(divergence)
        outcome = next(filter(None, (one.blame(silent) for one in troubled)), None)
        failure = outcome and outcome.failure
        # When everything is sent SIGTERM at once, a rank may die of it before we have heard.
        is_echo = not failure or failure.signal == "SIGTERM" or failure.cause == hints.PEER_LOST or failure.rank is None
        if self._signals.should_stop and is_echo:
            return STOPPED
        unknown = Failure("exit", "the ranks were stopped, and no record says why", self._stage_name)
        return outcome or failed(unknown)


def record_verdict(run: RunDir, outcome: Outcome, retry_in: float | None = None) -> None:
    event_log.append(run, events.AttemptEnded(*outcome, retry_in))
