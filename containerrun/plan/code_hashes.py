"""Hashes of the workspace's files of code, by which a run without a snapshot notices that they have changed."""

import hashlib
import os
import stat
from collections import deque
from collections.abc import Iterator
from itertools import islice

from containerrun import limits
from containerrun.config.private_files import looks_secret
from containerrun.log import passed_over
from containerrun.plan.git_changes import GitFailed
from containerrun.plan.model import Plan
from containerrun.plan.source import git_files, in_checkout, is_code

# Every `up` pays for this, so it is bounded.
MOST_FILES, _MOST_BYTES = 5000, 32 << 20
_MOST_IN_A_FOLDER, _MOST_LISTED = 2000, 20_000
_NOT_SOURCE = {"pyvenv.cfg", "conda-meta", ".containerrun"}


def _walk(root: str, run_root: str) -> Iterator[str]:
    """Shallow files first."""
    folders = deque([""])
    while folders:
        prefix, entries = folders.popleft(), []
        with passed_over(OSError), os.scandir(f"{root}/{prefix}") as found:
            entries = list(islice(found, _MOST_IN_A_FOLDER))
        if prefix and any(entry.name in _NOT_SOURCE for entry in entries):
            continue
        for entry in entries:
            yield prefix + entry.name
            is_hidden = entry.name.startswith(".") or f"{root}/{prefix}{entry.name}" == run_root
            if not is_hidden and entry.is_dir(follow_symlinks=False):
                folders.append(f"{prefix}{entry.name}/")


def _candidates(plan: Plan) -> dict[str, bool]:
    """By name: whether git tracks it."""
    root = plan.config.workspace
    if in_checkout(os.path.realpath(root)):
        with passed_over(GitFailed):  # pre-flight has warned of it
            found = dict.fromkeys(git_files(root, "--others", "--exclude-standard")[:_MOST_LISTED], False)
            if found := found | dict.fromkeys(git_files(root, "--recurse-submodules"), True):
                return found
    return dict.fromkeys(islice(_walk(root, plan.config.run_root), _MOST_LISTED), False)


def hash_file(path: str) -> str:
    """Empty for one that cannot be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError:
        return ""


def code_hashes(plan: Plan) -> dict[str, str]:
    """By name. Sources come first, then scripts with no suffix and whatever else git tracks."""
    config, root, found = plan.config, plan.config.workspace, _candidates(plan)
    left_out = [
        plan.file,
        config.env_file,
        *(f"{root}/{name}" for name in (config.build.outputs if config.build else ())),
    ]
    left_out = [os.path.relpath(path, root) for path in left_out if path]
    hashes: dict[str, str] = {}
    room = _MOST_BYTES
    for name in sorted(found, key=lambda name: (not is_code(name), not found[name])):
        is_plain = is_code(name, found[name])
        if "\n" in name or not (is_plain or "." not in os.path.basename(name)) or looks_secret(name):
            continue
        if any(name == other or name.startswith(other + "/") for other in left_out):
            continue
        with passed_over(OSError):
            about = os.lstat(path := f"{root}/{name}")
            is_small = stat.S_ISREG(about.st_mode) and about.st_size <= min(room, limits.UNTRACKED_BYTES)
            if is_small and (is_plain or about.st_mode & stat.S_IXUSR):
                hashes[name], room = hash_file(path), room - about.st_size
        if len(hashes) == MOST_FILES:
            break
    return hashes


def differing(root: str, hashes: dict[str, str]) -> list[str]:
    return [name for name, known in hashes.items() if hash_file(f"{root}/{name}") != known]


def differing_in_listing(listing: list[str], hashes: dict[str, str]) -> list[str]:
    """`listing` is the lines of sha256sum, which puts a backslash before one whose name it has escaped."""
    found = {(line[66:], line[:64]) for line in listing}
    escaped = {line[1:65] for line in listing if line.startswith("\\")}
    return [name for name, known in hashes.items() if (name, known) not in found and known not in escaped]
