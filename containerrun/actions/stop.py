"""Stopping a run from outside, and waiting for a run's end."""

import signal
import time
from dataclasses import replace

from containerrun.errors import Error, Unreachable
from containerrun.log import passed_over
from containerrun.nodes.task import active_tasks
from containerrun.record import heartbeat, index, requests
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.record.provenance import original_of
from containerrun.record.states import STOPPED
from containerrun.status.model import Status
from containerrun.status.observer import Observer

_MARGIN_SECONDS = 20
_THAW_SECONDS = 2


def _stop_tasks(status: Status) -> None:
    for task in active_tasks(status.run, status.history):
        with passed_over(OSError):
            requests.ask_to_stop(task.folder.stop)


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


def _complete(status: Status) -> None:
    if status.history.closed:  # as nearly always, and what completes a record is half of `wait`'s start-up
        index.mark_closed(status.run)
        return
    from containerrun.finalize import finalize

    finalize.complete(status)


def settle(observer: Observer, status: Status) -> Status:
    """The status of a run that has ended, once its record is complete and its hooks have run."""
    driver = status.history.driver
    if driver and not status.is_live and not status.history.closed and _thaw(status):
        while (
            driver.is_alive
            and not status.history.outcome
            and not heartbeat.driver_is_frozen(status.run, status.history)
        ):
            time.sleep(0.05)
            status = observer.status(status.run)
    while observer.is_closing(status):
        time.sleep(0.01)
        status = observer.status(status.run)
    if not status.is_live:
        _complete(status)
    return observer.status(status.run)


def request_stop(run: RunDir) -> None:
    try:
        requests.ask_to_stop(run.stop_request)
    except OSError as error:
        raise Error(f"cannot stop the run: {run.stop_request}: {error.strerror}. Is it another user's?") from None


def stop(observer: Observer, run: RunDir) -> Status:
    """Files carry the request, so it works from any host that shares them, and with or without a driver."""
    deadline = time.monotonic() + max(stage.grace for stage in run.plan.stages) + _MARGIN_SECONDS
    observer.scheduler(run).check_may_stop(run, read_history(run))
    request_stop(run)
    while (status := observer.status(run)).is_live:
        _stop_tasks(status)
        _thaw(status)
        # Even SIGKILL may have to wait for a frozen cgroup, but the driver will do nothing more.
        history = (
            replace(status.history, driver=None) if heartbeat.driver_is_frozen(run, status.history) else status.history
        )
        if observer.scheduler(run).cancel(run, history, status.state, overdue=time.monotonic() > deadline):
            _complete(Status(run, status.history, STOPPED))
            raise Unreachable(f"{run.label} is recorded as stopped, but part of it may still run: {status.reason}")
        time.sleep(0.05)
    return settle(observer, status)
