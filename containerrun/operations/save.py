"""Asks a live run's ranks for a checkpoint from outside: for `save`, and before a stop."""

import re
import time
from collections.abc import Callable

from containerrun.checkpoints.asking import Answer, LastSaves, Listeners, SaveRequest, patience
from containerrun.checkpoints.choosing import Checkpoints
from containerrun.config.scripts import RUNS_PYTHON
from containerrun.errors import Busy, Error
from containerrun.log import passed_over
from containerrun.operations.follow import follow
from containerrun.record import heartbeat, requests
from containerrun.record.journal import read_journals
from containerrun.record.layout import RunDir, size_of, text_of
from containerrun.record.states import State
from containerrun.status.model import Status
from containerrun.status.observer import Observer

_WHO_LISTENS = "From their first step, Hugging Face and Lightning do, and a Python loop that tests $CR_SAVE_REQUEST."
_PYTHON = re.compile(rf"{RUNS_PYTHON}|\.(py|sh)\b|\buv\b")
_REPORT_SECONDS = 2
"""How long what a rank says may take to get here."""


def _running(status: Status) -> list[str]:
    """List the stages whose ranks all still run, the foreground's first."""
    run, history = status.run, status.history
    stages = [stage for stage in run.plan.stages if stage.name in history.active and status.state == State.RUNNING]
    return [
        stage.name
        for stage in sorted(stages, key=lambda stage: stage.background)
        if not any(found.stopping or found.done for found in read_journals(run, history.attempt, stage.name).values())
    ]


def _listeners(observer: Observer, status: Status, stage: str) -> Listeners:
    run, hosts = status.run, observer.scheduler(status.run).known_hosts
    return Listeners(
        run, status.history.attempt, stage, lambda: hosts.files_by_host(run, run.plan.stage(stage)).values()
    )


class SaveBeforeStop:
    """Holds a stop back while the ranks save. A driver does the same, but may be dead or frozen."""

    def __init__(self, observer: Observer, say: Callable[[str], None]) -> None:
        self._observer, self._say = observer, say
        self._saves: LastSaves | None = None

    def goes_on(self, status: Status) -> bool:
        if not requests.may_save_first(status.run.stop_request):
            return False
        if not self._saves:
            self._saves = LastSaves([])
            is_driven = heartbeat.driver_is_alive(status.run, status.history)
            with passed_over(Error):
                stages = [(name, _listeners(self._observer, status, name)) for name in _running(status)]
                self._saves = LastSaves(stages, reaches_hosts=not is_driven)
            if self._saves.open:
                self._say("asking the ranks to save first. Ctrl-C, or another `down`, does not wait.")
        for answer in self._saves.look(_running(status)) if self._saves.open else ():
            self._say(f"{answer}.")
        return bool(self._saves.open)


def _await_listeners(observer: Observer, run: RunDir, say: Callable[[str], None]) -> tuple[Status, str, Listeners]:
    """Find a stage that listens. Ranks do so from their first step, so those that are starting are waited for."""
    known: dict[tuple[int, str], Listeners] = {}
    deadline, steps = time.monotonic() + patience(), set()
    for [status] in follow(observer, [observer.status(run)]):
        if not status.is_live:
            break
        if status.state not in (State.RUNNING, State.BUILDING):
            raise Busy(f"{run.label} is {status.state}, so it has no ranks to ask just now.")
        attempt, stages = status.history.attempt, _running(status)
        for stage in stages:
            known[attempt, stage] = known.get((attempt, stage)) or _listeners(observer, status, stage)
            if known[attempt, stage].look().is_listening:
                return status, stage, known[attempt, stage]
        steps.add((status.progress or {}).get("step"))
        if len(steps - {None}) > 2 or (stages and not any(_may_be_python(run, attempt, stage) for stage in stages)):
            deadline = min(deadline, time.monotonic() + _REPORT_SECONDS)
        if time.monotonic() > deadline:
            raise Error(f"{run.label} cannot be asked to save: no rank listens. {_WHO_LISTENS}")
        say(f"waiting until the ranks of {run.label} listen")
    raise Error(f"{run.label} has ended ({status.state}). `status` names its last checkpoint.")


def _may_be_python(run: RunDir, attempt: int, stage: str) -> bool:
    return bool(_PYTHON.search(text_of(run.command_file(stage, 0))) or size_of(run.reports(attempt, stage, 0)))


def _path_of(answer: Answer, observer: Observer, status: Status, stage: str) -> str:
    run, found = status.run, status.run.plan.stage(stage)
    checkpoints = Checkpoints(run, status.history, found, observer.scheduler(run).known_hosts.files_by_host(run, found))
    if answer.path:
        return checkpoints.listing.setup.host_path(answer.path) or answer.path
    return next((checkpoint.path for checkpoint in reversed(checkpoints.own())), "")


def save(observer: Observer, run: RunDir, say: Callable[[str], None]) -> tuple[Answer, str]:
    """Have the ranks save, and return their answer and the checkpoint's path, if that is known. Raises Error."""
    first, stage, listeners = _await_listeners(observer, run, say)
    request = SaveRequest(listeners)
    for [status] in follow(observer, [first]):
        has_ended = stage not in _running(status) or status.history.attempt != first.history.attempt
        if answer := request.look():
            if answer.problem:
                raise Error(f"{run.label}: {answer}.")
            return answer, _path_of(answer, observer, status, stage)
        if has_ended:
            break
        say(f"asked {run.label} to save")
    raise Error(f"the ranks of {run.label} ended before they had saved. `status` names its last checkpoint.")
