"""Reads the ledger: what became of each run's attempts and checkpoints, and which run ought to be promoted."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from chaos_suite.drawing import STEPS
from chaos_suite.ledger import Line


def of_kind(lines: list[Line], *kinds: str) -> list[Line]:
    return [line for line in lines if line.kind in kinds]


def by_run(lines: list[Line]) -> dict[str, list[Line]]:
    runs = defaultdict(list)
    for line in lines:
        runs[line.run].append(line)
    return runs


def attempts(lines: list[Line]) -> dict[tuple[int, str], list[Line]]:
    """One run's lines, by attempt and stage."""
    found = defaultdict(list)
    for line in lines:
        found[line.attempt, line.stage].append(line)
    return found


def is_done(attempt: list[Line]) -> bool:
    """Whether each rank that started got to the end of its script."""
    done = {line.rank for line in of_kind(attempt, "exit") if line.fields[1] == "done"}
    return 0 in done and done == {line.rank for line in of_kind(attempt, "start")}


def whole(lines: list[Line]) -> list[Line]:
    """The saves that the trainer has not itself begun to replace, oldest first."""
    found: dict[str, Line] = {}
    for line in lines:
        if line.kind in ("saving", "removed"):
            found.pop(line.path, None)
        elif line.kind == "saved":
            found[line.path] = line
    return list(found.values())


def must_survive(lines: list[Line], *, by_rename: bool, is_told_to_resume: bool) -> Iterator[Line]:
    """The saves of one run that must still be found.

    A script may replace what it has saved, or has gone on from. An attempt that starts over may replace older saves,
    but the furthest one must be kept for the user. A rename replaces a file only once the new one is written.
    A script that is told to resume and ignores it may save a step again under that step's name, which loses no step.
    """
    kept: dict[str, Line] = {}
    for attempt in attempts(lines).values():
        if kept and not of_kind(attempt, "resumed"):
            furthest = max(kept.values(), key=lambda line: line.step)
            steps = {line.step for line in of_kind(attempt, "saving") if line.path == furthest.path}
            if steps and not (is_told_to_resume and steps == {furthest.step} and "/last." not in furthest.path):
                yield furthest
        for line in attempt:
            if line.kind in ("removed", "written" if by_rename else "saving"):
                kept.pop(line.path, None)
            elif line.kind == "saved":
                kept[line.path] = line
    yield from kept.values()


def cut_save(attempt: list[Line]) -> Line | None:
    last = of_kind(attempt, "opened", "written", "saved")[-1:]
    return last[0] if last and last[0].kind == "opened" else None


class Outcome(NamedTuple):
    run: str
    has_model: bool
    val_loss: float | None
    ended_early: bool

    @classmethod
    def of(cls, lines: list[Line]) -> "Outcome":
        val = next((float(line.fields[0]) for line in reversed(of_kind(lines, "val")) if line.fields[0]), None)
        steps = [int(line.fields[0]) for line in of_kind(lines, "step")]
        # A trainer that prints no validation loss prints no total either.
        is_short = val is not None and steps[-1] < 0.9 * STEPS
        return cls(lines[0].run, bool(of_kind(lines, "saved")), val, is_short)


def is_promoted(new: Outcome, old: Outcome | None) -> bool:
    """The default of `promote_if`, written here from the design and not from containerrun's code."""
    if new.val_loss is not None and not math.isfinite(new.val_loss):
        return False
    if not old:
        return True
    if old.has_model and not new.has_model:
        return False
    if new.val_loss is None or old.val_loss is None:
        return not new.ended_early
    return new.val_loss <= old.val_loss + (0 if new.ended_early else abs(old.val_loss) / 10)
