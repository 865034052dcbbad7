"""The driver's whole life: attempts until there is an outcome, then the record's completion."""

import gc
import os
import time
import traceback
from collections.abc import Callable
from contextlib import suppress

from containerrun.analysis import hints
from containerrun.analysis.blame import with_hint
from containerrun.analysis.training import NOT_RESUMED
from containerrun.backends.base import Executor
from containerrun.backends.slurm.allocation import Allocation
from containerrun.driver.attempt import Attempt
from containerrun.driver.monitor import record_verdict
from containerrun.driver.signals import Signals
from containerrun.finalize import finalize
from containerrun.record import event_log, events
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir
from containerrun.record.processes import ProcessId
from containerrun.record.states import STOPPED, Failure, Outcome, failed

_NEVER_RETRIED = ("nan", "build", "timeout", "preempted")


def _retries_used(history: History) -> int:
    """Since the run last got further: a new checkpoint, a finished stage, or a resume."""
    used = 0
    for event in history.events:
        match event:
            case events.Resumed() | events.CheckpointSaved(further=True) | events.StageEnded(succeeded=True):
                used = 0
            case events.AttemptEnded() if event.retry_in is not None:
                used += 1
    return used


def _retry_delay(run: RunDir, failure: Failure | None) -> float | None:
    """None if there is to be no retry."""
    if (
        not failure
        or failure.kind in _NEVER_RETRIED
        or failure.cause in (hints.GPU_MEMORY, hints.NO_CHECKPOINT, NOT_RESUMED)
    ):
        return None
    if run.plan.node_rank is not None and run.plan.config.nodes > 1:
        return None  # a node that starts again alone can only hang
    stage = run.plan.stage(failure.stage) if failure.stage else run.plan.main_stage
    return stage.retry_delay if _retries_used(read_history(run)) < stage.retries else None


def _attempts(
    run: RunDir, executor: Executor, signals: Signals, allocation: Allocation | None, secrets: dict[str, str]
) -> Outcome | None:
    """None if the Slurm job will start again."""
    history = read_history(run)
    cause = "start" if not history.attempt else "requeue" if allocation and allocation.restarts else "resume"
    while True:
        outcome = Attempt(run, executor, signals, allocation, secrets).make(cause)
        if allocation and allocation.requeue_after(outcome):
            return None
        if (delay := _retry_delay(run, outcome.failure)) is None or signals.should_stop:
            record_verdict(run, outcome)
            return outcome
        record_verdict(run, outcome, retry_in=delay)
        cause, until = "retry", time.monotonic() + delay
        while time.monotonic() < until and not signals.should_stop:
            signals.sleep(min(0.25, until - time.monotonic()))
        if signals.stop_requested or (signals.terminated and not allocation):
            return STOPPED


def drive(
    run: RunDir,
    executor: Executor,
    secrets: dict[str, str],
    allocation: Allocation | None = None,
    started: Callable[[], object] = lambda: None,
) -> None:
    gc.freeze()  # what start-up made is never looked at again, and a week's garbage is collected promptly
    gc.set_threshold(1000)
    signals = Signals(run)
    try:
        event_log.append(run, events.DriverStarted(ProcessId.of(os.getpid())))
        started()
        outcome = _attempts(run, executor, signals, allocation, secrets)
    except Exception as error:
        if signals.directory_is_gone:
            return
        with suppress(OSError):
            traceback.print_exc()
        message = (
            f"containerrun's driver failed: {error}"
            if isinstance(error, OSError)
            else f"a bug in containerrun: {error!r}"
        )
        outcome = failed(with_hint(Failure("start", message)))
    finally:
        executor.close(run)
    if outcome and run.plan_file.exists():
        finalize.close(run, outcome, secrets)
