"""Decides who may read our folders: nobody who could not read what they copy."""

import hmac
import os
import stat
from contextlib import suppress
from pathlib import Path
from shlex import quote

from containerrun.plan.model import Plan

_GROUP, _OTHERS = 0o070, 0o007


def state_folder() -> Path:
    given = os.environ.get("XDG_STATE_HOME", "")
    return Path(given if given.startswith("/") else os.path.expanduser("~/.local/state")) / "containerrun"


def make_state_folder() -> Path:
    """Make the state folder, closed to others: it holds builds, commands and errors of any workspace."""
    folder = state_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with suppress(OSError):  # some file systems have no modes
        if folder.stat().st_mode & (_GROUP | _OTHERS):
            folder.chmod(0o700)
    return folder


def run_dir_mode(plan: Plan) -> int:
    """Choose a new run directory's mode, before the umask. It shuts out whom the workspace or runs.toml does."""
    root, workspace = Path(plan.config.run_root).resolve(), Path(plan.config.workspace).resolve()
    above = root.stat()
    group = above.st_gid if above.st_mode & stat.S_ISGID else os.getegid()
    # A folder that is above the runs too guards them by itself.
    needs = {folder: 0o1 for folder in workspace.parents if not root.is_relative_to(folder)} | {workspace: 0o5}
    if not Path(plan.file).is_relative_to(state_folder().resolve()):
        needs[Path(plan.file)] = 0o4
    mode = 0o777
    for path, bits in needs.items():
        with suppress(OSError):
            found = path.stat()
            others_may = found.st_mode & bits == bits
            group_may = (found.st_mode >> 3) & bits == bits if found.st_gid == group else others_may
            mode &= ~((0 if others_may else _OTHERS) | (0 if group_may else _GROUP))
    return mode


def making_like(folder: Path) -> str:
    """Return a shell line that makes the folder on another host, with the mode that it has here."""
    return f"mkdir -p -m {folder.stat().st_mode & 0o777:o} {quote(str(folder))}"


def secret_mark(value: str) -> str:
    """Return a short mark that tells secrets apart, and reveals nothing to anyone who lacks this user's key."""
    key = make_state_folder() / "key"
    if not key.exists():
        new = key.with_name(f"key.{os.getpid()}")
        new.write_bytes(os.urandom(32))
        new.replace(key)
    return "." + hmac.digest(key.read_bytes(), os.fsencode(value), "sha256").hex()[:8]
