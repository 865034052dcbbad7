"""Hears requests for a checkpoint, and has all ranks take one at the same step, or none of them.

A trainer's hook calls `listen` once, and `is_due` on every rank between two steps. After a yes, every rank calls
`answer` or `decline`. The first rank tells checkpoints/asking.py how it goes. Nothing here raises.
"""

from __future__ import annotations

import atexit
import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic, sleep
from typing import Any

from . import channel, plain_loop, shield
from .agreement import NO, YES, Ranks
from .rank import PREFIX, harmless

KIND = "asking"
STOP = "stop"
"""The name of the request after which the ranks wait to be stopped."""
LONGEST_SAVE_SECONDS = 600
_HOLD_SECONDS = _REQUEST_LASTS_SECONDS = 120


class _Listener:
    def __init__(self) -> None:
        self.ranks: Ranks | None = None
        self.has_trainer = self.is_announced = self.is_broken = False
        self.steps = 0
        self.step_seconds = self.told_seconds = self.stepped_at = self.look_at = self.due_at = 0.0
        self.heard: dict[str, float] = dict.fromkeys(plain_loop.earlier_requests, 0.0)
        """When each request lapses. One that has been served has lapsed."""
        self.waiting: list[str] = []
        self.round = self.failed_rounds = self.meetings = self.target = 0
        self.names: list[str] = []
        """The requests that the present round is about."""

    def tell(self, what: str, **fields: object) -> None:
        if self.ranks and not self.ranks.own:
            channel.report(KIND, what=what, **fields)

    def announce(self) -> None:
        assert self.ranks
        if not self.is_announced:
            atexit.register(self.tell, "left")
        self.is_announced, self.told_seconds = True, self.step_seconds
        self.tell("listening", step_seconds=self.step_seconds, need_one_folder=self.ranks.need_one_folder)

    def look(self, now: float) -> None:
        """Reads the requests, in at most a thousandth of the time however slow the file server is."""
        for name in plain_loop.requests():
            self.heard.setdefault(name, now + max(_REQUEST_LASTS_SECONDS, 5 * self.step_seconds))
        self.waiting = [name for name, lapses_at in self.heard.items() if lapses_at > now]
        self.look_at = now + min(2, max(0.25, 1000 * (monotonic() - now)))

    def step(self) -> bool:
        now = monotonic()
        self.steps += 1
        if self.stepped_at:
            # The mean of the last ten steps or the last minute, without the first step once there are others.
            count = min(max(1, self.steps - 1), max(10, 60 / (self.step_seconds or 1)))
            self.step_seconds += (now - self.stepped_at - self.step_seconds) / count
        self.stepped_at = now
        if now >= self.look_at:
            self.ranks = self.ranks or Ranks("".join(plain_loop.earlier_requests[-1:]))
            self.look(now)
            is_news = not (self.is_announced and self.told_seconds / 2 <= self.step_seconds <= self.told_seconds * 1.5)
            if is_news and (self.has_trainer or plain_loop.has_opted_in):
                self.announce()
            if self.is_announced:
                shield.keep_up()
        if not (self.waiting or self.names):
            return False
        is_agreed = self.agree()
        self.stepped_at = self.due_at = monotonic()
        return is_agreed

    def patience(self) -> float:
        """Returns how long to wait for the other ranks at the agreed step.

        A rank that knows of the step is only slow. One that does not may be waiting for this one, a step on.
        """
        assert self.ranks
        if self.ranks.add(f"{self.round}-known", 0) == self.ranks.count:
            return max(10, self.step_seconds)
        return min(1, 0.05 + self.step_seconds)

    def agree(self) -> bool:
        """Goes through rounds. In each, the first rank to speak names a step, and all must meet there."""
        assert self.ranks
        while self.waiting or self.names:
            if not self.names:
                ahead = min(self.failed_rounds, 1 + int(1 / max(self.step_seconds, 1e-6)))
                offer = " ".join([str(self.steps + ahead), *self.waiting])
                target, *self.names = self.ranks.first(f"{self.round}-step", offer).split()
                self.target = int(target)
                self.ranks.add(f"{self.round}-known", 1)
            if self.target > self.steps:
                return False
            key = str(self.round)
            verdict = self.ranks.meet(key, self.patience) if self.target == self.steps else self.ranks.miss(key)
            self.round += 1
            if verdict == YES:
                self.heard.update(dict.fromkeys(self.names, 0.0))
                self.waiting, self.failed_rounds = [name for name in self.waiting if name not in self.names], 0
                self.tell("saving", names=self.names)
                return True
            self.names, self.failed_rounds = [], self.failed_rounds + 1
        return False


_listener = _Listener()
os.register_at_fork(after_in_child=lambda: vars(_listener).update(vars(_Listener())))


def _step_aside(error: Exception) -> None:
    _listener.is_broken, _listener.names = True, []
    _listener.tell("left")
    if _listener.has_trainer or plain_loop.has_opted_in:
        print(f"{PREFIX}this rank can no longer be asked to save: {error!r}", file=sys.stderr)


def listen() -> None:
    """Says that a trainer's hook calls `is_due` from now on, so that the optimizers' steps do not."""
    if not _listener.has_trainer:
        _listener.steps, _listener.names = 0, []
    _listener.has_trainer, _listener.ranks, _listener.look_at, _listener.stepped_at = True, None, 0.0, monotonic()


def announce() -> None:
    """Says that a plain loop listens, if it has taken a step."""
    if _listener.ranks and not _listener.is_announced:
        _listener.announce()


def has_trainer() -> bool:
    return _listener.has_trainer


def is_due() -> bool:
    """Tells whether to save now. All ranks get a yes at the same call."""
    if _listener.is_broken or not channel.FOLDER:
        return False
    try:
        if _listener.names and _listener.target <= _listener.steps:  # the last yes was never answered
            _listener.names = []
        return _listener.step()
    except Exception as error:
        _step_aside(error)
        return False


def is_for_stop() -> bool:
    return STOP in _listener.names


def any_rank(flag: bool) -> bool:
    """Tells every rank whether the flag is set on any, or one is missing. All call it, between a yes and its answer."""
    _listener.meetings += 1
    try:
        assert _listener.ranks
        return _listener.ranks.meet(f"save{_listener.meetings}", lambda: LONGEST_SAVE_SECONDS, says_yes=flag) != NO
    except Exception as error:
        _step_aside(error)
        return True


def have_all_come(*, has_saved: bool) -> bool:
    """Tells whether all ranks get here within moments, and one has saved. Ranks that never call this are not harmed."""
    try:
        assert _listener.ranks
        return _listener.ranks.meet(f"early{_listener.round}", lambda: 2, says_yes=has_saved) == YES
    except Exception as error:
        _step_aside(error)
        return False


@contextmanager
def _noticing_sigterm() -> Iterator[list[int]]:
    """Lets a script that handles SIGTERM go on to act on it."""
    arrived: list[int] = []
    if is_for_stop():
        shield.lower()
    handler: Any = signal.getsignal(signal.SIGTERM)
    if not (callable(handler) and is_for_stop() and threading.current_thread() is threading.main_thread()):
        yield arrived
        return

    def notice(number: int, frame: Any) -> None:
        arrived.append(number)
        handler(number, frame)

    signal.signal(signal.SIGTERM, notice)
    try:
        yield arrived
    finally:
        if signal.getsignal(signal.SIGTERM) is notice:
            signal.signal(signal.SIGTERM, handler)


def _close(path: str, step: int | None, problem: str, other_seconds: float = 0) -> None:
    # An error in the script's own handler is the script's, so this is not `harmless`.
    with _noticing_sigterm() as arrived:
        if any_rank(bool(problem)):
            problem = problem or "another rank did not save"
        seconds = max(0.001, monotonic() - _listener.due_at - other_seconds)
        _listener.tell("answer", names=_listener.names, path=path, step=step, seconds=seconds, problem=problem)
        # A step that is taken now would have to be taken again.
        until = monotonic() + _HOLD_SECONDS * (is_for_stop() and not problem)
        while not arrived and monotonic() < until:
            sleep(0.05)
    _listener.names, _listener.stepped_at = [], monotonic()


def answer(path: str, step: int | None, *, is_a_step_late: bool = False) -> None:
    """Says that this rank has saved. Before a stop, it returns only once SIGTERM has come."""
    with suppress(OSError):
        path = path and os.path.abspath(path)
    _close(path, step, "", _listener.step_seconds * is_a_step_late)


def decline(reason: str) -> None:
    _close("", None, reason or "the save failed")


def answer_ahead(step: int | None) -> None:
    """Says that the save is done, though the ranks will be held only at their next step."""
    _listener.tell("saved", names=_listener.names, path="", step=step, seconds=0, problem="")


def put_off() -> None:
    """Says that the save has not begun after all, though it still may."""
    _listener.tell("waiting", names=_listener.names)


@harmless
def note_save(seconds: float) -> None:
    """Reports how long one of the script's own saves has taken."""
    _listener.stepped_at += seconds if _listener.stepped_at else 0
    _listener.tell("took", seconds=seconds)
