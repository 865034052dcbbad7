"""Tells what a run left behind from code or data that someone changed while it was running."""

import os
import re
from functools import cached_property

from containerrun.code.listing import is_code
from containerrun.plan.bind import Binding
from containerrun.record import events
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, text_of
from containerrun.trainers.in_rank import written
from containerrun.trainers.in_rank.model_files import looks_like_model

_LIBRARY_FOLDER = re.compile(r"(^|/)(wandb|mlruns|lightning_logs|multirun|\.hydra|\.cache)/")
_OUTPUT_FOLDER = re.compile(r"(^|/)(out(puts?)?|logs?|results?|checkpoints?|ckpts?|cache)([-_]\w+)?/")
_OUTPUT_FILE = re.compile(r"(^|/)(results?|metrics|log|cached?|history)([-_.][^/]*)?$|\.(cache|lock)$|tfevents")
_PROGRAM = re.compile(r"(?<!_version)\.(py|sh|bash|c|cc|cpp|cu|cuh|h|hpp|rs|jl|lua|R)$")
_TICK_SECONDS = 0.01  # a file's time comes from a coarser clock than an event's
Span = tuple[float, float]


def is_named_as_output(name: str, *, models: bool = True) -> bool:
    if _LIBRARY_FOLDER.search(name) or (_OUTPUT_FOLDER.search(name) and not _PROGRAM.search(name)):
        return True
    return not is_code(name) and bool(_OUTPUT_FILE.search(name) or (models and looks_like_model(name)))


def changed_at(path: str) -> float:
    """Return a file's ctime, which unlike its mtime nobody can set, or its folder's if it is gone."""
    while path != "/" and not os.path.exists(path):
        path = os.path.dirname(path)
    try:
        return os.stat(path).st_ctime
    except OSError:
        return float("inf")


def _is_in(moment: float, spans: list[Span]) -> bool:
    slack = 1 if moment.is_integer() else _TICK_SECONDS  # some file systems keep whole seconds
    return any(start - slack < moment <= end for start, end in spans)


class Traces:
    """When a run's ranks and hooks ran, and what its Python ranks were seen to write."""

    def __init__(self, run: RunDir) -> None:
        self._run, history = run, read_history(run)
        self._attempts: list[Span] = []
        self._hooks: list[Span] = []
        for started, later in history.attempts:
            end = next((event for event in later if isinstance(event, events.AttemptEnded | events.RunEnded)), None)
            until = events.seconds_of(getattr(end, "at", None) or end.time) + 0.001 if end else run.last_written()
            self._attempts.append((events.seconds_of(started.time), until))
        for event, after in zip(history.events, history.events[1:], strict=False):
            if isinstance(event, events.HookStarted) and isinstance(after, events.HookEnded):
                self._hooks.append((events.seconds_of(event.time), events.seconds_of(after.time) + 0.001))

    def in_attempt(self, moment: float) -> bool:
        return _is_in(moment, self._attempts)

    def in_hook(self, moment: float) -> bool:
        return _is_in(moment, self._hooks)

    @cached_property
    def _written(self) -> set[str]:
        return set(text_of(self._run.path / written.LIST).split("\0"))

    @cached_property
    def _bindings(self) -> list[Binding]:
        plan = self._run.plan
        return [Binding(plan, stage, self._run.facts(1, stage.name)) for stage in plan.all_stages]

    def was_seen(self, path: str) -> bool:
        real = os.path.realpath(path)
        return not self._written.isdisjoint({real, *(binding.view.inside(real) for binding in self._bindings)})

    def wrote(self, path: str, *, is_likely: bool) -> bool:
        """Say whether the run wrote a file in the workspace, as only a hook or a rank without a snapshot can.

        `is_likely` stands in for having seen it. A program is never a run's output.
        """
        moment = changed_at(path)
        if _PROGRAM.search(path) and not (is_likely and _LIBRARY_FOLDER.search(path)):
            return False
        if self.in_hook(moment):
            return not is_code(path) or is_likely
        is_in_place = not self._run.plan.config.snapshot
        return is_in_place and self.in_attempt(moment) and (is_likely or self.was_seen(path))
