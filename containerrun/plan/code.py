"""The state of the workspace's git checkout: its commit, and what is not committed."""

import os
import re
import subprocess
from typing import NamedTuple

from containerrun.plan.model import digest

_SOURCE = re.compile(r"(\.(py|sh|c|cc|cpp|cu|cuh|h|hpp|mk|toml|ya?ml|cfg|ini)|(^|/)(Makefile|Dockerfile))$")
_LARGEST_UNTRACKED = 100_000
_MOST_UNTRACKED = 500


class Code(NamedTuple):
    commit: str = ""
    diff: bytes = b""
    diff_hash: str = ""


def _git(workspace: str, *words: str) -> bytes:
    try:
        command = ["git", "--no-optional-locks", "-c", "core.quotePath=false", "-C", workspace, *words]
        done = subprocess.run(command, capture_output=True, stdin=subprocess.DEVNULL, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return done.stdout if done.returncode == 0 else b""


def _as_new_file(workspace: str, name: bytes) -> bytes:
    path = os.path.join(os.fsencode(workspace), name)
    try:
        if os.path.islink(path) or not 0 < os.path.getsize(path) <= _LARGEST_UNTRACKED or b"\n" in name:
            return b""
        with open(path, "rb") as file:
            lines = file.readlines()
    except OSError:
        return b""
    mode = b"100755" if os.access(path, os.X_OK) else b"100644"
    head = b"diff --git a/%s b/%s\nnew file mode %s\n--- /dev/null\n+++ b/%s\n" % (name, name, mode, name)
    end = b"" if lines[-1].endswith(b"\n") else b"\n\\ No newline at end of file\n"
    return head + b"@@ -0,0 +1,%d @@\n" % len(lines) + b"".join(b"+" + line for line in lines) + end


def _is_checkout(folder: str) -> bool:
    return os.path.exists(os.path.join(folder, ".git")) or (folder != "/" and _is_checkout(os.path.dirname(folder)))


def _by_file(diff: bytes) -> list[bytes]:
    return re.split(rb"(?m)^(?=diff --git )", diff)


def differing_files(before: bytes, after: bytes) -> list[str]:
    """The files on which two diffs disagree."""
    heads = (re.match(rb'diff --git "?a/(.*?)"? "?b/', part) for part in {*_by_file(before)} ^ {*_by_file(after)})
    return sorted({os.fsdecode(head[1]) for head in heads if head})


def read_code(workspace: str, config_file: str, env_file: str, secrets: dict[str, str]) -> Code:
    if not _is_checkout(os.path.realpath(workspace)):
        return Code()
    commit = _git(workspace, "rev-parse", "--verify", "-q", "HEAD").decode().strip()
    options = ["--no-color", "--no-ext-diff", "--relative", "--src-prefix=a/", "--dst-prefix=b/"]
    tracked = _git(workspace, "diff", *options, "HEAD") if commit else b""
    names = _git(workspace, "ls-files", "-z", "--others", "--exclude-standard").split(b"\0")
    untracked = [name for name in names if _SOURCE.search(os.fsdecode(name))][:_MOST_UNTRACKED]
    parts = _by_file(tracked) + [_as_new_file(workspace, name) for name in untracked]

    def without(parts: list[bytes], path: str) -> list[bytes]:
        start = b"diff --git a/%s " % os.fsencode(os.path.relpath(path, workspace)) if path else b"\0"
        return [part for part in parts if not part.startswith(start)]

    parts = without(parts, env_file)
    diff = b"".join(parts)
    for value in secrets.values():
        diff = diff.replace(os.fsencode(value), b"[secret]") if len(value) >= 8 else diff
    # runs.toml counts through its settings, so that editing a hook or another run is no change.
    return Code(commit, diff, digest(b"".join(without(parts, config_file))))
