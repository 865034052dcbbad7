"""Refuses to start a run that could save over another run's checkpoints."""

import os
import re
import time
from collections.abc import Iterator

from containerrun.checkpoints.choosing import Checkpoints
from containerrun.checkpoints.finding import Listing
from containerrun.checkpoints.rules import in_order
from containerrun.config.schema import Stage
from containerrun.errors import WouldOverwrite
from containerrun.plan.model import Plan
from containerrun.plan.paths import is_within
from containerrun.record import index
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir

_STEP_FOLDER = re.compile(r"step|iter|epoch|checkpoint|ckpt|\[0-9\]", re.IGNORECASE)
_SURELY_DEAD_SECONDS = 120


def is_fixed_place(listing: Listing) -> bool:
    """Tells whether all runs would save in one place. With `/models/*/last.pt` each may have its own."""
    if not listing.pattern:
        return bool(listing.folder) and not listing.trainer.picks_free_names
    folders = listing.pattern.split("/")[listing.folder.count("/") + 1 : -1]
    return all(_STEP_FOLDER.search(name) or not re.search(r"[*?]", name) for name in folders)


def is_running(run: RunDir) -> bool:
    return not read_history(run).outcome and time.time() - run.last_written() < _SURELY_DEAD_SECONDS


def _live_writers(plan: Plan, listing: Listing) -> Iterator[RunDir]:
    for run, name in index.writers_to(listing.folder):
        are_one_run = plan.node_rank is not None and run.plan.node_rank is not None  # nodes that are started by hand
        if are_one_run or run.plan.identity == plan.identity or not is_running(run):
            continue
        theirs = Listing(run.plan, run.plan.stage(name), run.facts(1, name))
        if theirs.pattern == listing.pattern and run.plan.hosts == plan.hosts:
            yield run


def _ways_on(plan: Plan, stage: Stage, listing: Listing) -> str:
    elsewhere = listing.trainer.another_folder or "have the script save under ${run_dir}"
    where = f" in stage {stage.name}" if plan.pipeline else ""
    return f"To keep both, {elsewhere}{where}. To let this run save over it, add --overwrite."


def check_place_is_free(plan: Plan, stage: Stage, listing: Listing, run: RunDir) -> None:
    """Raises WouldOverwrite if a new run would save where another has saved, or is saving."""
    is_own_place = is_within(os.path.realpath(listing.folder), os.path.realpath(run.path))
    if plan.overwrite or is_own_place or not is_fixed_place(listing):
        return
    found = [c for c in in_order(listing.whole(), {}) if listing.pattern or os.path.dirname(c.path) == listing.folder]
    # A run that goes on from the last of a numbered series only adds to it.
    given = plan.from_checkpoint, plan.previous_checkpoint if plan.uses_previous_checkpoint else ""
    starts = {os.path.realpath(path) for path in given if path}
    last = os.path.realpath(found[-1].path) if found and found[-1].step is not None else ""
    if found and not (last and starts & {last, os.path.dirname(last)}):
        raise WouldOverwrite(
            f"this run saves in {listing.folder}, and could save over {found[-1].path}, which is not its own. "
            + _ways_on(plan, stage, listing)
        )
    for other in _live_writers(plan, listing):
        raise WouldOverwrite(
            f"this run saves in {listing.folder}, and could save over the checkpoint of {other.label}, which is "
            f"running. {_ways_on(plan, stage, listing)}"
        )


def check_place_is_still_free(plan: Plan, checkpoints: Checkpoints) -> None:
    """Raises WouldOverwrite if another run has saved in this stage's place since it began."""
    listing = checkpoints.listing
    if not plan.overwrite and is_fixed_place(listing) and (claim := checkpoints.later_claim()):
        raise WouldOverwrite(
            f"{claim[0].label} has since saved {claim[1]}, and this run could save over it. Move it away or, "
            "to let this run save over it, add --overwrite."
        )
