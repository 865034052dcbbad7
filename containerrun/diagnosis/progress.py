"""Reads from the ranks' logs and reports how far a stage has come."""

import json
import math
import re
import time
from typing import Any, NamedTuple

import msgspec

from containerrun.config import objective
from containerrun.diagnosis.activity import StageActivity
from containerrun.log import passed_over
from containerrun.logs.divergence import Divergence
from containerrun.logs.files import Follower
from containerrun.logs.lines import ProgressParser, Reading
from containerrun.logs.metrics import MetricsReader, capped
from containerrun.logs.readings import Counted, Known, Readings
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.model import trainer_of
from containerrun.record.history import History
from containerrun.record.layout import RunDir, size_of, text_of, write_whole
from containerrun.secrets import hiding

Snapshot = dict[str, Any]
EPOCH = re.compile(rb"""(?i)\bepoch["']?[ :=\[]{0,3}(\d{1,9})""")
_READER_BYTES = 1 << 15
WORTH_STORING_BYTES = 1 << 18
"""Less of a log than this is read in no time."""
_PATIENCE_SECONDS = 600
# A log whose only losses are NaN, and that then stays silent for so long, counts as ended.
_SILENT_START_SECONDS = 15
# A stage seems to train if it prints so many lines with a figure that is no time, size or version.
_FIGURES_OF_TRAINING = 10
_FIGURE = re.compile(rb"(?<![\w.])(?<!\d:)(?:\d+\.\d+(?:e-?\d+)?|nan)(?![\w.%]| ?[kMG]i?B)", re.IGNORECASE)


class _Log(NamedTuple):
    readings: Readings
    divergence: Divergence


def parser_for(run: RunDir, stage: str, wanted: str = "") -> ProgressParser:
    """Make a parser that also reads the metric `wanted` by its name, or else the run's objective."""
    own = objective.parse(run.plan.config.objective)
    settings = run.plan.stage(stage)
    binding = Binding(run.plan, settings, Facts())
    words = binding.trainer_argv(binding.scope(), 0, 0)
    return ProgressParser(
        settings.progress_regex, trainer_of(settings).line_reader(words), wanted or own.name * (not own.is_loss)
    )


def readings_of(run: RunDir, stage: str, attempt: int, rank: int, start: int, known: Known | None = None) -> Readings:
    """Follow a rank's log from `start`, and its reports from the beginning, or from as far as they are `known`."""
    log, reports = Follower(run.rank_log(stage, rank), start), run.reports(attempt, stage, rank)
    is_exact = trainer_of(run.plan.stage(stage)).finds_checkpoints
    return Readings(parser_for(run, stage), log, reports, known or Known(), log_is_exact=is_exact)


class Tracker:
    """Follows a stage's logs from the given offsets. Progress is the lowest rank's that gives a loss, or else a step.

    A tracker that `skips` reads only the end of the attempt's reports.
    """

    def __init__(
        self,
        run: RunDir,
        stage: str,
        attempt: int,
        offsets: dict[int, int],
        earlier: Snapshot | None = None,
        *,
        skips: bool = False,
    ) -> None:
        self.values: Snapshot = dict(earlier) if earlier and earlier["stage"] == stage else {}
        self._attempt, self._logs = attempt, dict[int, _Log]()
        read_in, stored = self.values.pop("reports", (0, {}))
        for rank, offset in sorted(offsets.items()):
            is_lead = rank == self.values.get("rank", min(offsets))
            known = msgspec.convert(stored, Known) if is_lead and read_in == attempt else Known()
            if skips or (self.values and read_in == attempt and not is_lead):
                known.offset = max(known.offset, size_of(run.reports(attempt, stage, rank)) - _READER_BYTES)
            self._logs[rank] = _Log(readings_of(run, stage, attempt, rank, offset, known), Divergence())
        self._settings, parser = run.plan.stage(stage), parser_for(run, stage)
        self._is_own_only, self._wanted = parser.is_own_only, parser.wanted
        self._subject = f"stage {stage}" if run.plan.pipeline else "the run"
        self.advanced = False
        """Whether a step has been taken since the offsets."""
        self.log_epoch = 0
        """The last that the log has named, if it names any."""
        self.lowest_step: int | None = None
        """The lowest step above 0 that has been trained since the offsets."""
        self._earlier_total = self.values.get("total") if "loss" in self.values else None
        # A new attempt may have a new total, so only a loss of this attempt shows which bar is the training's.
        self._has_loss = "loss" in self.values and self.values["offset"] > offsets.get(self.values["rank"], 0)
        self._step: int | None = None
        self._stride = self._unread_figures = 0
        self._first_step: tuple[float, int, int | None] | None = None
        self._has_ended = self._told_of_blindness = False
        self.activity = StageActivity(offsets)

    def look(self, *, final: bool = False, seconds: float = math.inf) -> bool:
        """Read what is new, for at most so long. Returns whether there was anything. `final`: the logs have ended."""
        grew, deadline, self._has_ended = False, time.monotonic() + seconds, final
        self.activity.tick(time.monotonic())
        for rank, log in self._logs.items():
            while True:
                self._read(rank, log, log.readings.read(final=final, skims=True))
                if not log.readings.is_behind:
                    break
                grew = True
                if time.monotonic() > deadline:
                    self._has_ended = False
                    break
        return grew

    def _precedence(self, rank: int) -> tuple[bool, int]:
        return rank in self._logs and self._logs[rank].readings.only_counts, rank

    def _read(self, rank: int, log: _Log, readings: list[Reading]) -> None:
        source, lines = log.readings, log.readings.new_lines
        leads = self._precedence(rank) <= self._precedence(self.values.get("rank", rank))
        for reading in readings:
            if leads:
                self._take(rank, reading)
            log.divergence.add(reading, self._step if reading.step is None else reading.step)
        if readings and (epochs := EPOCH.findall(lines[-4096:])):
            self.log_epoch = int(epochs[-1])
        self.advanced |= source.has_stepped
        if source.has_printed or source.has_stepped:  # not a scalar, which a thread may send for ever
            self.activity.note_output(rank)
        if readings or source.has_stepped:
            step = (self._step or 0) if self.advanced else None
            self.activity.note_progress(rank, step, is_counted=source.has_stepped)
        if self._unread_figures < _FIGURES_OF_TRAINING:
            self._unread_figures += sum(bool(_FIGURE.search(line)) for line in lines[-4096:].splitlines())

    def _take(self, rank: int, reading: Reading) -> None:
        values, (step, total, loss, val_loss, rate, metrics) = self.values, reading
        is_counted = isinstance(reading, Counted)
        if isinstance(reading, Counted) and not reading.is_count:
            step = None  # it only says where on their curves the values belong
        if self._has_loss and not is_counted and reading.is_aside(values.get("total")):
            return
        if is_counted or (step is not None and loss is not None and not self._is_own_only):
            values.pop("total", None)  # it may be an earlier bar's, such as a download's
        given = ("step", step), ("total", total), ("loss", loss), ("val_loss", val_loss), ("tokens_per_second", rate)
        values.update(pair for pair in given if pair[1] is not None)
        values["stage"], values["rank"] = self._settings.name, rank
        if val_loss is not None:
            values.setdefault("initial_val_loss", val_loss)
        if metrics:
            values["metrics"] = capped(values.get("metrics", {}) | metrics, self._wanted)
            if self._wanted and not values.get("step") and "loss" not in values:  # of the model that it started from
                values.setdefault("initial_metrics", {k: v for k, v in metrics.items() if math.isfinite(v)})
        if step is not None and step != self._step:
            if reading.is_training and step < (self._step or 0):  # a count that starts again is timed afresh
                self._first_step = None
            self._stride, self._step = max(0, step - (step if self._step is None else self._step)), step
        self._has_loss |= loss is not None
        # Until it shows a loss, a bar that is not the last attempt's may be counting anything.
        is_sure = is_counted or self._has_loss or total is None or self._earlier_total in (None, total)
        if reading.is_training and is_sure and (self._step or loss is not None):
            self.advanced = True
            if self._step:
                self.lowest_step = min(self._step, self.lowest_step or self._step)

    @property
    def is_counted(self) -> bool:
        """Tell whether the step is the count of an optimizer's, and not one that the script has named."""
        return bool((log := self._logs.get(self.values.get("rank", -1))) and log.readings.is_counted)

    @property
    def has_callback(self) -> bool:
        """Tell whether a callback follows the trainer, such as Hugging Face's or Lightning's."""
        return any(log.readings.known.has_callback for log in self._logs.values())

    @property
    def has_ended(self) -> bool:
        return self._has_ended

    @property
    def diverged(self) -> tuple[int, Reading] | None:
        """Find the rank that has diverged, and the first of its bad readings."""
        judges = {rank: log.divergence for rank, log in self._logs.items()}
        ended = self._has_ended
        if self._was_never_healthy() and self.activity.silent_seconds > _SILENT_START_SECONDS:
            ended = True
        good_step = max((judge.good_step for judge in judges.values()), default=-1)
        for rank, judge in judges.items():
            only_reports_skips = not judge.has_been_finite and good_step > judge.bad_step >= 0
            if (reading := judge.verdict(ended=ended)) and not only_reports_skips:
                return rank, reading
        return None

    def _was_never_healthy(self) -> bool:
        """Tell whether an unknown program has printed nothing finite so far."""
        is_known = trainer_of(self._settings).finds_checkpoints or "offset" in self.values
        return not is_known and not any(log.divergence.has_been_finite for log in self._logs.values())

    def _blindness_warning(self) -> list[str]:
        stage = self._settings
        if self._told_of_blindness or not stage.fail_on_nan or self.values.keys() & {"loss", "val_loss"}:
            return []
        says_it_trains = trainer_of(stage).finds_checkpoints or "loss>" in stage.progress_regex
        if not says_it_trains and (stage.background or self._unread_figures < _FIGURES_OF_TRAINING):
            return []
        self._told_of_blindness = True
        return [
            f"fail_on_nan has read no loss from {self._subject}, so it cannot see it diverge. Have the script print "
            "lines such as `step 10 loss 2.5`, give progress_regex a group named loss, or set fail_on_nan = false."
        ]

    def live_warnings(self) -> list[str]:
        """List what the user should be told while the stage runs. Each is given once."""
        return self._blindness_warning() if self.activity.now > _PATIENCE_SECONDS else []

    def closing_warnings(self) -> list[str]:
        """List what the user should be told once the stage's ranks have all exited 0."""
        return self._blindness_warning()

    @property
    def log_step(self) -> int | None:
        """The step that has been reached since the offsets."""
        return self._step if self.advanced else None

    @property
    def stride(self) -> int:
        """The steps between the last two lines."""
        return self._stride

    def _time_steps(self) -> None:
        """Time the steps from this attempt's first above 0: a resumed bar is drawn at 0, and then jumps."""
        if not (step := self.log_step):
            return
        now, total, first = time.monotonic(), self.values.get("total"), self._first_step
        if not first or step < first[1] or total != first[2]:
            self._first_step = now, step, total
        elif step > first[1]:
            self.values["seconds_per_step"] = (now - first[0]) / (step - first[1])

    def snapshot(self) -> Snapshot | None:
        if not self.values:
            return None
        self._time_steps()
        log = self._logs.get(self.values["rank"])
        found = {k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in self.values.items()}
        latest = found.pop("metrics", None) or {}
        if metrics := {name: value for name, value in latest.items() if math.isfinite(value)}:
            found["metrics"] = metrics
        if log and log.readings.known.offset:
            found["reports"] = [self._attempt, msgspec.json.decode(msgspec.json.encode(log.readings.known))]
        return found | {"offset": log.readings.log.offset if log else 0}


def metrics_reader(run: RunDir, stage: str, attempt: int, rank: int, start: int) -> MetricsReader:
    """Make a reader of that attempt's part of the rank's log, which goes on from the metrics that were kept."""
    stored = text_of(run.metrics(stage, attempt, rank))
    return MetricsReader(attempt, readings_of(run, stage, attempt, rank, start), stored)


def kept_losses(run: RunDir, history: History, stage: str, rank: int, most: int) -> list[float]:
    """Return up to so many evenly spaced training losses of a running stage's attempt."""
    reader = metrics_reader(run, stage, history.attempt, rank, history.stages[stage].offsets.get(rank, 0))
    reader.read(seconds=0)
    points = reader.finish(final=False).train.series.points()
    return [point.mean for point in points[:: max(1, math.ceil(len(points) / most))]]


def store_metrics(run: RunDir, stage: str, attempt: int, rank: int, reader: MetricsReader) -> None:
    """Store the metrics that have been read. Where that fails, the log is read again."""
    if all(hiding.clean(name) == name for name in reader.names):
        with passed_over(OSError):
            write_whole(run.metrics(stage, attempt, rank), reader.stored())


class MetricsKeeper:
    """Keeps a running stage's metrics as they arrive, from the log that gives its progress.

    A tracker skims a flood of lines so as not to fall behind. This reads every one, and may fall behind.
    """

    def __init__(self, run: RunDir, stage: str, attempt: int) -> None:
        self._run, self._stage, self._attempt = run, stage, attempt
        self._reader: MetricsReader | None = None
        self._rank = self._unstored = 0

    def look(self, tracker: Tracker, offsets: dict[int, int], seconds: float = 0.1) -> None:
        """Read on for at most so long. `offsets` are where the attempt's part of each log starts."""
        if (rank := tracker.values.get("rank", min(offsets, default=None))) not in offsets:
            return
        if not self._reader or rank != self._rank:
            self._rank, self._reader = rank, metrics_reader(self._run, self._stage, self._attempt, rank, offsets[rank])
        with passed_over(OSError):
            self._unstored += self._reader.read(seconds=seconds)
        self._store(WORTH_STORING_BYTES)

    def finish(self, tracker: Tracker, offsets: dict[int, int], *, succeeded: bool) -> None:
        """Read and store the rest. A stop or a retry is not kept waiting: the first command that needs it reads it."""
        self.look(tracker, offsets, 60 if succeeded else 0.5)
        self._store(1)

    def _store(self, least_bytes: int) -> None:
        if self._reader and self._unstored >= least_bytes:
            store_metrics(self._run, self._stage, self._attempt, self._rank, self._reader)
            self._unstored = 0


def _place(snapshot: Snapshot) -> tuple[int, int, int]:
    attempt, known = snapshot.get("reports", (0, {}))
    return snapshot["offset"], attempt, known.get("offset", 0)


def saved_progress(run: RunDir, history: History) -> Snapshot | None:
    """Return the latest stored progress: the driver's file, or the end of an attempt if that is later."""
    ended = history.progress
    try:
        saved = dict(json.loads(text_of(run.progress)))
    except (ValueError, TypeError):
        return ended
    return ended if ended and ended["stage"] == saved["stage"] and _place(ended) >= _place(saved) else saved


def current_progress(run: RunDir, history: History) -> Snapshot | None:
    """Bring the driver's last snapshot up to date from the end of the log, so that it holds without a driver."""
    if history.outcome or history.stage is None:
        return history.progress
    stage, saved = history.stage, saved_progress(run, history)
    if stage not in history.active:
        return history.progress
    offsets = history.stages[stage].offsets
    mine = saved if saved and saved["stage"] == stage else {}
    if (rank := mine.get("rank", min(offsets, default=None))) is None:
        return None
    start = max(offsets.get(rank, 0), size_of(run.rank_log(stage, rank)) - _READER_BYTES)
    if mine and mine["offset"] > offsets.get(rank, 0):
        mine = mine | {"offset": max(mine["offset"], start + 1)}  # it is of this attempt, however far behind
    tracker = Tracker(run, stage, history.attempt, {rank: start}, mine, skips=True)
    tracker.look(seconds=0)
    return tracker.snapshot()
