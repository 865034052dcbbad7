"""Works out the plan that a resumed run is to have, and puts its changes in the record.

runs.toml is read again, with the run's earlier `--set` values and the new ones over it. A change holds for later
resumes too. A stage that has started cannot be removed. A resume that is refused changes nothing.
"""

import os
import shutil
from contextlib import ExitStack, suppress
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from containerrun.code import freezing
from containerrun.code.listing import list_source
from containerrun.config.operational import is_operational
from containerrun.config.placeholders import differ
from containerrun.config.schema import BUILD
from containerrun.errors import Error, Findings
from containerrun.finish.promotion import set_promoted_model_aside
from containerrun.gpu.cards import Wanted
from containerrun.operations.start.planning import planned_values, with_used_environment
from containerrun.plan import dotted_keys
from containerrun.plan.assume import with_assumptions
from containerrun.plan.data.shards import Scan
from containerrun.plan.draft import Draft
from containerrun.plan.model import Plan
from containerrun.plan.placing import may_want_gpus
from containerrun.plan.usage import check_all_is_used
from containerrun.record import event_log, events
from containerrun.record.formats import settings_of
from containerrun.record.history import History, fold
from containerrun.record.layout import RunDir, write_plan
from containerrun.secrets.references import Secrets, revealed
from containerrun.text import suggestion

_FIXED = ("workspace", "run_root")
# These are no part of a plan's `settings`, since `--if-changed` does not count them.
_UNCOUNTED = ("gpus", "gpu_pool", "pass_env", "env_file", "on_success", "on_failure", "hook_timeout", "keep", "notify")


class Revision(NamedTuple):
    """The changes with which a run goes on."""

    run: RunDir
    history: History
    plan: Plan
    changes: list[events.Changed]
    stages: events.StagesReset | None
    new_code: bool
    gpus: Wanted
    """As runs.toml has them now: a resumed run may go on on other cards."""
    secrets: Secrets = Secrets()
    scans: dict[str, Scan] = {}  # noqa: RUF012

    def revised(self) -> tuple[RunDir, History]:
        """Return the run and its history as they will be once the changes are in the record."""
        run = RunDir(self.run.path)
        run.plan = self.plan
        return run, fold([*self.history.events, *filter(None, [self.stages])])

    @property
    def changes_the_work(self) -> bool:
        return not all(is_operational(change.key) for change in self.changes)


def _values(plan: Plan, settings: dict[str, Any]) -> dict[str, Any]:
    uncounted = {key: value for key in _UNCOUNTED if (value := getattr(plan.config, key, None))}
    found: dict[str, Any] = msgspec.json.decode(msgspec.json.encode(settings | uncounted, enc_hook=str))
    return found


def _setting_changes(stored: Plan, now: Plan) -> list[events.Changed]:
    before, after = _values(stored, settings_of(stored)), _values(now, dotted_keys.settings(now))
    keys = [key for key in before | after if differ(*revealed([before.get(key), after.get(key)]))]
    # A variable's effect is the clearer thing to name, where it has one.
    keys = [key for key in keys if not key.startswith("$")] or keys
    return [events.Changed(key, before.get(key), after.get(key)) for key in keys]


def _described(change: events.Changed) -> str:
    lines = dotted_keys.changed_settings({change.key: change.before}, {change.key: change.after})
    return lines[0] if lines else change.key


def _check_changes(
    run: RunDir, history: History, changes: list[events.Changed], findings: Findings, *, allowed: bool
) -> None:
    if (others := [change for change in changes if not is_operational(change.key)]) and not allowed:
        findings.add(
            f"--resume: the settings are not those of {run.label}. Restore them, add --allow-changes to go on "
            "with them, or start a new run, which can take --from-checkpoint:"
            + "".join(f"\n  {_described(change)}" for change in others)
        )
        return
    for change in changes:
        if change.key in _FIXED:
            findings.add(f"--resume: {change.key} cannot change within a run. Restore it, or start a new run.")
        elif change.key == "stages" and not (
            change.before and change.after and history.stages.keys() - {BUILD} <= set(change.after)
        ):
            findings.add("--resume: a stage that has started cannot be removed or renamed. Start a new run.")


def _reset(plan: Plan, history: History, from_stage: str, *, rebuild: bool) -> events.StagesReset | None:
    names = [stage.name for stage in plan.stages]
    if from_stage and from_stage not in names:
        fix = suggestion(from_stage, names, f"It has: {', '.join(names)}.")
        raise Error(f"--from-stage: {plan.name} has no stage {from_stage}. {fix}")
    first = names.index(from_stage) if from_stage else 0
    wanted = [BUILD] * rebuild + (names[first:] if from_stage else [])
    again = [name for name in wanted if name in history.finished]
    skipped = [name for name in names[:first] if name not in history.finished]
    rereads = bool(plan.config.data and plan.config.data.after in again)
    return events.StagesReset(again, skipped, rereads) if again or skipped else None


def revise(run: RunDir, history: History, draft: Draft, now: Plan) -> Revision:
    """Work out how the run changes to match `now`, the plan that runs.toml gives today."""
    stored, request, findings = run.plan, draft.request, draft.findings
    if now.config.snapshot != stored.config.snapshot:
        findings.warn(f"snapshot: {run.label} goes on {'with' if stored.config.snapshot else 'without'} one.")
        now = replace(now, config=replace(now.config, snapshot=stored.config.snapshot))
    changes = _setting_changes(stored, now)
    _check_changes(run, history, changes, findings, allowed=request.allow_changes)
    keys = [change.key for change in changes if not is_operational(change.key)]
    added = [override for override in now.overrides if override not in stored.overrides]
    folder = now.config.workspace if request.new_code else run.working_folder
    if changes:
        check_all_is_used(now, added, now.args if now.args != stored.args else [], folder, findings)
    if findings.problems:
        return Revision(run, history, stored, [], None, new_code=False, gpus=now.config.gpus)
    plan = stored = replace(stored, overwrite=stored.overwrite or request.overwrite)
    if changes or now.config != stored.config or may_want_gpus(now) != may_want_gpus(stored):
        kept = {name: getattr(stored.config, name) for name in _FIXED}
        if stored.is_remote and not any(change.key == "hosts" for change in changes):
            # A spare that took a host's place has the checkpoints, and stays.
            kept |= stored.same_hosts(now.config)
        plan = replace(stored, config=replace(now.config, **kept), environment=stored.environment | now.environment)
        plan = replace(plan, overrides=now.overrides, args=now.args, table=now.table)
        if keys:
            plan = with_assumptions(plan, draft.gpu_count)
        plan = with_used_environment(draft, plan, findings)
        values = planned_values(plan)
        plan = replace(plan, settings=dotted_keys.settings(now), values=values)
    main = f"stages.{plan.main_stage.name}."
    builds_otherwise = any(key.removeprefix(main).startswith(("build.", "image", "dockerfile")) for key in keys)
    reset = _reset(plan, history, request.from_stage, rebuild=request.new_code or builds_otherwise)
    for change in changes:
        findings.warn(f"going on with a change of {_described(change)}")
    done = [name for name in history.finished if not (reset and name in reset.again)]
    for name in (name for name in sorted(done) if any(key.startswith(f"stages.{name}.") for key in keys)):
        findings.warn(f"stage {name} has finished with its old settings. To repeat it, add --from-stage {name}.")
    if request.new_code and plan.config.snapshot:
        with findings.collect():
            list_source(plan)
    return Revision(run, history, plan, changes, reset, request.new_code, now.config.gpus)


def _remove_empty_folders(top: Path) -> None:
    for folder, _, _ in os.walk(top, topdown=False):
        with suppress(OSError):  # what could not be put back is kept
            os.rmdir(folder)


def record(revision: Revision, run: RunDir, undo: ExitStack) -> None:
    """Put the changes in the run's record, and in `undo` the way back. The plan that they replace is kept."""
    plan, changes = revision.plan, list(revision.changes)
    set_promoted_model_aside(run, revision.history, revision.stages)
    undo.callback(freezing.discard_new_code, run)
    code = freezing.prepare_new_code(run, plan, revision.secrets) if revision.new_code else None
    if plan != run.plan or code:
        earlier = next(folder for folder in map(run.earlier, count(1)) if not folder.exists())
        earlier.mkdir()
        undo.callback(_remove_empty_folders, earlier)
        old_plan = shutil.copy(run.plan_file, earlier / f"old_{run.plan_file.name}")
        undo.callback(os.replace, old_plan, run.plan_file)
        if code:
            plan = freezing.take_new_code(run, code, earlier, undo)
            changes.append(events.Changed("code", revision.plan.git_commit or None, plan.git_commit or None))
        write_plan(run, plan)
    # The one exception to a record that only grows: until it is submitted, this command alone writes to it.
    undo.callback(os.truncate, run.events, run.events.stat().st_size)
    for event in filter(None, [*changes, revision.stages]):
        event_log.append(run, event)
