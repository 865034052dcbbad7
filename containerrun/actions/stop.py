"""Stopping a run from outside, and waiting for a run's end."""

import time

from containerrun.errors import Error, Unreachable
from containerrun.finalize import finalize
from containerrun.log import passed_over
from containerrun.nodes.task import active_tasks
from containerrun.record import requests
from containerrun.record.layout import RunDir
from containerrun.record.states import STOPPED
from containerrun.status.model import Status
from containerrun.status.observer import Observer

_MARGIN_SECONDS = 20


def _stop_tasks(status: Status) -> None:
    for task in active_tasks(status.run, status.history):
        with passed_over(OSError):
            requests.ask_to_stop(task.folder.stop)


def settle(observer: Observer, status: Status) -> Status:
    """The status of a run that has ended, once its record is complete and its hooks have run."""
    while observer.is_closing(status):
        time.sleep(0.01)
        status = observer.status(status.run)
    if not status.is_live:
        finalize.complete(status)
    return observer.status(status.run)


def request_stop(run: RunDir) -> None:
    try:
        requests.ask_to_stop(run.stop_request)
    except OSError as error:
        raise Error(f"cannot stop the run: {run.stop_request}: {error.strerror}. Is it another user's?") from None


def stop(observer: Observer, run: RunDir) -> Status:
    """Files carry the request, so it works from any host that shares them, and with or without a driver."""
    deadline = time.monotonic() + max(stage.grace for stage in run.plan.stages) + _MARGIN_SECONDS
    request_stop(run)
    while (status := observer.status(run)).is_live:
        _stop_tasks(status)
        if observer.scheduler(run).cancel(run, status.history, status.state, overdue=time.monotonic() > deadline):
            finalize.complete(Status(run, status.history, STOPPED))
            raise Unreachable(f"{run.label} is recorded as stopped, but part of it may still run: {status.reason}")
        time.sleep(0.05)
    return settle(observer, status)
