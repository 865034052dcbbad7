"""What has changed since an earlier run: for `--if-changed`, `plan` and `--resume`."""

import os

from msgspec.structs import replace

from containerrun.backends.runtime import Image
from containerrun.errors import Findings
from containerrun.plan import fingerprint
from containerrun.plan.code import differing_files, read_code
from containerrun.plan.make import Planned
from containerrun.plan.model import Plan, Request
from containerrun.plan.shards import Progress, Scan, is_pinned, parse_shard_table, read_data, shard_changes
from containerrun.record import index
from containerrun.record.history import SUCCEEDED, read_history
from containerrun.record.layout import RunDir, text_of
from containerrun.text import some


def last_success(plan: Plan) -> RunDir | None:
    runs = index.runs_of(plan.identity, plan.config.run_root)
    return next((run for run in runs if read_history(run).outcome == SUCCEEDED), None)


def _settled_changes(before: dict[str, Scan], now: dict[str, Scan]) -> list[str]:
    """A shard that is being written again has not been removed: it counts as a change once it has settled."""
    unsettled = {path for scan in now.values() for path in scan.unsettled}
    settled = {split: Scan([one for one in scan.shards if one.path not in unsettled]) for split, scan in before.items()}
    return shard_changes(settled, now)


def changes_since(run: RunDir, planned: Planned, images: dict[str, Image]) -> list[str]:
    before, now = run.plan, planned.plan
    changes = fingerprint.changed_settings(before.settings, now.settings)
    if now.from_checkpoint not in ("", before.from_checkpoint):
        changes.append(f"--from-checkpoint {now.from_checkpoint}")
    for part, value in now.fingerprint.items():
        if before.fingerprint.get(part, value) == value:
            continue
        if part == "shards":
            changes += _settled_changes(parse_shard_table(text_of(run.shards)), planned.scans)
        elif part == fingerprint.UNCOMMITTED:
            files = differing_files(os.fsencode(text_of(run.git_diff)), planned.code.diff)
            changes.append(f"{part}: {some(files)}" if files else part)
        else:
            changes.append(part)
    known = read_history(run).images
    return changes + [f"image {name}" for name, image in images.items() if known.get(name, {}).get("id") != image.id]


def as_started(request: Request, stored: Plan) -> Request:
    """What the run was started with still holds on a resume, so it need not be typed again."""
    return request._replace(overrides=(*stored.overrides, *request.overrides), args=request.args or tuple(stored.args))


def check_resumable(
    run: RunDir, now: Plan, secrets: dict[str, str], findings: Findings, progress: Progress
) -> dict[str, Scan]:
    """Refuse other settings and changed shards, and warn of changed code. Returns the run's shards."""
    plan, config = run.plan, run.plan.config
    if changed := fingerprint.changed_settings(plan.settings, fingerprint.settings(now)):
        findings.add(
            f"--resume: the settings are not those of {run.label}. Restore them, or start a new run, "
            "which can take --from-checkpoint:" + "".join(f"\n  {change}" for change in changed)
        )
    stored = parse_shard_table(text_of(run.shards))
    if config.data and stored:
        found = read_data(config.workspace, replace(config.data, settle=0.0), Findings(), progress)
        if is_pinned(config.data):
            mine = {shard.path for scan in stored.values() for shard in scan.shards}
            found = {
                split: Scan([shard for shard in scan.shards if shard.path in mine]) for split, scan in found.items()
            }
        elif not all(scan.sound for scan in found.values()):
            read_data(config.workspace, config.data, findings, progress)
        if changed := shard_changes(stored, found):
            findings.add(
                f"--resume: the data has changed since {run.label} started ({'; '.join(changed)}). "
                "Restore it, or start a new run. With data.pin = true, new shards do not disturb a resume."
            )
    if os.path.isdir(config.workspace):
        code = read_code(config.workspace, plan.file, config.env_file, secrets)
        parts = fingerprint.code_parts(config, code)
        if changed := [part for part, value in parts.items() if plan.fingerprint.get(part, value) != value]:
            findings.warn(f"the code has changed since the run started ({', '.join(changed)}). Its build is reused.")
    return stored
