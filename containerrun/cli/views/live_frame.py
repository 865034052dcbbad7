"""Draws one picture of a run, as lines of rich text. Text is never read as markup."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress

from rich.text import Text

from containerrun.cli.views import step_text
from containerrun.diagnosis.progress import kept_losses, parser_for
from containerrun.gpu import samples
from containerrun.gpu.samples import Sample
from containerrun.logs.files import read_end, read_range, screen_lines
from containerrun.record.journal import Exit, read_journals
from containerrun.record.layout import RunDir, size_of
from containerrun.record.states import State
from containerrun.status.model import Status
from containerrun.text import duration, pace_text, printable, some

_LABEL = 7
_LEVELS = "▁▂▃▄▅▆▇█"
_MARKS = {"running": "●", "starting": "○", "done": "✓", "failed": "✗", "stopped": "■", "unreachable": "?"}
_STYLES = {"running": "green", "succeeded": "green", "done": "cyan", "failed": "bold red", "lost": "bold red"}
_STYLES |= {"starting": "dim", "building": "cyan", "queued": "yellow", "stopped": "yellow", "unreachable": "yellow"}
TO_ASCII = str.maketrans(f"{_LEVELS}●○✓✗■━─·°…", "_.:-=+*#*o+X=#-| ~")
_HOT_CELSIUS = 85
_USUAL_LOG_LINES, _FEWEST_LOG_LINES, _MOST_RANK_LINES = 8, 3, 4

Part = str | Text | tuple[str, str]
_PROBE_BYTES = 1 << 13


def last_cards(run: RunDir, node: int, wanted: list[int]) -> list[Sample]:
    """Read the latest sample of each wanted card. The file may also hold the cards of an earlier attempt."""
    latest = samples.latest(read_end(run.gpu_metrics(node), 1 << 14))
    return [sample for number, sample in latest.items() if number in wanted]


def loss_curve(run: RunDir, stage: str, rank: int, points: int) -> list[float]:
    """Up to so many losses, from evenly spaced places in the log, so the curve covers the whole run."""
    log, parser = run.rank_log(stage, rank), parser_for(run, stage)
    size = size_of(log)
    found: dict[tuple[int | None, float], float] = {}
    for start in sorted({size * point // points for point in range(points)}):
        data = read_range(log, start, _PROBE_BYTES).replace(b"\r", b"\n").rpartition(b"\n")[0]
        for reading in parser.fresh().read_all(data.partition(b"\n")[2] if start else data):
            if reading.loss is not None and math.isfinite(reading.loss):
                found[reading.step, reading.loss] = reading.loss
                break
    return list(found.values())


def _ended_as(end: Exit) -> str:
    return "stopped" if end.after_term else "done" if end.code == 0 else "failed"


def rank_states(status: Status, stage: str) -> dict[int, str]:
    """Say whether each rank is starting, running, done, failed, stopped or unreachable."""
    run, history, failure = status.run, status.history, status.failure
    plan, states = run.plan, {}
    for node, journal in read_journals(run, history.attempt, stage).items():
        ends, started = {end.who: _ended_as(end) for end in journal.exits}, set(journal.started)
        cut_off = node in history.unreachable or (status.state == State.UNREACHABLE and not history.unreachable)
        for rank in plan.ranks_of(plan.stage(stage), node):
            otherwise = "unreachable" if cut_off else "running" if str(rank) in started else "starting"
            over = "done" if stage in history.finished else otherwise if status.is_live or cut_off else "stopped"
            states[rank] = ends.get(str(rank), over)
    if failure and failure.stage == stage and failure.rank in states:
        # The others may have exited by themselves, but only because they lost this one.
        states = {rank: "stopped" if state == "failed" else state for rank, state in states.items()}
        states[failure.rank] = "failed"
    return states


def _row(label: str, *parts: Part) -> Text:
    return Text.assemble((label.ljust(_LABEL), "bold"), *parts)


def _levels(values: Iterable[float | None], low: float, high: float) -> str:
    scale = len(_LEVELS) / ((high - low) or 1)
    return "".join("?" if v is None else _LEVELS[max(0, min(len(_LEVELS) - 1, int((v - low) * scale)))] for v in values)


def _amount(value: float | None, form: str, divisor: float = 1) -> str:
    return "-" if value is None else format(value / divisor, form)


def _card(label: str, card: Sample) -> Text:
    memory = f"{_amount(card.memory, '.1f', 1024)}/{_amount(card.total_memory, '.0f', 1024)} GiB"
    heat = f"{_amount(card.temperature, '.0f'):>3}°C", "red" if (card.temperature or 0) >= _HOT_CELSIUS else ""
    use = f"{_amount(card.use, '.0f'):>3}% "
    return Text.assemble((label, "dim"), " ", (_levels([card.use], 0, 100), "green"), use, f"{memory:>13} ", heat)


def _node(label: str, cards: list[Sample]) -> Text:
    """Draw one column for each card, then the lowest use, and the highest memory and temperature."""
    uses, heats = [card.use for card in cards], [card.temperature for card in cards]
    shares = [
        card.memory / card.total_memory if card.memory is not None and card.total_memory else None for card in cards
    ]
    least = min((use for use in uses if use is not None), default=None)
    memory = max((card.memory for card in cards if card.memory is not None), default=None)
    hottest = max((heat for heat in heats if heat is not None), default=None)
    return Text.assemble(
        (f"{label} ", "dim"),
        *((_levels(uses, 0, 100), "green"), f" min {_amount(least, '.0f'):>3}%  "),
        *((_levels(shares, 0, 1), "cyan"), f" max {_amount(memory, '.1f', 1024):>4} GiB  "),
        (_levels(heats, 20, 100), "red" if (hottest or 0) >= _HOT_CELSIUS else "yellow"),
        f" max {_amount(hottest, '.0f')}°C",
    )


class Frame:
    def __init__(self, status: Status, width: int, height: int) -> None:
        self._status, self._run, self._history = status, status.run, status.history
        self._width, self._height = width, height
        failure = status.failure
        building = status.state == State.BUILDING or (failure and failure.kind == "build")
        self._stage = (
            self._run.plan.build_stage.name if building else None if status.state == State.QUEUED else status.stage
        )
        progress = status.progress or {}
        self._progress = progress if progress.get("stage") == self._stage else {}

    def lines(self, keys: str) -> list[Text]:
        """At most `height` lines. The last frame of a failed run leaves the log to the diagnosis that follows."""
        top = [Text(), self._headline(), *self._stages(), *self._steps(), *self._loss(), *self._ranks()]
        top += self._gpus(max(2, self._height - len(top) - _FEWEST_LOG_LINES - 2))
        bottom = [Text(keys, "dim")] if self._status.is_live else []
        # On a tall screen the log grows, but leaves room for the messages above the frame.
        room = min(max(_USUAL_LOG_LINES, self._height // 2 - 4), self._height - len(top) - len(bottom) - 1)
        return [*top, *(self._log(room) if room > 0 and not self._status.failure else []), *bottom][: self._height]

    def _headline(self) -> Text:
        status, history = self._status, self._history
        notes = [duration(round(status.elapsed_seconds))]
        notes += [f"attempt {history.attempt}"] * (history.attempt > 1)
        notes += [f"job {history.slurm_job}"] * bool(history.slurm_job)
        state = status.state.value, _STYLES.get(status.state, "")
        line = Text.assemble((str(self._run.plan.identity), "bold"), "  ", state, "  ", " · ".join(notes))
        if (silent := status.silent_seconds or 0) >= 10:
            line.append(f" · silent for {duration(silent)}", "yellow")
        if status.is_live and status.reason:
            line.append(f" · {' '.join(printable(status.reason).split())}", "yellow")
        return line

    def _stages(self) -> Iterator[Text]:
        plan, history = self._run.plan, self._history
        names = [stage.name for stage in plan.all_stages]
        marked = []
        for name in names:
            state = "running" if name in history.active or name == self._stage else "starting"
            if state == "running" and not self._status.is_live:
                state = "failed" if self._status.failure and name == self._stage else "stopped"
            state = "done" if name in history.finished else state
            marked.append(Text(f"{_MARKS[state]} {name.removeprefix('.')}", _STYLES[state]))
        line = _row("stage", Text("  ").join(marked))
        if line.cell_len > self._width:
            at = names.index(self._stage) if self._stage in names else 0
            beside = [marked[n] for n, name in enumerate(names) if name in history.active and n != at]
            line = _row("stage", f"{at + 1} of {len(names)}  ", Text("  ").join([marked[at], *beside]))
        yield line

    def _steps(self) -> Iterator[Text]:
        step, total = self._progress.get("step"), self._progress.get("total")
        if step is None:
            return
        if not total:
            yield _row("step", str(step))
            return
        share, eta = max(0.0, min(1.0, step / total)), self._status.eta_seconds
        numbers = f" {step_text(self._status):>{2 * len(str(total)) + 1}} {int(share * 100):>3}%"
        length = max(5, min(60, self._width - _LABEL - len(numbers) - 13))
        done = int(share * length)
        left = "" if eta is None else f"  ETA {duration(round(eta))}"
        yield _row("step", ("━" * done, "green"), ("─" * (length - done), "dim"), numbers, left)

    def _loss(self) -> Iterator[Text]:
        progress = self._progress
        loss, val_loss = progress.get("loss"), progress.get("val_loss")
        if self._stage and (loss is not None or val_loss is not None):
            rank, most = progress.get("rank", 0), max(5, min(60, self._width - 36))
            if "reports" in progress and self._stage in self._history.stages:  # the log may have none
                curve = kept_losses(self._run, self._history, self._stage, rank, most)
            else:
                curve = loss_curve(self._run, self._stage, rank, most)
            spark = _levels(curve, min(curve), max(curve)) if len(curve) > 1 else ""
            validation = "" if val_loss is None else f"  val {val_loss:.4f}"
            yield _row("loss", f"{_amount(loss, '.4f')}  ", (spark, "cyan"), validation)
        speeds = [f"{rate:,} tok/s" for rate in [progress.get("tokens_per_second")] if rate]
        if pace := progress.get("seconds_per_step"):
            speeds.append(pace_text(pace))
        if speeds:
            yield _row("speed", " · ".join(speeds))

    def _ranks(self) -> Iterator[Text]:
        if not self._stage or self._stage not in self._history.stages or self._history.stages[self._stage].is_build:
            return
        states = rank_states(self._status, self._stage)
        counts = []
        for state, count in Counter(states.values()).most_common():
            ranks = [str(rank) for rank in states if states[rank] == state]
            which = f" (rank {some(ranks, 2)})" if state in ("failed", "unreachable") else ""
            counts.append(Text(f"{count} {state}{which}", _STYLES[state]))
        summary = Text(", ").join(counts)
        marks = [(_MARKS[state], _STYLES[state]) for state in states.values()]
        groups = [Text.assemble(*marks[start : start + 8]) for start in range(0, len(marks), 8)]
        each = max(1, (self._width - _LABEL + 1) // 9)
        rows = [Text(" ").join(groups[start : start + each]) for start in range(0, len(groups), each)]
        if len(rows) == 1 and _LABEL + rows[0].cell_len + 2 + summary.cell_len <= self._width:
            yield _row("ranks", rows[0], "  ", summary)
            return
        yield _row("ranks", summary)
        yield from (_row("", row) for row in (rows if len(rows) <= _MOST_RANK_LINES else []))

    def _gpus(self, room: int) -> list[Text]:
        held = {node: event for node, event in self._history.gpus.items() if event.indexes}
        cards = {node: found for node in sorted(held) if (found := last_cards(self._run, node, held[node].indexes))}
        if not cards or self._status.state == State.QUEUED:
            return []
        hosts = {node: printable(held[node].host).rpartition("@")[2] for node in cards}
        hosts = {node: host if len(host) <= 8 else f"node {node}" for node, host in hosts.items()}
        pad = max(map(len, hosts.values()))
        labels = {node: f"{hosts[node]:>{pad}}:" * (len(self._run.plan.nodes) > 1) for node in cards}
        cells = [_card(f"{labels[node]}{card.number}", card) for node in cards for card in cards[node]]
        widest = max(cell.cell_len for cell in cells)
        for cell in cells:
            cell.pad_left(widest - cell.cell_len)
        each = max(1, (self._width - _LABEL + 3) // (widest + 3))
        rows = [Text("   ").join(cells[start : start + each]) for start in range(0, len(cells), each)]
        if len(rows) > min(room, 8):
            rows = [_node(hosts[node].ljust(pad), cards[node]) for node in cards]
        if len(rows) > room:
            rows[room - 1 :] = [Text(f"and {len(rows) - room + 1} more nodes", "dim")]
        return [_row("" if number else "GPUs", row) for number, row in enumerate(rows)]

    def _sample_age(self) -> str:
        with suppress(OSError):
            age = time.time() - self._run.gpu_metrics(self._run.plan.nodes[0]).stat().st_mtime
            return f" GPUs sampled {duration(round(age))} ago " if age >= 5 and self._status.is_live else ""
        return ""

    def _log(self, room: int) -> list[Text]:
        if not self._stage or not (started := self._history.stages.get(self._stage)) or not started.offsets:
            return []
        rank = self._progress.get("rank", min(started.offsets))
        log = self._run.rank_log(self._stage, rank)
        lines = screen_lines(read_end(log, 1 << 16, started.offsets.get(rank, 0)))[-room:]
        title = f"── {log.relative_to(self._run.path)} "
        rule = title + self._sample_age().rjust(max(0, self._width - len(title) - 2), "─") + "──"
        return [Text(rule, "dim"), *(Text(line[: 2 * self._width].expandtabs()) for line in lines)]
