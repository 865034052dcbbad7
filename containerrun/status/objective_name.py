"""Notices an `objective` that is probably misspelled, before a run has ended without it.

These are only warnings: a script may have been changed, and may give its metric only at the end.
"""

import re
from collections.abc import Iterable
from difflib import SequenceMatcher
from functools import cache
from pathlib import Path

from containerrun.config.objective import Objective, parse, words_of
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.plan.model import Identity
from containerrun.record import index
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.record.links import identity_of
from containerrun.record.states import SUCCEEDED
from containerrun.status import score
from containerrun.status.model import Status

_RECENT_RUNS = 8


def _stem(name: str) -> list[str]:
    return [word for word in words_of(name) if word not in ("val", "train", "training", "test")]


def _is_misspelling(own: list[str], other: list[str]) -> bool:
    one, two = "".join(own), "".join(other)
    if min(len(one), len(two)) < 3 or re.sub(r"\D", "", one) != re.sub(r"\D", "", two):  # top1 is not top5
        return False
    is_short_form = len(own) == len(other) and (one.startswith(two) or two.startswith(one))
    return is_short_form or SequenceMatcher(None, one, two).ratio() >= 0.85


def near_miss(objective: Objective, names: Iterable[str]) -> str | None:
    """Find the name that was probably meant. None if any is the objective's own, though of another split."""
    own, stems = _stem(objective.name), {name: _stem(name) for name in names}
    if own in stems.values():
        return None
    return next((name for name, stem in stems.items() if _is_misspelling(own, stem)), None)


@cache
def doubt_of_earlier_runs(identity: Identity, run_root: str, stated: str) -> str | None:
    """Say so if recent runs of this name, with any tag, have succeeded, and none has given the objective."""
    statuses = []
    recent = sorted(filter(index.RUN_ID.fullmatch, index.listing(Path(run_root))), key=index.age_order)
    for run in (RunDir(Path(run_root, name)) for name in reversed(recent[-_RECENT_RUNS:])):
        with passed_over(OSError, Error):
            if (own := identity_of(run)) and own._replace(tag=identity.tag) == identity:
                statuses.append(Status(run, read_history(run)))
    try:
        if any(status.history.outcome == SUCCEEDED for status in statuses):
            score.check_given([status for status in statuses if status.history.outcome], parse(stated))
    except Error as error:
        return str(error).replace("no run has", "no earlier run has", 1)
    return None
