"""Stops a run from outside, and waits until its record is complete."""

import signal
import time
from collections import deque
from collections.abc import Callable
from dataclasses import replace

from containerrun.errors import Error, Unreachable
from containerrun.finish import finalize
from containerrun.log import passed_over
from containerrun.nodes.stop_order import tasks_to_stop
from containerrun.nodes.task import active_tasks
from containerrun.operations.follow import follow
from containerrun.operations.save import SaveBeforeStop
from containerrun.record import heartbeat, requests
from containerrun.record.history import read_history
from containerrun.record.journal import StopDeadline, read_journal
from containerrun.record.layout import RunDir
from containerrun.record.provenance import original_of
from containerrun.record.states import STOPPED, State
from containerrun.status.model import Status
from containerrun.status.observer import Observer

_MARGIN_SECONDS = 20
_THAW_SECONDS = 2


def _stop_tasks(status: Status, *, at_once: bool) -> None:
    for task in tasks_to_stop(status.run, status.history, at_once=at_once):
        with passed_over(OSError):
            requests.ask_to_stop(task.folder.stop)
        if requests.is_asked_to_hurry(status.run.stop_request):
            requests.ask_to_hurry(task.folder.stop)


def _thaw(status: Status) -> bool:
    """Have a frozen driver go on, or else end it: it must not wake to a record that another has completed.

    Returns whether it was frozen, and now runs.
    """
    run, history = status.run, status.history
    if not (history.driver and heartbeat.driver_is_frozen(run, history)) or original_of(run):
        return False
    if history.driver.send(signal.SIGCONT):
        for _ in range(_THAW_SECONDS * 10):
            if not heartbeat.driver_is_frozen(run, history):
                return True
            time.sleep(0.1)
        history.driver.send(signal.SIGKILL)
    return False


def settle(observer: Observer, status: Status) -> Status:
    """Wait until an ended run's record is complete and its hooks have run, and return its status."""
    driver = status.history.driver
    is_thawed = not status.is_live and not status.history.closed and _thaw(status)

    def is_driver_at_work(now: Status) -> bool:
        if is_thawed and driver and not now.history.outcome:
            return driver.is_alive and not heartbeat.driver_is_frozen(now.run, now.history)
        return observer.is_closing(now)

    [status] = deque(follow(observer, [status], goes_on=is_driver_at_work), maxlen=1).pop()
    if not status.is_live:
        finalize.complete(status)
        if status.history.slurm_job:
            with passed_over(Error):
                observer.scheduler(status.run).batch.remove(status.run, status.history)
    return observer.status(status.run)


def request_stop(run: RunDir, *, saves_first: bool = True) -> None:
    """Ask a run to stop. A second request waits neither for `grace` nor for a save."""
    try:
        if not saves_first:
            requests.forgo_save(run.stop_request)
        if requests.is_asked_to_stop(run.stop_request):
            requests.ask_to_hurry(run.stop_request)
        requests.ask_to_stop(run.stop_request)
    except OSError as error:
        raise Error(f"cannot stop the run: {run.stop_request}: {error.strerror}. Is it another user's?") from None


def stop(observer: Observer, run: RunDir, say: Callable[[str], None]) -> Status:
    """See a run to its end, after `request_stop`. Ctrl-C counts as a second request."""
    observer.scheduler(run).batch.check_may_stop(run, read_history(run))
    try:
        status = _await_stop(observer, run, say)
    except KeyboardInterrupt:
        request_stop(run)
        status = _await_stop(observer, run, say)
    return settle(observer, status)


def _await_stop(observer: Observer, run: RunDir, say: Callable[[str], None]) -> Status:
    """Pass the request on until the run ends. Files carry it, so it works from any host, and without a driver."""
    last_save, deadline, has_told = SaveBeforeStop(observer, say), None, False
    for [status] in follow(observer, [observer.status(run)]):
        if not status.is_live:
            break
        if not deadline and last_save.goes_on(status):
            _thaw(status)
            continue
        deadline = deadline or StopDeadline(max(stage.grace for stage in run.plan.stages) + _MARGIN_SECONDS)
        journals = [read_journal(task.folder) for task in active_tasks(run, status.history)]
        overdue = deadline.has_passed(journals)
        _stop_tasks(status, at_once=overdue or status.state == State.UNREACHABLE)
        saving = [journal.saving for journal in journals if journal.saving]
        if saving and not has_told and not requests.is_asked_to_hurry(run.stop_request):
            has_told = True
            say(f"waiting while {saving[0]} is saved. Ctrl-C, or another `down`, does not wait.")
        _thaw(status)
        # Even SIGKILL may have to wait for a frozen cgroup, but the driver will do nothing more.
        history = (
            replace(status.history, driver=None) if heartbeat.driver_is_frozen(run, status.history) else status.history
        )
        if observer.scheduler(run).cancel(run, history, status.state, overdue=overdue):
            finalize.complete(Status(run, status.history, STOPPED))
            raise Unreachable(f"{run.label} is recorded as stopped, but part of it may still run: {status.reason}")
    return status
