"""Has runs stop right after their next checkpoints, and waits until they do."""

from collections.abc import Callable

from containerrun.driver.checks.after_checkpoint import AFTER_CHECKPOINT
from containerrun.errors import Error
from containerrun.operations.follow import follow
from containerrun.operations.stop import request_stop
from containerrun.record import requests
from containerrun.record.states import State
from containerrun.status.model import Status
from containerrun.status.observer import Observer


def _is_waiting(status: Status) -> bool:
    return status.is_live and not requests.is_asked_to_stop(status.run.stop_request)


def await_checkpoints(observer: Observer, statuses: list[Status], say: Callable[[str], None]) -> None:
    """Return once each run has ended or is stopping. Its driver sees to that, also if this process is killed."""

    def cannot_adopt(problem: str) -> None:
        raise Error(f"{problem.rstrip('.')}. So nothing watches for its checkpoint: use a plain `down`.")

    waiting = list(filter(_is_waiting, statuses))
    for status in waiting:
        run = status.run
        requests.post(run.stop_request, AFTER_CHECKPOINT)
        if not requests.is_asked(run.stop_request, AFTER_CHECKPOINT):
            raise Error(f"cannot stop {run.label}: {run.stop_request.parent} cannot be written. Is it another user's?")
        if status.state in (State.QUEUED, State.BUILDING):
            request_stop(run)
        else:
            say(f"{run.label} will stop after its next checkpoint. Ctrl-C, or a plain `down`, stops it now.")
    try:
        for _ in follow(observer, waiting, is_group=len(waiting) > 1, cannot_adopt=cannot_adopt, goes_on=_is_waiting):
            pass
    except KeyboardInterrupt:
        for status in filter(_is_waiting, waiting):
            request_stop(status.run)
