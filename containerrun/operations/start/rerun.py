"""Plans a `rerun` or a `continue`: a new run of an earlier run's plan, code and images.

The code comes from the run's snapshot, or else from its commit and git.diff. With neither, it is the workspace's. An
image whose recorded id is gone gives way to the one that has its name now. Each such stand-in is named in a warning.
"""

import os

from msgspec.structs import replace

from containerrun.code import hashes, snapshot
from containerrun.code.git_record import GitState
from containerrun.code.model import Code
from containerrun.config import kinds
from containerrun.config.merge import merge
from containerrun.errors import Error, Findings
from containerrun.log import passed_over
from containerrun.nodes.packages import changes_since
from containerrun.operations.resume.checks import check_stages
from containerrun.operations.start.planning import (
    Planned,
    given_checkpoint,
    new_draft,
    planned_values,
    with_used_environment,
)
from containerrun.operations.start.shared_outputs import check_saves_apart
from containerrun.plan import dotted_keys
from containerrun.plan.assume import with_assumptions
from containerrun.plan.bind import Binding
from containerrun.plan.data.selection import Selection
from containerrun.plan.data.shards import (
    Progress,
    Scan,
    is_pinned,
    only_stored,
    parse_shard_table,
    pinned_suffixes,
    read_data,
    shard_changes,
    shard_table,
)
from containerrun.plan.model import Plan, Request, digest
from containerrun.plan.preflight import check_files
from containerrun.plan.secrets import check_secrets, lifted_plan, with_given
from containerrun.plan.usage import check_all_is_used, first_to_resume
from containerrun.record import events
from containerrun.record.formats import as_first_read
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, text_of
from containerrun.secrets.references import labels_in
from containerrun.text import printable, some

_PIN, _FROZEN = {"data": {"pin": True}}, {"snapshot": True}


def _patterns(plan: Plan) -> tuple[str, ...]:
    return (data.train, data.val, data.after) if (data := plan.config.data) else ()


def _with_overrides(origin: RunDir, request: Request, findings: Findings, progress: Progress) -> Plan:
    """Read the run's own keys again with the overrides, and with the variables that they read then."""
    old = origin.plan
    if not old.table:
        fix = "Rerun it with no --set, or use `up --from-checkpoint`."
        raise Error(f"--set: {origin.label} was recorded without its keys as typed. {fix}")
    os.environ.update({name: value for name, value in old.environment.items() if not labels_in(value)})
    request = as_first_read(request._replace(document={"runs": {old.name: old.table}}), old)
    draft = new_draft(request, findings, progress)
    now = draft.plan()
    if now.config.workspace != old.config.workspace:
        raise Error("--set workspace: a rerun has its run's code. To run other code, use `up`.")
    if _patterns(now) != _patterns(old):
        raise Error("--set data: a rerun has its run's shards. To train on others, use `up`.")
    check_all_is_used(now, request.overrides, [], origin.working_folder, findings)
    plan = replace(old, config=now.config, table=now.table, environment=now.environment, tag=now.tag)
    plan = replace(plan, args=now.args, from_checkpoint=now.from_checkpoint)
    frozen = replace(plan, config=replace(plan.config, workspace=origin.working_folder))
    plan = replace(plan, assumed=with_assumptions(frozen, draft.gpu_count).assumed)
    plan = with_used_environment(draft, plan, findings)
    return replace(plan, overrides=[*old.overrides, *draft.request.overrides])


def _with_its_shards(
    origin: RunDir, plan: Plan, findings: Findings, progress: Progress
) -> tuple[Plan, dict[str, Scan]]:
    """Give the plan the first run's shards. Those that have come since are kept out by pinning."""
    if not (data := plan.config.data) or data.after:
        return plan, {}
    stored = parse_shard_table(text_of(origin.shards))
    found = read_data(plan.config.workspace, replace(data, settle=0.0), Findings(), progress)
    kept = only_stored(found, stored)
    if changed := shard_changes(stored, kept):
        findings.warn(f"cannot restore the data: {'; '.join(changed)}.")
    if is_pinned(data) or all(scan.shards == kept[split].shards for split, scan in found.items()):
        return plan, stored
    config, table = replace(plan.config, data=replace(data, pin=True)), plan.table and merge(plan.table, _PIN)
    return replace(plan, config=config, table=table, pinned_suffixes=pinned_suffixes(found)), stored


def _warn_of_what_is_lost(origin: RunDir, plan: Plan, findings: Findings) -> None:
    old, history = origin.plan, read_history(origin)
    if old.config.snapshot and (files := snapshot.lost(origin)):
        findings.warn(f"cannot restore {printable(some(files))}: changed in {origin.code} since it was frozen.")
    if any(isinstance(event, events.CodeDiffers | events.Changed) for event in history.events):
        since = ", from the start" * (plan.from_checkpoint == old.from_checkpoint)
        findings.warn(f"{origin.label} had changes on its way. This is its last recorded plan and code{since}.")
    required = hashes.code_parts(old.config)[hashes.REQUIRED]
    if old.fingerprint.get(hashes.REQUIRED, required) != required and not old.config.snapshot:
        findings.warn("cannot restore the files of `requires` that git does not hold: some have changed.")
    elif old.fingerprint.get(hashes.REQUIRED, required) != required:
        frozen = {os.path.join(old.config.workspace, name) for name in Code.read(origin).files}
        if linked := [path for path in old.config.requires if path not in frozen]:
            findings.warn(f"cannot restore {some(linked)}: the files of `requires` have changed.")
    if plan.uses_previous_checkpoint and plan.previous_checkpoint and not os.path.exists(plan.previous_checkpoint):
        findings.warn(f"cannot restore previous_checkpoint: {plan.previous_checkpoint} is gone.")
    for stage in () if old.is_remote else old.stages:
        before = text_of(origin.packages(stage.name))
        with passed_over(Error):
            if before and (changes := changes_since(before, Binding(old, stage, origin.facts(1, stage.name)))):
                findings.warn(f"cannot restore Python's packages: {some(changes)}. See {origin.packages(stage.name)}.")


def plan_rerun(request: Request, findings: Findings, progress: Progress) -> Planned:
    """Make the plan from that of the run which the request names."""
    origin = RunDir(request.rerun_of)
    old = origin.plan
    with findings.collect("--tag: "):
        kinds.name(request.identity.tag)
    findings.refuse()
    continues = request.from_checkpoint != old.from_checkpoint
    is_changed = bool(request.overrides) or continues or list(request.args) != old.args
    plan = _with_overrides(origin, request, findings, progress) if is_changed else old
    plan = plan if old.rules.stores_no_secrets else lifted_plan(plan)
    uid = os.urandom(8).hex()
    assumed = {
        name: replace(found, env={key: value.replace(old.uid, uid) for key, value in found.env.items()})
        for name, found in plan.assumed.items()
    }
    plan = replace(plan, uid=uid, tag=request.identity.tag, assumed=assumed)
    plan = replace(plan, rerun_of=origin.label, overwrite=request.overwrite)
    plan = replace(plan, after=old.after if plan.uses_after_checkpoint else "")
    plan = replace(plan, config=replace(plan.config, snapshot=True), table=plan.table and plan.table | _FROZEN)
    plan, scans = _with_its_shards(origin, plan, findings, progress)
    check_files(plan, findings)
    if is_changed:
        check_stages(origin, plan, plan.stages, scans, findings, origin.code if old.config.snapshot else None)
    if continues and (stage := first_to_resume(plan)) and os.path.exists(plan.from_checkpoint):
        with findings.collect():
            given_checkpoint(plan, stage)
    _warn_of_what_is_lost(origin, plan, findings)
    check_saves_apart(plan, findings)
    table = shard_table(scans) if scans else ""
    with findings.collect():
        values = planned_values(plan)
        parts = plan.fingerprint | {"shards": digest(table)}
        plan = replace(plan, values=values, settings=dotted_keys.settings(plan), fingerprint=parts)
    secrets = check_secrets(plan, findings)
    plan = with_given(plan, secrets)
    return Planned(plan, scans, table, GitState(), secrets, Selection(scans), code_from=origin.path, is_rerun=True)


def request_for(origin: RunDir, overrides: tuple[str, ...], tag: str, *, overwrite: bool) -> Request:
    old = origin.plan
    request = Request(old.identity._replace(tag=tag), overrides, tuple(old.args), old.node_rank, old.from_checkpoint)
    return request._replace(document={}, overwrite=overwrite, rerun_of=str(origin.path))
