"""Making a snapshot for a run that had none, from its commit and its git.diff."""

import os
import shutil
from pathlib import Path

from msgspec.structs import replace

from containerrun.plan.code_hashes import differing
from containerrun.plan.git_changes import GitFailed, git, head
from containerrun.plan.model import Plan
from containerrun.plan.source import Source, list_source
from containerrun.record import event_log, events, snapshot
from containerrun.record.layout import RunDir, size_of
from containerrun.text import printable, some


def _check_out(origin: RunDir, clone: Path) -> str:
    """Returns the workspace's counterpart in the clone. The user's own checkout is only read."""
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


def _with_links(source: Source, plan: Plan, restored: str) -> Source:
    """What the commit does not hold, such as data and .venv, is the workspace's."""
    root, live = plan.config.workspace, list_source(plan)
    links = {name: f"{root}/{name}" for name in (*live.links, *live.folders, *live.files)}
    # A file that git tracks now, and that the commit lacks, had yet to be written.
    later = {name for name, file in live.files.items() if file.tracked}
    later |= {str(folder) for name in later for folder in Path(name).parents}
    links = {name: target for name, target in links.items() if name not in later}
    links |= {name: target.replace(restored, root, 1) for name, target in source.links.items()}
    own = {*source.files, *source.folders}
    folders = {name: mode for name, mode in live.folders.items() if name in later} | source.folders
    links = {name: target for name, target in links.items() if name not in own and os.path.dirname(name) in folders}
    return Source(source.files, dict(sorted(folders.items())), links)


def from_git(origin: RunDir, run: RunDir) -> snapshot.Manifest:
    """Fill `run`'s tree with the code of `origin`, and warn of what could not be restored."""
    plan, clone = origin.plan, run.private / "checkout"

    def warn(message: str) -> None:
        event_log.append(run, events.Warned(printable(message)))

    try:
        if not plan.git_commit:
            raise GitFailed("it has neither a snapshot nor a commit")
        restored = _check_out(origin, clone).rstrip("/")
        source = list_source(replace(plan, config=replace(plan.config, workspace=restored)))
        manifest = snapshot.copy_source(restored, _with_links(source, plan, restored), run.code)
    except GitFailed as error:
        warn(f"cannot restore the code of {origin.label}, so the workspace's is used: {error}")
        manifest = snapshot.copy_source(plan.config.workspace, list_source(plan), run.code)
    finally:
        shutil.rmtree(clone, ignore_errors=True)
    hashes = snapshot.read_hashes(origin)
    if files := differing(str(run.code), hashes) if hashes else list(plan.left_out_of_diff):
        warn(f"cannot restore {some(files)} as {origin.label} had it")
    return manifest
