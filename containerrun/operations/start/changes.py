"""Finds what has changed since an earlier run, for `--if-changed`, `plan` and `--resume`.

The comparison is with the last success, so a night that failed is tried again. The choice of cards, secrets, hooks,
`schedule`, `keep` and `previous_checkpoint` are no change of the settings. Under Slurm, images are found inside the
job, so a new one is not noticed.
"""

import os

from msgspec.structs import replace

from containerrun.code import hashes
from containerrun.code.inputs import InputChanges
from containerrun.code.model import CODE_CHANGED, LiveCode, attempts_with_this_code, edited_since_frozen
from containerrun.config.schema import Data
from containerrun.errors import Error, Findings
from containerrun.log import passed_over
from containerrun.nodes.runtimes.base import Image
from containerrun.operations.start.planning import Planned
from containerrun.plan import dotted_keys
from containerrun.plan.data.shards import (
    Progress,
    Scan,
    is_pinned,
    only_stored,
    parse_shard_table,
    read_data,
    shard_changes,
)
from containerrun.plan.model import Plan
from containerrun.plan.suggested import start_command
from containerrun.record import index, links
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir, text_of
from containerrun.record.states import SUCCEEDED
from containerrun.text import printable, some


def last_success(plan: Plan) -> RunDir | None:
    runs = index.runs_of(plan.identity, plan.config.run_root)
    return next((run for run in runs if read_history(run).outcome == SUCCEEDED), None)


def _data_changes(run: RunDir, planned: Planned) -> list[str]:
    data, now = planned.plan.config.data, planned.scans
    if data and data.after and (data.only_new or planned.plan.config.if_changed):
        return [f"the data, which is known only after stage {data.after}"]
    if run.plan.fingerprint.get("shards") == planned.plan.fingerprint.get("shards"):
        return []
    before = parse_shard_table(text_of(run.shards))
    # A shard that waits has not been removed: it counts as a change once it can be used.
    left_out = {path for scan in now.values() for path in scan.unsettled + scan.too_small}
    before = {split: Scan([old for old in scan.shards if old.path not in left_out]) for split, scan in before.items()}
    if data and data.only_new and links.is_promoted(run) and "train" in now:
        # All of its shards are seen, so whatever is left to train on is new.
        return shard_changes(before | {"train": Scan()}, now)
    return shard_changes(before, now)


def _changed_parts(stored: Plan, parts: dict[str, str]) -> list[str]:
    return [part for part, value in parts.items() if stored.fingerprint.get(part, value) != value]


def _code_changes(run: RunDir, planned: Planned) -> list[str]:
    parts = _changed_parts(run.plan, planned.plan.fingerprint)
    found = [part for part in parts if part not in ("shards", hashes.REQUIRED_FOLDERS)]
    return found + ["the code, about which git could not be asked"] * planned.git.is_unknown


def changes_since(run: RunDir, planned: Planned, images: dict[str, Image]) -> list[str]:
    """List the changes that `if_changed` counts. There are none on a night with too little to train on."""
    if planned.selection.too_little:
        return []
    before, now, known = run.plan, planned.plan, read_history(run).images
    found = {
        "settings": dotted_keys.changed_settings(before.settings, now.settings),
        "data": _data_changes(run, planned),
        "code": _code_changes(run, planned),
        "image": [f"image {name}" for name, image in images.items() if name not in known or known[name].id != image.id],
    }
    if now.from_checkpoint not in ("", before.from_checkpoint):
        found["settings"].append(f"--from-checkpoint {now.from_checkpoint}")
    if now.after not in ("", before.after):
        found["settings"].append(f"--after {now.after}")
    old_folders, folders = (plan.fingerprint.get(hashes.REQUIRED_FOLDERS) for plan in (before, now))
    if hashes.REQUIRED in found["code"] and old_folders != folders:
        found["data"].append(hashes.REQUIRED)
    counted = now.config.if_changed or found
    if planned.source:
        files = InputChanges(run, now, planned.source)
        found["code"] += files.code() if "code" in counted else []
        found["data"] += files.data() if "data" in counted else []
    return list(dict.fromkeys(change for kind in found if kind in counted for change in found[kind]))


def check_shards_are_unchanged(run: RunDir, findings: Findings, progress: Progress, data: Data) -> dict[str, Scan]:
    """Refuse a resume whose shards have changed, and return them. `data` is the table that it is to go on with."""
    if not (stored := parse_shard_table(text_of(run.shards))):
        return stored
    found = read_data(run.data_folder, replace(data, settle=0.0), Findings(), progress)
    if is_pinned(data):
        found = only_stored(found, stored)
    elif not all(scan.sound for scan in found.values()):
        read_data(run.data_folder, data, findings, progress)
    if changed := shard_changes(stored, found):
        findings.add(
            f"--resume: the data has changed since {run.label} started ({'; '.join(changed)}). "
            "Restore it, or start a new run. With data.pin = true, new shards do not disturb a resume."
        )
    return stored


def check_code_is_unchanged(run: RunDir, history: History, findings: Findings) -> None:
    """Check the code of a resume without `--new-code`. Other hosts' files are compared when its attempt begins."""
    plan = run.plan
    if plan.config.snapshot:
        with passed_over(Error):  # the run needs only its own copy
            if files := edited_since_frozen(run):
                findings.warn(f"the run goes on with its frozen code. To take today's {some(files)}, add --new-code.")
    elif os.path.isdir(plan.config.workspace):
        code = LiveCode(run)
        names = code.not_run_yet(code.changed())
        if names and code.is_binding and attempts_with_this_code(history):
            findings.add(
                f"--resume: {printable(some(names))} changed since {run.label} started ({CODE_CHANGED}). Restore the "
                f"code, or go on with today's: `{start_command(plan, 'up', '--resume', '--new-code')}`."
            )
        elif changed := names or _changed_parts(plan, hashes.code_parts(plan.config)):
            findings.warn(
                f"the code has changed since the run started ({some(changed)}). Its build is reused. "
                "To record the code and build again, add --new-code."
            )
