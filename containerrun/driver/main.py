"""The driver's whole life: attempts until there is an outcome, then the record's completion."""

import gc
import os
import time
import traceback
from collections.abc import Callable
from functools import partial

from msgspec.structs import replace

from containerrun import log
from containerrun.backends.base import Allocation, Executor, Scheduler
from containerrun.backends.registry import scheduler_for
from containerrun.code.model import CODE_CHANGED
from containerrun.diagnosis import hints
from containerrun.diagnosis.blame import NOT_READY, because, with_hint
from containerrun.diagnosis.training import NOT_RESUMED
from containerrun.driver.after import wait_for_other
from containerrun.driver.attempt import Attempt
from containerrun.driver.bad_cards import judge_cards
from containerrun.driver.checks.trial import is_called_off
from containerrun.driver.retries import pause_before_retry, retries_used
from containerrun.driver.search import choose_values
from containerrun.driver.signals import Signals
from containerrun.errors import Findings
from containerrun.finish import finalize, notify
from containerrun.gpu.cards import BadGpus, describe_bad
from containerrun.log import passed_over
from containerrun.nodes.runtimes.registry import runtime_class
from containerrun.plan.model import Plan, trainer_of
from containerrun.plan.secrets import hold, lacking, load_secrets
from containerrun.record import event_log, events, formats, variables
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir
from containerrun.record.processes import ProcessId
from containerrun.record.states import STOPPED, Failure, Outcome, failed
from containerrun.secrets.references import Secrets

_NEVER_RETRIED = ("nan", "build", "timeout", "preempted")


def retry_delay(plan: Plan, history: History, failure: Failure | None) -> float | None:
    """Return the seconds to wait before a retry, or None if there is to be none."""
    if (
        not failure
        or (failure.kind in _NEVER_RETRIED and failure.cause != NOT_READY)
        or failure.cause in (hints.GPUS_UNSAID, hints.OTHER_GPU, hints.LAUNCHER, hints.LEFT_RUNNING)
        or failure.cause in (hints.GPU_MEMORY, hints.NO_CHECKPOINT, hints.WOULD_OVERWRITE, NOT_RESUMED, CODE_CHANGED)
    ):
        return None
    if plan.is_spread_by_hand:
        return None  # a node that starts again alone can only hang
    stage = plan.stage_or_main(failure.stage)
    stage = plan.main_stage if stage.service and not stage.retries else stage
    return pause_before_retry(stage, history) if retries_used(history) < stage.retries else None


def ready_for_retry(
    executor: Executor, allocation: Allocation, outcome: Outcome, delay: float | None
) -> tuple[Outcome, float | None]:
    """Move the run off bad cards and lost hosts. With nowhere to go there is no retry, and the failure says why."""
    if delay is None or not (failure := outcome.failure):
        return outcome, delay
    if failure.cause == hints.GPU_FAULT and (failure.kind == "start" or (failure.gpu and allocation.replaces_nodes)):
        return outcome, None  # another card, or another node, has been looked for already
    try:
        executor.health.relocate(failure.gpu)
    except BadGpus as error:
        found = "" if failure.gpu else f"{describe_bad(error.bad)}, and "
        failure = replace(failure, message=f"{failure.message}. It is not retried, as {found}{error}")
        if not failure.gpu:
            failure = replace(because(failure, hints.GPU_FAULT), gpu=next(iter(error.bad)).uuid)
        return failed(failure), None
    return outcome, delay


def _pause(signals: Signals, seconds: float) -> bool:
    signals.sleep(seconds)
    return signals.should_stop


def _attempts(
    run: RunDir, executor: Executor, signals: Signals, allocation: Allocation, secrets: Secrets, adopted: bool
) -> Outcome | None:
    """Make attempts until there is an outcome. Returns None if the run will start again in another allocation."""
    cause = "start" if not read_history(run).attempt else "requeue" if allocation.restarts else "resume"
    if is_called_off(run) or not choose_values(run, signals):
        return STOPPED
    if unmet := wait_for_other(run, partial(_pause, signals)):
        return unmet
    while True:
        outcome = Attempt(run, executor, signals, allocation, secrets, adopted=adopted).make(cause)
        judge_cards(run, outcome)
        if allocation.requeue_after(outcome):
            notify.tell_of_requeue(run, outcome.failure, secrets)
            return None
        delay = None if signals.should_stop else retry_delay(run.plan, read_history(run), outcome.failure)
        outcome, delay = ready_for_retry(executor, allocation, outcome, delay)
        event_log.append(run, events.AttemptEnded(*outcome, delay))
        if delay is None:
            return outcome
        notify.tell_of_retry(run, outcome.failure, delay, secrets)
        cause, adopted, until = "retry", False, time.monotonic() + delay
        while time.monotonic() < until and not signals.should_stop:
            signals.sleep(min(0.25, until - time.monotonic()))
        if signals.stop_requested or (signals.terminated and not allocation.explains_sigterm):
            return STOPPED


def _lacks_secret(run: RunDir, secrets: Secrets) -> Outcome | None:
    """Return a failure if a secret is missing, as when the env_file has gone while a Slurm job waited."""
    problems = lacking(run.plan, secrets)
    return failed(Failure("start", " ".join(problems).rstrip("."))) if problems else None


def drive(
    run: RunDir,
    scheduler: Scheduler | None = None,
    secrets: Secrets | None = None,
    started: Callable[[], object] = lambda: None,
    *,
    adopted: bool = False,
) -> None:
    """Take the run to its end, from its directory alone. A fork of `up` passes on its connections and claims."""
    log.start(run.activity_log)
    scheduler = scheduler or scheduler_for(run.plan)
    secrets = load_secrets(run.plan, Findings()) if secrets is None else secrets
    hold(run.plan, secrets)
    for stage in run.plan.stages:
        runtime_class(stage.runtime), trainer_of(stage)  # loaded now, before an upgrade can replace them
    gc.freeze()  # what start-up made is never looked at again
    signals, executor = Signals(run), scheduler.executor(run)
    try:
        allocation = scheduler.batch.allocation(run)
        names = sorted(secrets) if secrets or run.plan.config.env_file or run.plan.config.pass_env else None
        event_log.append(run, events.DriverStarted(ProcessId.of(os.getpid()), adopted, names))
        if scheduler.tasks_outlive_driver and not adopted:
            variables.write_paths(run)
        started()
        if run.plan.config.snapshot and not adopted:
            formats.end_hard_links(run)
        outcome = _lacks_secret(run, secrets) or _attempts(run, executor, signals, allocation, secrets, adopted)
    except Exception as error:
        if signals.directory_is_gone:
            return
        with passed_over(OSError):
            traceback.print_exc()
        message = (
            f"containerrun's driver failed: {error}"
            if isinstance(error, OSError)
            else f"a bug in containerrun: {error!r}"
        )
        outcome = failed(with_hint(Failure("start", message)))
    finally:
        executor.close()
    if outcome and run.plan_file.exists():
        finalize.close(run, outcome, secrets)
