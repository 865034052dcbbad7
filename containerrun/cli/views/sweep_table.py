"""Shows a sweep's trials as a table, which is redrawn on a terminal and printed when the sweep ends."""

from collections import Counter
from typing import NamedTuple

from containerrun.cli.messages import table
from containerrun.cli.views import step_text
from containerrun.record import events
from containerrun.record.states import State
from containerrun.report.ranking import figure_text
from containerrun.status import score
from containerrun.status.model import Status
from containerrun.text import duration, printable

_VALUE_WIDTH = 24
_COLOURS = {State.RUNNING: "cyan", State.BUILDING: "cyan", State.SUCCEEDED: "green", State.FAILED: "red"}
_COLOURS |= {State.LOST: "red", State.UNREACHABLE: "yellow", State.QUEUED: "dim", State.STOPPED: "yellow"}


class StyledLine(NamedTuple):
    text: str
    style: str = ""


def _one_line(text: str) -> str:
    return " ".join(printable(text).split())


def values_of(overrides: list[str] | tuple[str, ...], question: events.Question | None = None) -> dict[str, str]:
    """Shorten a trial's values for a table. Those that TPE has yet to choose are question marks."""
    unknown = [f"{key}=?" for key in question.space] if question else []
    pairs = (override.partition("=") for override in [*overrides, *unknown])
    shown = {_one_line(key.removeprefix("params.")): _one_line(value) for key, _, value in pairs}
    return {
        key: value if len(value) <= _VALUE_WIDTH else value[: _VALUE_WIDTH - 3] + "..." for key, value in shown.items()
    }


def _values_now(status: Status) -> dict[str, str]:
    """Return a trial's own overrides, under those that a resume by hand has added since."""
    trial, given = status.history.last(events.Trial), status.run.plan.overrides
    if not trial:
        return {}
    first = min((given.index(override) for override in trial.overrides if override in given), default=len(given))
    return values_of([*trial.overrides, *given[first:]], trial.question if status.history.is_undecided else None)


def detail(status: Status) -> str:
    if status.failure or status.reason:
        return _one_line(status.failure.message if status.failure else status.reason or "")
    if not status.is_live:
        return ""
    cards = [taken.indexes for taken in status.history.gpus.values() if taken.indexes]
    parts = [f"GPU {','.join(map(str, cards[0]))}"] if len(cards) == 1 and status.state != State.QUEUED else []
    return ", ".join(parts + [f"{duration(round(eta))} to go" for eta in [status.eta_seconds] if eta is not None])


def tally(statuses: list[Status]) -> str:
    counts = Counter(status.state for status in statuses)
    return ", ".join(f"{counts[state]} {state}" for state in State if counts[state])


def best_first(statuses: list[Status]) -> list[Status]:
    """Sort the trials that have a result by the figure that `compare` ranks by."""
    sound = [status for status in statuses if not status.failure]
    return score.best_first(sound, score.objective_of(sound))


def rows(statuses: list[Status], best: Status | None) -> list[StyledLine]:
    """Make the table's heading, and a line for each trial. Columns that no trial has are left out."""
    values = list(map(_values_now, statuses))
    keys = list({key: None for own in values for key in own})
    objective = score.objective_of(statuses)
    own_column = [objective.name] * (not objective.is_loss)
    cells = [["trial", *keys, "state", "step", "loss", "val_loss", *own_column, ""]]
    for status, own in zip(statuses, values, strict=True):
        figures = score.figures_of(status)
        losses = [figure_text(name, figures.get(name)) for name in ("loss", "val_loss")]
        losses += [figure_text(name, score.value_in(figures, objective)) for name in own_column]
        row = [f"{status.run.plan.tag}{' *' * (status is best)}", *(own.get(key, "") for key in keys)]
        cells.append([*row, status.state.value, step_text(status), *losses, detail(status)])
    used = [at for at in range(len(cells[0]) - 1) if any(row[at] for row in cells[1:])]
    lines = table([[*(row[at] or "-" for at in used), row[-1]] for row in cells]).split("\n")
    return list(map(StyledLine, lines, ["bold", *(_COLOURS.get(status.state, "") for status in statuses)]))


def frame(title: str, statuses: list[Status], height: int) -> list[StyledLine]:
    """Cut the table to a height. The best trial is kept first, then the running, the failed, and the next best."""
    ranked, room = best_first(statuses), max(1, height - 3)
    best, shown = next(iter(ranked), None), statuses
    if len(statuses) > room:
        place = {status.run.id: number for number, status in enumerate(ranked)}

        def importance(status: Status) -> tuple[bool, bool, bool, int]:
            is_idle = status.state == State.QUEUED or not status.is_live
            return status is not best, is_idle, not status.failure, place.get(status.run.id, len(place))

        chosen = {status.run.id for status in sorted(statuses, key=importance)[:room]}
        shown = [status for status in statuses if status.run.id in chosen]
    notes = [f"{len(statuses) - len(shown)} more not shown"] * (shown is not statuses) + ["* best so far"] * bool(best)
    footer = StyledLine("   ".join([*notes, "Ctrl-C: stop or detach"]), "dim")
    return [StyledLine(f"{title}  {tally(statuses)}", "bold"), *rows(shown, best), footer]
