"""Records the state of the workspace's git checkout: its commit, and what is not committed.

git.diff has the changes to tracked files, binary ones too, and the untracked source files that git does not ignore,
also in submodules. The plan's `left_out_of_diff` names each changed file that it lacks, with the reason.
"""

import ast
import os
import re
import stat
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from containerrun.code.git import Change, Checkout, GitFailed, changes_in, checkout_at, head, top_of_checkout
from containerrun.code.listing import Source
from containerrun.config import sent
from containerrun.secrets import hiding
from containerrun.secrets.private_files import is_private, looks_secret
from containerrun.secrets.references import Secrets
from containerrun.text import some

DIFF_BYTES = 10_000_000
_LARGEST_UNTRACKED = 100_000
_MOST_COMPARED = 5 * DIFF_BYTES
_SHORTEST_SECRET = 8
_KEY = re.compile(rb"PRIVATE KEY-----\r?\n|hf_[A-Za-z]{34}|ghp_[A-Za-z0-9]{36}|AKIA[A-Z2-7]{16}")
_ENV_FILE, _SECRET_NAME, _PRIVATE, _HOLDS_SECRET = "the env_file", "named like a secret", "private", "holds a secret"
_TOO_LARGE, _UNREADABLE, _UNRECORDED = "too large", "unreadable", "in a checkout that the commit does not name"


class GitState(NamedTuple):
    commit: str = ""
    diff: bytes = b""
    left_out: Mapping[str, str] = {}
    """The changed files that the diff lacks, and why."""
    warning: str = ""
    is_unknown: bool = False
    """Whether git could not be asked."""


class _ChangedFile(NamedTuple):
    mode: int
    size: int
    content: bytes | None
    """None if it is too large to read, or cannot be read."""


def _read(path: str) -> _ChangedFile:
    try:
        found = os.lstat(path)
    except OSError:
        return _ChangedFile(0, 0, b"")
    is_link, content = stat.S_ISLNK(found.st_mode), None
    mode = 0o120000 if is_link else 0o100755 if found.st_mode & stat.S_IXUSR else 0o100644
    if is_link:
        content = os.fsencode(os.readlink(path))
    elif not stat.S_ISREG(found.st_mode):
        return _ChangedFile(0, 0, b"")
    elif found.st_size <= _MOST_COMPARED and os.access(path, os.R_OK):
        content = Path(path).read_bytes()
    return _ChangedFile(mode, found.st_size, content)


def _quoted(name: str) -> bytes:
    escaped = re.sub(rb'[\0-\37"\\]', lambda match: b"\\%03o" % match[0][0], raw := os.fsencode(name))
    return raw if escaped == raw else b'"%s"' % escaped


def _as_new_file(name: str, file: _ChangedFile) -> bytes:
    old, new = _quoted(f"a/{name}"), _quoted(f"b/{name}")
    patch = b"diff --git %s %s\nnew file mode %o\n" % (old, new, file.mode)
    if not file.content:
        return patch
    lines = file.content.removesuffix(b"\n").split(b"\n")
    patch += b"--- /dev/null\n+++ %s\n@@ -0,0 +1,%d @@\n+%s\n" % (new, len(lines), b"\n+".join(lines))
    return patch if file.content.endswith(b"\n") else patch + b"\\ No newline at end of file\n"


def _by_file(diff: bytes) -> dict[str, bytes]:
    parts: dict[str, bytes] = {}
    for part in re.split(rb"(?m)^(?=diff --git )", diff)[1:]:
        both = part[len(b"diff --git ") :].partition(b"\n")[0]
        if (name := both[: len(both) // 2]).startswith(b'"') and name.endswith(b'"'):
            name = ast.literal_eval(name.decode("latin-1")).encode("latin-1")  # git quotes as C and Python do
        key = os.fsdecode(name[2:])
        parts[key] = parts.get(key, b"") + part
    return parts


class _Diff:
    """Builds git.diff. Whole files go in or stay out, since a patch that is cut or blanked does not apply."""

    def __init__(self, workspace: str, top: str, secrets: Secrets) -> None:
        self._workspace, self._top = workspace, top
        self._secrets = [os.fsencode(value) for value in secrets.values() if len(value) >= _SHORTEST_SECRET]
        self._tracked: list[tuple[int, Change]] = []
        self._new: dict[str, bytes] = {}
        self._new_bytes = 0
        self.left_out: dict[str, str] = {}

    def _holds_secret(self, content: bytes) -> bool:
        return (
            any(secret in content for secret in self._secrets)
            or bool(_KEY.search(content))
            or hiding.holds_secret(content)
        )

    def _why_not(self, change: Change, file: _ChangedFile) -> str:
        if looks_secret(change.name):
            return _SECRET_NAME
        if is_private(self._workspace, change.name):
            return _PRIVATE
        if file.size > (_MOST_COMPARED if change.is_tracked else min(_LARGEST_UNTRACKED, DIFF_BYTES - self._new_bytes)):
            return _TOO_LARGE
        return _UNREADABLE if file.content is None else _HOLDS_SECRET if self._holds_secret(file.content) else ""

    def add(self, change: Change, file: _ChangedFile) -> None:
        if not change.checkout.is_recorded:
            self.left_out[change.checkout.prefix] = _UNRECORDED
        elif reason := self._why_not(change, file):
            self.left_out[change.name] = reason
        elif change.is_tracked:
            self._tracked.append((change.old_size + file.size, change))
        elif file.mode:
            self._new[change.name] = _as_new_file(self._top + change.name, file)
            self._new_bytes += file.size

    def _tracked_parts(self) -> dict[str, bytes]:
        room = _MOST_COMPARED
        names: dict[Checkout, list[str]] = {}
        for size, change in sorted(self._tracked):
            if (room := room - size) < 0:
                self.left_out[change.name] = _TOO_LARGE
            else:
                names.setdefault(change.checkout, []).append(change.name)
        parts = _by_file(b"".join(checkout.patch(its, self._top) for checkout, its in names.items()))
        # Git takes a name for the folder of that name too, so it may give more than was asked for.
        asked = (name for its in names.values() for name in its)
        return {name: parts[self._top + name] for name in asked if self._top + name in parts}

    def text(self) -> bytes:
        """Join the patches, smallest tracked files first, so that a data file does not displace the code."""
        kept, room = [], DIFF_BYTES
        for name, part in [*sorted(self._tracked_parts().items(), key=lambda item: len(item[1])), *self._new.items()]:
            if len(part) > room:
                self.left_out[name] = _TOO_LARGE
            elif self._holds_secret(part):
                self.left_out[name] = _HOLDS_SECRET
            elif name not in self.left_out:
                kept.append(part)
                room -= len(part)
        return b"".join(kept)


def _read_checkout(workspace: str, env_file: str, secrets: Secrets, source: Source | None) -> GitState:
    commit, top = head(workspace)
    diff, real = _Diff(workspace, top, secrets), os.path.realpath(workspace)
    env_names = (
        {os.path.relpath(env_file, workspace), os.path.relpath(os.path.realpath(env_file), real)} if env_file else ()
    )
    not_code = (top + name for name in (source.linked_folders(real) if source else ()))
    for change in sorted(changes_in(checkout_at(workspace, "", commit), not_code)):
        if change.name in env_names:
            diff.left_out[change.name] = _ENV_FILE
        else:
            diff.add(change, _read(os.path.join(workspace, change.name)))
    text, warning = diff.text(), ""
    if large := [name for name, reason in diff.left_out.items() if reason == _TOO_LARGE]:
        warning = (
            f"git.diff leaves out {some(large)}: it holds {DIFF_BYTES:,} bytes, and untracked files of up to "
            f"{_LARGEST_UNTRACKED:,}. Commit them, or have git ignore them."
        )
    if hidden := [f"{name} ({why})" for name, why in diff.left_out.items() if why in (_PRIVATE, _HOLDS_SECRET)]:
        fix = "If that is meant, have git ignore it."
        warning = f"{warning} git.diff leaves out {some(hidden)}, so that code is not on record. {fix}".strip()
    return GitState(commit, text, diff.left_out, warning)


def read_git_state(workspace: str, env_file: str, secrets: Secrets, source: Source | None = None) -> GitState:
    if state := sent.record_of(workspace).get("git"):  # the checkout is the sender's
        return GitState(**state | {"diff": os.fsencode(state["diff"])})
    if not (os.path.isdir(workspace) and top_of_checkout(os.path.realpath(workspace))):
        return GitState()
    try:
        return _read_checkout(workspace, env_file, secrets, source)
    except (GitFailed, OSError) as error:
        fix = f"The code is not recorded, and counts as changed, until `git status` works in {workspace}."
        return GitState(is_unknown=True, warning=f"git could not be asked: {str(error).rstrip('.')}. {fix}")
