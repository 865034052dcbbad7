"""Refusing a sweep or a rerun that would save its checkpoints over another run's."""

import os
from pathlib import Path

from msgspec.structs import replace

from containerrun.analysis.checkpoint_listing import Listing
from containerrun.errors import Findings
from containerrun.plan.make import Planned
from containerrun.plan.model import Plan
from containerrun.plan.paths import is_within
from containerrun.record import events
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir

_FIX = "Have the trainer save under ${run_dir}, and point checkpoint_glob there."


def _place(plan: Plan, stage: str, run: RunDir | None = None) -> tuple[str, str]:
    """The folder and the pattern of the stage's checkpoints, with relative ones in the workspace."""
    run = run or RunDir(Path(plan.config.run_root, f"new_{plan.tag}"))
    unfrozen = replace(plan, config=replace(plan.config, snapshot=False))
    listing = Listing(unfrozen, unfrozen.stage(stage), run.facts(1, stage))
    return listing.folder, listing.pattern


def _is_in_own_copy(folder: str, planned: Planned) -> bool:
    workspace, source = planned.plan.config.workspace, planned.source
    if not (planned.plan.config.snapshot and source and is_within(folder, workspace)):
        return False
    links = (os.path.join(workspace, name) for name, target in source.links.items() if os.path.isabs(target))
    return not any(is_within(folder, link) for link in links)


def check_trials_save_apart(trials: dict[str, Planned], findings: Findings) -> None:
    """`trials` is by each one's name in a message."""
    first: dict[tuple[str, str], str] = {}
    for name, planned in trials.items():
        folder, _ = place = _place(planned.plan, planned.plan.main_stage.name)
        if folder and not _is_in_own_copy(folder, planned) and first.setdefault(place, name) != name:
            findings.add(f"{first[place]} and {name} would both save their checkpoints in {folder}. {_FIX}")
            return


def check_rerun_saves_apart(origin: RunDir, plan: Plan, findings: Findings) -> None:
    last = read_history(origin).last(events.CheckpointSaved)
    if not (last and os.path.exists(last.path)) or last.stage not in (stage.name for stage in plan.stages):
        return
    is_outside = not is_within(os.path.realpath(last.path), os.path.realpath(origin.path))
    if is_outside and _place(plan, last.stage) == _place(origin.plan, last.stage, origin):
        findings.add(
            f"a rerun would save over {last.path}, the model of {origin.label}. Move that, or use --set. {_FIX}"
        )
