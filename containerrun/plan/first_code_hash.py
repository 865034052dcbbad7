"""The hash of uncommitted changes as the first release made it, for comparing with the runs that it recorded.

It must not change, blind spots and all: any other value would make every nightly train again after an upgrade.
"""

import os
import re
import subprocess

from containerrun.plan.model import digest

_SOURCE = re.compile(r"(\.(py|sh|c|cc|cpp|cu|cuh|h|hpp|mk|toml|ya?ml|cfg|ini)|(^|/)(Makefile|Dockerfile))$")
_LARGEST_UNTRACKED = 100_000
_MOST_UNTRACKED = 500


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


def _by_file(diff: bytes) -> list[bytes]:
    return re.split(rb"(?m)^(?=diff --git )", diff)


def first_code_hash(workspace: str, commit: str, config_file: str, env_file: str) -> str:
    options = ["--no-color", "--no-ext-diff", "--relative", "--src-prefix=a/", "--dst-prefix=b/"]
    tracked = _git(workspace, "diff", *options, "HEAD") if commit else b""
    names = _git(workspace, "ls-files", "-z", "--others", "--exclude-standard").split(b"\0")
    untracked = [name for name in names if _SOURCE.search(os.fsdecode(name))][:_MOST_UNTRACKED]
    parts = _by_file(tracked) + [_as_new_file(workspace, name) for name in untracked]
    paths = [os.fsencode(os.path.relpath(path, workspace)) for path in (config_file, env_file) if path]
    left_out = tuple(b"diff --git a/%s " % path for path in paths)
    return digest(b"".join(part for part in parts if not part.startswith(left_out)))
