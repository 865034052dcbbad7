"""How far a stage has come, from its ranks' logs."""

import json
import math
import time
from typing import Any

from containerrun.plan.bind import Binding, Facts
from containerrun.plan.model import trainer_of
from containerrun.record.history import History
from containerrun.record.layout import RunDir, size_of, text_of
from containerrun.record.logs import Follower
from containerrun.trainers.lines import ProgressParser, Reading

Snapshot = dict[str, Any]
_READER_BYTES = 1 << 15


def progress_lines(follower: Follower, data: bytes, *, final: bool) -> bytes:
    """The whole lines so far, given what the follower has just read. `final`: the log will not grow."""
    # tqdm ends a line only when it draws the next, but the `]` shows that it is whole.
    bar_is_whole = data.rstrip(b" ").endswith(b"]") and b"\r" in data[data.rfind(b"\n") + 1 :]
    return follower.whole_lines(data, final=bar_is_whole or (final and not data), ends=b"\r\n")


def parser_for(run: RunDir, stage: str) -> ProgressParser:
    settings = run.plan.stage(stage)
    binding = Binding(run.plan, settings, Facts())
    words = binding.trainer_argv(binding.scope(), 0, 0)
    return ProgressParser(settings.progress_regex, trainer_of(settings).line_reader(words))


class Tracker:
    """Follows a stage's logs from the given offsets. Progress is the lowest rank's that prints any."""

    def __init__(self, run: RunDir, stage: str, offsets: dict[int, int], earlier: Snapshot | None = None) -> None:
        self._parser = parser_for(run, stage)
        self._followers = {
            rank: Follower(run.rank_log(stage, rank), offset) for rank, offset in sorted(offsets.items())
        }
        self._stage = stage
        self.values: Snapshot = dict(earlier) if earlier and earlier["stage"] == stage else {}
        self.advanced = False
        """Whether a step has been printed since the offsets."""
        self.lowest_step: int | None = None
        """The lowest step above 0 that has been trained since the offsets."""
        self.diverged: tuple[int, Reading] | None = None
        self._first_step: tuple[float, int] | None = None

    def look(self, *, final: bool = False, seconds: float = math.inf) -> bool:
        """Read what is new, for at most so long. Returns whether there was anything."""
        grew, deadline = False, time.monotonic() + seconds
        for rank, follower in self._followers.items():
            while True:
                data = follower.read()
                grew |= bool(data)
                lines = progress_lines(follower, data, final=final)
                for reading in self._parser.skim(lines) if lines else ():
                    self._take(rank, reading)
                if not data or time.monotonic() > deadline:
                    break
        return grew

    def _take(self, rank: int, reading: Reading) -> None:
        if reading.diverged and not self.diverged:
            self.diverged = rank, reading
        if rank > self.values.get("rank", rank):
            return
        if "loss" in self.values and reading.is_aside(self.values.get("total")):
            return
        if reading.step is not None and reading.loss is not None and not self._parser.is_own_only:
            self.values.pop("total", None)  # it may be an earlier bar's, such as a download's
        self.values |= {name: value for name, value in reading._asdict().items() if value is not None}
        self.values |= {"stage": self._stage, "rank": rank}
        if reading.val_loss is not None:
            self.values.setdefault("initial_val_loss", reading.val_loss)
        self.advanced |= reading.is_training
        if reading.is_training and reading.step:
            self.lowest_step = min(reading.step, self.lowest_step or reading.step)

    def closing_warnings(self) -> list[str]:
        """What the user should be told once the stage's ranks have all exited 0."""
        return []

    @property
    def log_step(self) -> int | None:
        """The step that has been reached since the offsets."""
        return self.values.get("step") if self.advanced else None

    def snapshot(self) -> Snapshot | None:
        if not self.values:
            return None
        if self.advanced and "step" in self.values:
            now, step = time.monotonic(), self.values["step"]
            if not self._first_step or step < self._first_step[1]:
                self._first_step = now, step
            elif step > self._first_step[1]:
                self.values["seconds_per_step"] = (now - self._first_step[0]) / (step - self._first_step[1])
        follower = self._followers.get(self.values["rank"])
        finite = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in self.values.items()}
        return finite | {"offset": follower.offset if follower else 0}


def stage_offsets(history: History, stage: str) -> dict[int, int]:
    """Where each rank's log stood when the stage last started."""
    return {int(rank): offset for rank, offset in history.stages[stage]["offsets"].items()}


def saved_progress(run: RunDir, history: History) -> Snapshot | None:
    """The driver's file is saved only now and then, so the end of an attempt may be later."""
    ended = history.progress
    try:
        saved = dict(json.loads(text_of(run.progress)))
    except (ValueError, TypeError):
        return ended
    return ended if ended and ended["stage"] == saved["stage"] and ended["offset"] >= saved["offset"] else saved


def current_progress(run: RunDir, history: History) -> Snapshot | None:
    """The driver's last snapshot, brought up to date from the end of the log, so that it holds without a driver."""
    if history.outcome or history.stage is None:
        return history.progress
    stage, saved = history.stage, saved_progress(run, history)
    if stage not in history.active:
        return history.progress
    offsets = stage_offsets(history, stage)
    mine = saved if saved and saved["stage"] == stage else {}
    if (rank := mine.get("rank", min(offsets, default=None))) is None:
        return None
    start = max(offsets.get(rank, 0), size_of(run.rank_log(stage, rank)) - _READER_BYTES)
    tracker = Tracker(run, stage, {rank: start}, mine)
    tracker.look(seconds=0)
    return tracker.snapshot()
