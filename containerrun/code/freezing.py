"""Gives a run its code, from the workspace or from another run, and records it."""

import os
import re
import shutil
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from containerrun.code import hashes, inputs, snapshot
from containerrun.code.git import GitFailed, git, head
from containerrun.code.git_record import GitState, read_git_state
from containerrun.code.listing import Source, is_current, list_source
from containerrun.code.model import Code
from containerrun.code.walking import levels_up
from containerrun.errors import Error
from containerrun.plan.model import Plan
from containerrun.record import event_log, events
from containerrun.record.layout import RunDir, size_of, text_of, write_whole
from containerrun.secrets.references import Secrets
from containerrun.text import printable, some

_FREEZE_TRIES = 4
_FRESH = "code.new"


class NewCode(NamedTuple):
    """The workspace's code at one moment, before it is in a run's record."""

    plan: Plan
    """With the commit and the hashes of that moment."""
    source: Source | None
    state: GitState
    frozen: Code | None = None


def from_workspace(run: RunDir, plan: Plan, source: Source | None, state: GitState, secrets: Secrets) -> Plan:
    """Record a new run's code, and freeze it if the run has a snapshot. `source` and `state` are pre-flight's."""
    new = NewCode(plan, source, state)
    return _record(run, _freeze(new, secrets, run.code) if plan.config.snapshot else new)


def from_run(origin: RunDir, run: RunDir, plan: Plan, source: Source | None) -> Plan:
    """Give a new run another run's code, and with it what that run recorded of its checkout."""
    old = origin.plan
    frozen = snapshot.copy_from(origin, run) if old.config.snapshot else _restore_from_git(origin, run)
    own = ("shards", hashes.REQUIRED, hashes.REQUIRED_FOLDERS)
    parts = plan.fingerprint | {part: value for part, value in old.fingerprint.items() if part not in own}
    plan = replace(plan, git_commit=old.git_commit, fingerprint=parts, left_out_of_diff=old.left_out_of_diff)
    state = GitState(old.git_commit, os.fsencode(text_of(origin.git_diff)))
    return _record(run, NewCode(plan, source, state, frozen))


def prepare_new_code(run: RunDir, plan: Plan, secrets: Secrets) -> NewCode:
    """Take today's code for `--new-code`, without yet changing the run's tree or its record."""
    new = _look(plan, secrets)
    discard_new_code(run)
    return _freeze(new, secrets, run.private / _FRESH) if plan.config.snapshot else new


def discard_new_code(run: RunDir) -> None:
    snapshot.remove_tree(run.private / _FRESH)


def take_new_code(run: RunDir, new: NewCode, attic: Path, undo: ExitStack | None = None) -> Plan:
    """Put the prepared code in the place of the run's, which is moved to `attic`. `undo` can reverse it."""
    undo = undo or ExitStack()
    for file in (run.git_diff, run.host_meta, run.private / inputs.FILE, *[run.code_manifest] * (not new.frozen)):
        if file.exists():
            undo.callback(os.utime, file, ns=(file.stat().st_atime_ns, file.stat().st_mtime_ns))
            undo.callback(write_whole, file, file.read_bytes())
        else:
            undo.callback(file.unlink, missing_ok=True)
    if new.frozen:
        fresh = run.private / _FRESH
        placed = snapshot.replace_code(run, Code.read(run), new.frozen, fresh, attic / run.code.name, undo)
        new = new._replace(frozen=placed)
    if run.git_diff.exists():
        os.replace(run.git_diff, attic / run.git_diff.name)
        undo.callback((attic / run.git_diff.name).unlink)
    return _record(run, new)


def _record(run: RunDir, new: NewCode) -> Plan:
    plan, source, state, frozen = new
    if frozen:
        frozen.write(run)
    if state.commit or state.diff:
        run.git_diff.write_bytes(state.diff)
    inputs.write(run, plan, source, frozen)
    if plan.git_commit != run.plan.git_commit and (meta := text_of(run.host_meta)):
        write_whole(run.host_meta, re.sub(r"(?m)^git_commit=.*", f"git_commit={plan.git_commit}", meta, count=1))
    return plan


def _look(plan: Plan, secrets: Secrets) -> NewCode:
    config = plan.config
    source = list_source(plan) if config.snapshot or os.path.isdir(config.workspace) else None
    state = read_git_state(config.workspace, config.env_file, secrets, source)
    left_out = {printable(name): why for name, why in state.left_out.items()}
    parts = plan.fingerprint | hashes.code_parts(config)
    return NewCode(replace(plan, git_commit=state.commit, fingerprint=parts, left_out_of_diff=left_out), source, state)


def _freeze(new: NewCode, secrets: Secrets, tree: Path) -> NewCode:
    """Copy the source to `tree`, and again if it changes meanwhile. What is copied may be newer than was checked."""
    workspace = new.plan.config.workspace
    for _ in range(_FREEZE_TRIES):
        with suppress(FileNotFoundError):  # a file has gone, so the source is listed again
            if new.source:
                frozen = snapshot.copy_source(workspace, new.source, tree)
                if is_current(new.source, new.plan):
                    return new._replace(frozen=frozen)
        snapshot.remove_tree(tree)
        new = _look(new.plan, secrets)
    raise Error(f"snapshot: the files in {workspace} keep changing while they are copied. Try again.")


def _check_out(origin: RunDir, clone: Path) -> str:
    """Clone the run's commit and apply its diff. Returns the workspace's counterpart in the clone."""
    workspace = origin.plan.config.workspace
    top = os.fsdecode(git(workspace, "rev-parse", "--show-toplevel")).removesuffix("\n")
    git(workspace, "clone", "-q", "--shared", "--no-checkout", "--template=", top, str(clone))
    git(str(clone), "checkout", "-q", "--detach", origin.plan.git_commit)
    _add_submodules(top, clone)
    if size_of(origin.git_diff):
        git(str(clone), "apply", "--whitespace=nowarn", str(origin.git_diff))
    return str(clone / head(workspace)[1])


def _add_submodules(top: str, clone: Path) -> None:
    for line in os.fsdecode(git(str(clone), "ls-files", "-z", "--stage")).split("\0"):
        about, _, name = line.partition("\t")
        if about.startswith("160000 ") and os.path.exists(f"{top}/{name}/.git"):
            git(top, "clone", "-q", "--shared", "--no-checkout", "--template=", f"{top}/{name}", str(clone / name))
            git(str(clone / name), "checkout", "-q", "--detach", about.split()[1])
            _add_submodules(f"{top}/{name}", clone / name)


def _completed(source: Source, plan: Plan) -> tuple[Source, list[str]]:
    """Add from the workspace what the commit lacks, such as data and .venv. The list is its files to copy."""
    live = list_source(plan)
    # The clone is about to be removed, so nothing may lead into it, and what is above it is the run directory's.
    files = {name: file for name, file in source.files.items() if not levels_up(name)}
    large = {name: file for name, file in source.large.items() if not levels_up(name)}
    folders = {name: mode for name, mode in source.folders.items() if not levels_up(name)}
    links = {name: target for name, target in source.links.items() if not os.path.isabs(target)}
    own = {*files, *large, *folders, *links}
    # A file that git tracks now, and that the commit lacks, had yet to be written.
    own |= {name for name, file in (live.files | live.large).items() if file.tracked and not levels_up(name)}
    links |= {name: target for name, target in live.links.items() if name not in own}
    folders |= {name: mode for name, mode in live.folders.items() if name not in own}
    tops = [top for top in live.checkouts if top in folders or levels_up(top)]
    others = [name for name in (*live.files, *live.large) if name not in own and name not in links]
    return Source(files, dict(sorted(folders.items())), links, large, tops, [], live.place), others


def _copy_restored(restored: str, plan: Plan, run: RunDir) -> Code:
    root = plan.config.workspace
    source, others = _completed(list_source(replace(plan, config=replace(plan.config, workspace=restored))), plan)
    code = snapshot.copy_source(restored, source._replace(checkouts=[]), run.code)
    for name in others:
        with suppress(FileNotFoundError):
            code.files[name] = snapshot.copy_file(f"{root}/{name}", f"{run.code}/{name}")
    code.untracked.extend(others)
    code.checkouts.extend(snapshot.add_own_git(root, source, run.code))
    return code


def _restore_from_git(origin: RunDir, run: RunDir) -> Code:
    """Make a snapshot from the commit and git.diff of a run that had none, and warn of what cannot be restored."""
    plan, clone = origin.plan, run.private / "checkout"

    def warn(message: str) -> None:
        event_log.append(run, events.Warned(printable(message)))

    try:
        if not plan.git_commit:
            raise GitFailed("it has neither a snapshot nor a commit")
        code = _copy_restored(_check_out(origin, clone).rstrip("/"), plan, run)
    except GitFailed as error:
        warn(f"cannot restore the code of {origin.label}, so the workspace's is used: {error}")
        code = snapshot.copy_source(plan.config.workspace, list_source(plan), run.code)
    finally:
        shutil.rmtree(clone, ignore_errors=True)
    had = Code.read(origin)
    if files := had.altered(run.code, had.watched) if had.watched else list(plan.left_out_of_diff):
        warn(f"cannot restore {some(files)} as {origin.label} had it")
    return code
