"""Makes one series of readings from a rank's log and what its hooks report, in the order in which they happened.

The step comes from the first of these that the rank has:

1. lines of a known format: those of `progress_regex`, or of a trainer such as nanoGPT;
2. a trainer's callback;
3. the count of its optimizer's steps. Lines that keep pace with that give it their total, and where it began;
4. any other lines, or else the step that comes with its scalars.
"""

import math
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from msgspec import Struct

from containerrun.config.objective import words_of
from containerrun.logs.files import Follower, progress_lines
from containerrun.logs.lines import ProgressParser, Reading
from containerrun.logs.reports import Message, message_in
from containerrun.secrets import hiding
from containerrun.text import printable

_BLOCK_BYTES = 1 << 18
_STEPS_OF_PROOF = 10
_GONE_SECONDS = 30
_VALIDATION = {"val", "valid", "validation", "eval", "evaluation", "dev"}
_TRAINING = {"train", "training", "trainer", "step", "batch", "iter", "epoch", "total", "avg", "mean", "global", "lm"}
_TRAINING |= {"losses", "metrics", "charts", "optim", "data"}
_USUAL_NAMES = {("learning", "rate"): "lr", ("lr",): "lr", ("grad", "norm"): "grad_norm"}


class Counted(Reading):
    """A reading whose step and total hold over all epochs. One with no values says how far training has come."""

    __slots__ = ()

    @property
    def is_count(self) -> bool:
        return not any(value is not None for value in self[2:])


@lru_cache(maxsize=1024)
def _meaning(tag: str) -> str:
    """Return `loss` or `val_loss` for a scalar that is one, else its name as a metric, or nothing for a counter."""
    words = re.findall(r"[a-z0-9]+", tag.lower())
    rest = tuple(word for word in words if word not in _TRAINING)
    if "loss" in rest and {*rest} - {"loss"} <= _VALIDATION:
        return "val_loss" if {*rest} & _VALIDATION else "loss"
    if (not rest and {*words} & {"step", "iter", "epoch"}) or tag == "hp_metric":
        return ""
    return _USUAL_NAMES.get(rest) or hiding.clean(printable(tag[:80]))


class Known(Struct, omit_defaults=True):
    """What has been learned of a rank so far. It is stored, so that another reader can go on from there."""

    offset: int = 0
    """In the file of reports."""
    at: int = 0
    has_callback: bool = False
    pid: int = 0
    rank: int = 0
    """With `pid`, the process whose count is followed. A user's own launcher starts several that share the file."""
    heard_at: float = 0
    count: int | None = None
    stride: int = 1
    shift: int = 0
    """What the script's own numbers are ahead of the count."""
    agrees: bool = False
    total: int | None = None
    line: tuple[int, int | None, bool] | None = None
    """The last line since the last count: its step, its total, and whether it had a loss."""
    trial: tuple[int, int, int] | None = None
    """The step from which lines have kept pace at some other shift, and the least and the most that this can be."""
    printed: set[str] = set()
    """Which of `step`, `loss` and `val_loss` the log has given."""
    tags: dict[str, str] = {}
    """The scalar that stands for `loss`, and for `val_loss`."""
    given_step: int | None = None
    sends_objective: bool = False


class Readings:
    """Follows one rank in one attempt. `log_is_exact`: its lines have a known format."""

    def __init__(
        self, parser: ProgressParser, log: Follower, reports: Path, known: Known, *, log_is_exact: bool = False
    ) -> None:
        self.parser, self.log, self._known = parser, log, known
        self._reports = Follower(reports, known.offset)
        self._log_is_exact, self._has_own_step = log_is_exact or parser.is_own_only, parser.is_own_only
        self._lines, self._messages = b"", deque[bytes]()
        self._has_more_lines = self._has_more_messages = False
        self.new_lines, self.new_bytes = b"", 0
        """What the last `read` took from the log, and how much from both files."""
        self.has_printed = self.has_stepped = False
        """Whether the last `read` found output, and a step of an optimizer."""

    @property
    def known(self) -> Known:
        self._known.offset = self._reports.line_start - sum(len(line) + 1 for line in self._messages)
        return self._known

    def go_on_from(self, log_offset: int, known: Known) -> None:
        """Begin where an earlier reader had got to."""
        self.log.offset, self._reports.offset, self._known = log_offset, known.offset, known

    @property
    def log_offset(self) -> int:
        """Where the lines begin that have yet to be read."""
        return self.log.line_start - len(self._lines)

    @property
    def is_behind(self) -> bool:
        return bool(self.new_bytes or self._lines or self._messages)

    @property
    def is_counted(self) -> bool:
        return self._known.count is not None and not (self._log_is_exact or self._known.has_callback)

    @property
    def only_counts(self) -> bool:
        """Whether it has steps and no loss, as all ranks but one commonly do."""
        return self.is_counted and not (self._known.tags or self._known.printed - {"step"})

    def _fill(self, end: float, final: bool) -> None:
        self.new_lines, self.new_bytes, self.has_printed, self.has_stepped = b"", 0, False, False
        if not self._lines:
            data = self.log.read(int(max(0, min(_BLOCK_BYTES, end - self.log.offset))))
            self._lines = self.new_lines = progress_lines(self.log, data, final=final)
            self.new_bytes, self.has_printed, self._has_more_lines = len(data), bool(data), len(data) == _BLOCK_BYTES
        if not self._messages:
            data = self._reports.read(_BLOCK_BYTES)
            self._messages.extend(self._reports.whole_lines(data).split(b"\n")[:-1])
            self.new_bytes, self._has_more_messages = self.new_bytes + len(data), len(data) == _BLOCK_BYTES

    def read(self, end: float = math.inf, *, final: bool = False, skims: bool = False) -> list[Reading]:
        """Read a block of each file, and of the log no further than `end`. `final`: the log will not grow."""
        self._fill(end, final)
        lines, start, done, readings = self._lines, self.log_offset, 0, list[Reading]()
        while self._messages:
            if message := message_in(self._messages[0]):
                if (before := message["at"] - start) > len(lines) and self._has_more_lines:
                    break
                cut = max(done, *(lines.rfind(ending, done, max(0, before)) + 1 for ending in (b"\n", b"\r")))
                readings += self._without_repeated([*self._from_lines(lines[done:cut], start + cut, skims)], message)
                with suppress(LookupError, TypeError, ValueError, AttributeError):  # a script can write there too
                    readings += map(self._note_objective, self._from_message(message))
                done, self._known.at = cut, message["at"]
            self._messages.popleft()
        if self._messages or not self._has_more_messages:
            readings += self._from_lines(lines[done:], start + len(lines), skims)
            done = len(lines)
        self._lines = lines[done:]
        return readings

    def _without_repeated(self, printed: list[Reading], message: Message) -> list[Reading]:
        """Leave out the metrics that a trainer prints just before its hook sends them. Only the hook has their step."""
        values = message.get("values")
        if not (printed and message["kind"] == "progress" and isinstance(values, dict)) or self.parser.regex:
            return printed
        sent = [words_of(name) for name in values if not self._has_own_step]
        kept = [{name: x for name, x in (one.metrics or {}).items() if words_of(name) not in sent} for one in printed]
        return [one._replace(metrics=metrics or None) for one, metrics in zip(printed, kept, strict=True)]

    def _note_objective(self, sent: Reading) -> Reading:
        """Give the objective its own spelling, so that what was printed and what is sent are one curve."""
        wanted, metrics = self.parser.wanted, sent.metrics or {}
        if name := wanted and next((name for name in metrics if words_of(name) == words_of(wanted)), ""):
            self._known.sends_objective = True
            metrics.setdefault(wanted, metrics.pop(name))
        return sent

    def _from_lines(self, lines: bytes, end: int, skims: bool) -> Iterator[Reading]:
        known, parser = self._known, self.parser
        parser.is_own_only = self._has_own_step or known.has_callback
        if known.sends_objective:
            parser.named = None
        if not lines or (known.has_callback and not (parser.regex or parser.named)):
            return
        is_counted, is_late = self.is_counted, end <= known.at  # another host's files do not arrive together
        for reading in parser.skim(lines) if skims else parser.read_all(lines):
            if reading.loss is not None:
                known.printed.add("loss")
                if reading.step is not None:
                    known.printed.add("step")
            if reading.val_loss is not None:
                known.printed.add("val_loss")
            if not is_counted:
                yield reading
                continue
            if reading.step is not None and reading.is_training and not is_late:
                known.line = reading.step, reading.total, reading.loss is not None
            if not (counted := self._at_count(self._without_sent(reading))).is_count:
                yield counted

    def _without_sent(self, reading: Reading) -> Reading:
        """Leave out a printed loss where a scalar has it, unless it shows divergence sooner."""
        if not self._known.tags or self.parser.regex or reading.diverged:
            return reading
        return reading._replace(**dict.fromkeys(self._known.tags))

    def _at_count(self, reading: Reading) -> Counted:
        known = self._known
        step = (known.count or 0) + known.shift
        # A script may count from 0, and the hook does not report each of many quick steps.
        if known.agrees and reading.step is not None and abs(reading.step - step) <= 2 * known.stride:
            step = reading.step
        return Counted(step, known.total, *reading[2:])

    def _from_message(self, message: Message) -> list[Reading]:
        kind = message["kind"]
        self.has_printed |= kind in ("bar", "progress")  # rich draws no bar into a file
        if kind in ("trainer", "progress"):
            self._known.has_callback = True
        if kind == "progress" and not self._has_own_step:
            values = {str(name): float(value) for name, value in (message.get("values") or {}).items()}
            loss, val_loss, total = values.pop("loss", None), values.pop("val_loss", None), message.get("total")
            return [Reading(int(message["step"]), int(total) if total else None, loss, val_loss, None, values or None)]
        if kind == "steps":
            self.has_stepped = True
            return self._from_count(message) if self._follows(message) else []
        return self._from_scalars(message) if kind == "scalars" else []

    def _follows(self, message: Message) -> bool:
        """Follow the lowest rank that shares the file, and once that has ended or is gone, the next to train."""
        known, pid, rank, time = self._known, int(message["pid"]), int(message["rank"]), float(message["time"])
        if pid != known.pid:
            has_ended = not known.heard_at
            is_gone = not has_ended and time - known.heard_at > _GONE_SECONDS
            if known.pid and not (rank < known.rank or is_gone or (has_ended and rank == known.rank)):
                return False
            known.pid, known.rank, known.shift, known.total = pid, rank, 0, None
            known.count, known.line, known.trial, known.agrees = None, None, None, False
        known.heard_at = 0 if message.get("ended") else time
        return True

    def _from_count(self, message: Message) -> list[Reading]:
        known, earlier = self._known, self._known.count
        known.count = count = None if message["step"] is None else int(message["step"])
        if count is None or not self.is_counted:
            return []
        if earlier is not None and count >= earlier:
            known.stride = count - earlier or known.stride
            self._judge_line(earlier, count)
        if known.total and count + known.shift > known.total + 1:
            known.total = None  # it was one epoch's
        return [Counted(count + known.shift, known.total)]

    def _judge_line(self, earlier: int, count: int) -> None:
        """Decide whether the last line, which came between these two counts, counts the optimizer's steps."""
        known = self._known
        if not known.line:
            return
        (step, total, has_loss), known.line = known.line, None
        least, most = step - count - 1, step - earlier + 1
        if not least <= known.shift <= most:
            if not has_loss and total != known.total:  # some other bar
                return
            first, low, high = known.trial or (step, least, most)
            low, high = max(low, least), min(high, most)
            known.trial = (first, low, high) if low <= high else (step, least, most)
            if not (0 < low <= high and step - first >= _STEPS_OF_PROOF):
                known.agrees, known.total = False, None
                return
            known.shift = min(low + 2, high)
        known.agrees, known.trial, known.total = True, None, total or known.total

    def _from_scalars(self, message: Message) -> list[Reading]:
        known, losses, metrics = self._known, dict[str, float](), dict[str, float]()
        log_leads = self._log_is_exact or self.parser.regex or (not self.is_counted and "step" in known.printed)
        for tag, value in message["values"].items():
            name = _meaning(tag)
            if name not in ("loss", "val_loss"):
                metrics |= {name: float(value)} if name else {}
            elif known.has_callback or (log_leads and name in known.printed):
                continue
            elif known.tags.setdefault(name, hiding.clean(tag)) == hiding.clean(tag):
                losses[name] = float(value)
            else:  # such as an epoch's mean, beside each step's
                metrics[hiding.clean(printable(tag[:80]))] = float(value)
        if not (losses or metrics):
            return []
        reading = Reading(None, None, losses.get("loss"), losses.get("val_loss"), None, metrics or None)
        if self.is_counted:
            return [self._at_count(reading)]
        if message["step"] is None or self._log_is_exact or known.has_callback or "step" in known.printed:
            return [reading]
        # One scalar may be sent by the step, and another by the epoch.
        known.given_step = max(int(message["step"]), known.given_step or 0)
        return [reading._replace(step=known.given_step)]
