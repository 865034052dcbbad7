"""Refuses a run, or a sweep, that would save its checkpoints over another's."""

from pathlib import Path

from msgspec.structs import replace

from containerrun.checkpoints.finding import Listing
from containerrun.checkpoints.named_outputs import check_named_places_are_free, models_to_be_saved
from containerrun.checkpoints.ownership import check_place_is_free, is_fixed_place
from containerrun.config.schema import Stage
from containerrun.errors import Findings
from containerrun.plan.model import Plan
from containerrun.plan.paths import host_path, is_within, shared_paths
from containerrun.record.layout import RunDir


def _future_run(plan: Plan) -> RunDir:
    return RunDir(Path(plan.config.run_root, f"new_{plan.uid}"))


def _listing(plan: Plan, stage: Stage) -> Listing:
    """Find where a stage will save, before there is a snapshot whose links would show what is `shared`."""
    config, facts = plan.config, _future_run(plan).facts(1, stage.name)
    in_place = Listing(replace(plan, config=replace(config, snapshot=False)), stage, facts)
    is_shared = any(is_within(in_place.folder, host_path(config.workspace, name)) for name in shared_paths(config))
    return in_place if is_shared or not config.snapshot else Listing(plan, stage, facts)


def check_saves_apart(plan: Plan, findings: Findings) -> None:
    """Refuse a run that would save over another's checkpoints. On other hosts, the driver checks that."""
    for stage in () if findings.problems else plan.stages:
        with findings.collect():
            check_place_is_free(plan, stage, _listing(plan, stage), _future_run(plan))
    if not findings.problems:
        with findings.collect():
            check_named_places_are_free(plan)


def check_trials_save_apart(trials: dict[str, Plan], findings: Findings) -> None:
    """Refuse a sweep in which two trials would save to one place. `trials` is by each one's name in a message."""
    first: dict[tuple[str, str], str] = {}
    for name, plan in trials.items():
        for stage in plan.stages:
            listing = _listing(plan, stage)
            place = listing.folder, listing.pattern
            if is_fixed_place(listing) and first.setdefault(place, name) != name:
                findings.add(
                    f"{first[place]} and {name} would both save their checkpoints in {listing.folder}. "
                    "Have the trainer save under ${run_dir}, and point checkpoint_glob there."
                )
                return
        for path in set(models_to_be_saved(plan)):
            if first.setdefault((path, ""), name) != name:
                findings.add(
                    f"{first[path, '']} and {name} would both save to {path}. Have each save under ${{run_dir}}."
                )
                return
