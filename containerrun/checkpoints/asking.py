"""Asks a stage's ranks for a checkpoint, and follows what they do. trainers/in_rank/asked.py is their side.

Files carry both ways, so any process on any host may ask, with or without a driver.
"""

import os
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from shlex import quote
from typing import NamedTuple

from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.logs.reports import Message, Reports
from containerrun.machines.base import Machine
from containerrun.nodes.activity_watch import MINUTE_VARIABLE
from containerrun.record.layout import RunDir
from containerrun.trainers.in_rank.asked import KIND, LONGEST_SAVE_SECONDS, STOP
from containerrun.trainers.in_rank.plain_loop import REQUESTS


def patience(step_seconds: float | None = None) -> float:
    """Return how long ranks have to begin a save: a minute or three steps."""
    return max(float(os.environ.get(MINUTE_VARIABLE) or 60), 3 * (step_seconds or 0))


class Answer(NamedTuple):
    path: str = ""
    """As the ranks see it. A plain loop does not say."""
    step: int | None = None
    seconds: float = 0
    problem: str = ""
    """Why nothing was saved, if so."""

    def __str__(self) -> str:
        if self.problem:
            return f"no checkpoint was saved: {self.problem}"
        return "saved a checkpoint" + ("" if self.step is None else f" at step {self.step}")


class Listeners:
    """Follows what a stage's first rank says on behalf of all. `machines` lists where the nodes' files are."""

    def __init__(self, run: RunDir, attempt: int, stage: str, machines: Callable[[], Iterable[object]] = list) -> None:
        self._run, self._stage, self._machines = run, run.plan.stage(stage), machines
        self._reports = Reports(run.reports(attempt, stage, 0), KIND)
        self.mailbox = run.reports(attempt, stage, 0).with_name(REQUESTS)
        self._by_process: dict[int, Message] = {}
        self.latest: dict[str, dict[int, Message]] = {}
        """By request, the last word of each process."""
        self.save_seconds: float | None = None
        for earlier in range(attempt - 1, max(0, attempt - 4), -1):
            for message in Reports(run.reports(earlier, stage, 0), KIND).read() if self.save_seconds is None else ():
                self._note_seconds(message)

    def _note_seconds(self, message: Message) -> None:
        if message.get("seconds") and not message.get("problem"):
            self.save_seconds = message["seconds"]

    def look(self) -> "Listeners":
        for message in self._reports.read():
            self._note_seconds(message)
            if message.get("what") == "listening":
                self._by_process[message["pid"]] = message
            elif message.get("what") == "left":
                self._by_process.pop(message["pid"], None)
            for name in message.get("names", ()):
                self.latest.setdefault(name, {})[message["pid"]] = message
        return self

    def remote_machines(self) -> list[Machine]:
        """List those that have a run directory of their own."""
        return [found for found in self._machines() if isinstance(found, Machine) and found.host]

    @property
    def processes(self) -> set[int]:
        return set(self._by_process)

    @property
    def is_listening(self) -> bool:
        plan = self._run.plan
        if not self._by_process or plan.is_spread_by_hand:
            return False  # nodes that were started by hand would not all be asked
        needs_folder = any(message["need_one_folder"] for message in self._by_process.values())
        return not (needs_folder and len(plan.nodes_of(self._stage)) > 1 and self.remote_machines())

    @property
    def step_seconds(self) -> float | None:
        return max((message["step_seconds"] for message in self._by_process.values()), default=0) or None


class SaveRequest:
    """Asks at once, and does not wait. All who ask for a stop's save make the same request."""

    def __init__(self, listeners: Listeners, *, for_stop: bool = False, reaches_hosts: bool = True) -> None:
        self._listeners, self._name = listeners, STOP if for_stop else secrets.token_hex(6)
        self._asked_at, self._began_at = time.monotonic(), 0.0
        self._answer: Answer | None = None
        try:
            with open(os.open(listeners.mailbox, os.O_WRONLY | os.O_APPEND), "w") as mailbox:
                mailbox.write(self._name + "\n")
        except OSError as error:
            self._answer = Answer(problem=f"cannot write {listeners.mailbox}: {error.strerror}")
            return
        for machine in listeners.remote_machines() if reaches_hosts else ():
            threading.Thread(target=self._send, args=[machine], daemon=True).start()

    def _send(self, machine: Machine) -> None:
        with passed_over(Error):
            machine.sh(f"echo {self._name} >>{quote(str(self._listeners.mailbox))}")

    def look(self) -> Answer | None:
        """Return what came of it, or None while that is open."""
        self._answer = self._answer or self._judge(self._listeners.look(), time.monotonic())
        return self._answer

    def _judge(self, listeners: Listeners, now: float) -> Answer | None:
        words = listeners.latest.get(self._name, {})
        answers = [word for word in words.values() if word["what"] in ("answer", "saved")]
        held = {word["pid"] for word in answers if word["what"] == "answer"}
        if any(word["what"] == "saving" for word in words.values()):
            self._began_at = self._began_at or now
            is_late = now - self._began_at > LONGEST_SAVE_SECONDS
            return Answer(problem="the save took over ten minutes") if is_late else None
        is_late = now - self._asked_at > patience(listeners.step_seconds)
        if answers and (is_late or listeners.processes <= held):
            worst = max(answers, key=lambda answer: bool(answer["problem"]))
            return Answer(*(worst[field] for field in Answer._fields))
        return Answer(problem="the ranks began no save within a minute or three steps") if is_late else None


class LastSaves:
    """Asks, before a stop, each stage whose ranks listen."""

    def __init__(self, stages: Iterable[tuple[str, Listeners]], *, reaches_hosts: bool = True) -> None:
        self.open = {
            name: SaveRequest(listeners, for_stop=True, reaches_hosts=reaches_hosts)
            for name, listeners in stages
            if listeners.look().is_listening
        }

    def look(self, running: Iterable[str]) -> list[Answer]:
        """Return the answers that are new. A stage whose ranks no longer run is not waited for."""
        answers = {name: answer for name, request in self.open.items() if (answer := request.look())}
        self.open = {name: self.open[name] for name in running if name in self.open and name not in answers}
        return list(answers.values())
