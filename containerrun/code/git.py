"""Asks git which files differ from the last commit, and gives a snapshot a `.git` of its own."""

import glob
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from containerrun.config import sent
from containerrun.errors import Error

_SOURCE = re.compile(r"(\.(py|sh|c|cc|cpp|cu|cuh|h|hpp|mk|toml|ya?ml|cfg|ini)|(^|/)(Makefile|Dockerfile))$")
_SUBMODULE = "160000"
_TIMEOUT = 60
_NAMES_A_CALL = 200
_MOST_SKIPPED = 5000
_DIFF = ("diff", "--no-color", "--no-ext-diff", "--no-textconv", "--no-renames", "--relative")
# Git sets the first three for its hooks, and they would point every question at that one repository.
_UNSET = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_DIFF_OPTS")


class GitFailed(Error):
    pass


def git(folder: str, *words: str, stdin: str = "", worst_code: int = 0) -> bytes:
    settings = ["-c", "core.quotePath=false", "-c", "diff.autoRefreshIndex=true"]
    command = ["git", "--no-optional-locks", "--literal-pathspecs", *settings, "-C", folder, *words]
    env = {name: value for name, value in os.environ.items() if name not in _UNSET}
    try:
        done = subprocess.run(command, capture_output=True, input=stdin.encode(), env=env, timeout=_TIMEOUT)
    except OSError as error:
        raise GitFailed(f"cannot run git: {error.strerror}") from None
    except subprocess.TimeoutExpired:
        raise GitFailed(f"git {words[0]} took over {_TIMEOUT} s in {folder}") from None
    if not 0 <= done.returncode <= worst_code:
        said = " ".join(done.stderr.decode(errors="replace").split())[:400]
        raise GitFailed(said or f"git {words[0]} exited with code {done.returncode} in {folder}")
    return done.stdout


def _fields(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def _as_pattern(path: str) -> str:
    """Return the ignore pattern that matches just this path from the top of a checkout."""
    return "/" + re.sub(r"[][*?\\ ]", r"\\\g<0>", path)


def top_of_checkout(folder: str) -> str:
    """Return the top of the checkout that a folder is in, or nothing."""
    if os.path.exists(f"{folder}/.git"):
        return folder
    return "" if folder == "/" or os.path.isdir(f"{folder}/{sent.MARK}") else top_of_checkout(os.path.dirname(folder))


def tracked_files(folder: str) -> list[str]:
    try:
        return [name.rstrip("/") for name in _fields(git(folder, "ls-files", "-z"))]
    except GitFailed:  # pre-flight warns of that, and a snapshot is whole without it
        return []


def head(folder: str) -> tuple[str, str]:
    """Return the commit, empty before the first, and the folder's path from the top of its checkout."""
    said = os.fsdecode(git(folder, "rev-parse", "--show-prefix", "--verify", "-q", "HEAD", worst_code=1))
    prefix, _, commit = said.partition("\n")
    return commit.strip(), prefix


class Checkout(NamedTuple):
    folder: str
    prefix: str
    """Its path from the workspace: empty, or ending in a slash."""
    base: str
    """What its files are compared with. For a submodule, the commit that the outer commit names."""
    is_recorded: bool = True
    """Whether the workspace's commit leads to `base`, so that a patch has something to apply to."""

    def patch(self, names: list[str], top: str) -> bytes:
        """Return the diff of these files. `top` is the workspace's path from the top of its checkout."""
        options = ["--binary", "-U3", f"--src-prefix=a/{top}{self.prefix}", f"--dst-prefix=b/{top}{self.prefix}"]
        inner = [name.removeprefix(self.prefix) for name in names]
        batches = (inner[start : start + _NAMES_A_CALL] for start in range(0, len(inner), _NAMES_A_CALL))
        return b"".join(git(self.folder, *_DIFF, *options, self.base, "--", *batch) for batch in batches)


class Change(NamedTuple):
    name: str
    """From the workspace. With a slash at its end, it is a checkout that the outer commit does not name."""
    checkout: Checkout
    is_tracked: bool = False
    old_size: int = 0


def checkout_at(folder: str, prefix: str, commit: str, *, is_recorded: bool = True) -> Checkout:
    base = commit or git(folder, "hash-object", "-t", "tree", os.devnull).decode().strip()
    return Checkout(folder, prefix, base, is_recorded)


def _inner_changes(outer: Checkout, name: str, commit: str) -> Iterator[Change]:
    folder, prefix = os.path.join(outer.folder, name), f"{outer.prefix}{name}/"
    if not os.path.exists(os.path.join(folder, ".git")):
        yield Change(prefix, Checkout(folder, prefix, "removed", is_recorded=False))
    elif commit and git(folder, "rev-parse", "--verify", "-q", f"{commit}^{{commit}}", worst_code=1):
        yield from changes_in(Checkout(folder, prefix, commit, outer.is_recorded))
    else:
        yield Change(prefix, inner := checkout_at(folder, prefix, head(folder)[0], is_recorded=False))
        yield from changes_in(inner)


def changes_in(checkout: Checkout, not_code: Iterable[str] = ()) -> Iterator[Change]:
    """Yield tracked files that differ, and untracked source files that git does not ignore.

    `not_code` are paths from the top of the checkout, whose millions of files need not be listed.
    """
    folder, blobs = checkout.folder, {}
    fields = _fields(git(folder, *_DIFF, "--raw", "-z", "--no-abbrev", "--ignore-submodules=none", checkout.base, "--"))
    for line, name in zip(fields[::2], fields[1::2], strict=True):
        old_mode, new_mode, old, *_ = line.removeprefix(":").split()
        if _SUBMODULE in (old_mode, new_mode):
            yield from _inner_changes(checkout, name, old if old_mode == _SUBMODULE else "")
        else:
            blobs[name] = old
    asked = "".join(f"{blob}\n" for blob in blobs.values())
    sizes = git(folder, "cat-file", "--batch-check=%(objectsize)", stdin=asked).splitlines() if blobs else []
    for name, size in zip(blobs, sizes, strict=True):
        yield Change(checkout.prefix + name, checkout, True, int(size) if size.isdigit() else 0)

    skipped = ["--exclude=" + _as_pattern(path) for path in islice(not_code, _MOST_SKIPPED)]
    untracked = _fields(git(folder, "ls-files", "-z", "--others", "--exclude-standard", *skipped))
    environments = tuple(name.removesuffix("pyvenv.cfg") for name in untracked if name.endswith("/pyvenv.cfg"))
    for name in (name for name in untracked if not name.startswith(environments)):
        if name.endswith("/"):
            yield from _inner_changes(checkout, name[:-1], "")
        elif _SOURCE.search(name):
            yield Change(checkout.prefix + name, checkout)


def _quoted(path: str) -> str:
    return '"' + path.replace("\\", "\\\\").replace('"', '\\"').replace("\n", "\\n") + '"'


def _settings(common: str, is_sha256: bool) -> str:
    """Return git's config. The user's is included and not copied, since a remote's address may hold a password."""
    version = "repositoryformatversion = 1\n[extensions]\nobjectformat = sha256" if is_sha256 else ""
    return f"""[include]
path = {_quoted(f"{common}/config")}
[core]
bare = false
fsmonitor = false
untrackedCache = false
sparseCheckout = false
{version or "repositoryformatversion = 0"}
[gc]
auto = 0
[lfs]
storage = {_quoted(f"{common}/lfs")}
"""


def _hide_what_is_not_copied(workspace: str, top: str, copy: Path, copied: set[str], links: dict[str, str]) -> None:
    """Keep git from taking a link, or a file that a monorepo's other project has, for a change."""
    real = os.path.realpath(workspace)
    inside = os.path.normpath(os.path.join(real, top))
    with (copy / ".git/info/exclude").open("a", errors="surrogateescape") as file:
        for name in (name for name, target in links.items() if os.path.isabs(target) and "\n" not in name):
            if not (name := os.path.relpath(os.path.join(real, name), inside)).startswith("../"):
                file.write("\n" + _as_pattern(name))
    hidden = []
    for line in _fields(git(str(copy), "ls-files", "-z", "--stage")):
        about, _, inner = line.partition("\t")
        name = os.path.relpath(f"{inside}/{inner}", real) if top else inner
        is_whole = name in copied and not about.startswith("120000")
        if about.endswith(" 0") and not is_whole and (name.startswith("../") or os.path.lexists(f"{real}/{name}")):
            hidden.append(inner)
    for start in range(0, len(hidden), 1000):
        git(str(copy), "update-index", "--skip-worktree", "--", *hidden[start : start + 1000])


def give_own_git(workspace: str, top: str, tree: Path, copied: set[str], links: dict[str, str]) -> bool:
    """Make a `.git` in `tree` that has the checkout's commit, branches and index, and borrows its objects.

    `top` is the checkout's path from the workspace. Returns False if git cannot read it.
    """
    checkout, own = os.path.join(workspace, top), tree / top / ".git"
    try:
        places = git(checkout, "rev-parse", "--absolute-git-dir", "--git-common-dir")
        private, common = os.fsdecode(places).splitlines()
        branch = git(checkout, "symbolic-ref", "-q", "HEAD", worst_code=1)
        references = git(checkout, "show-ref", "--head", worst_code=1).splitlines(keepends=True)
    except (GitFailed, ValueError):
        return False
    common = os.path.normpath(os.path.join(checkout if top[:2] != ".." else os.path.realpath(checkout), common))
    commit = references.pop(0).split()[0] if references and references[0].endswith(b" HEAD\n") else b""
    own.mkdir(os.stat(private).st_mode & 0o777 | 0o700)
    for folder in ("objects/info", "refs", "info"):
        (own / folder).mkdir(parents=True)
    (own / "HEAD").write_bytes(b"ref: " + branch if branch else commit + b"\n")
    (own / "packed-refs").write_bytes(b"".join(references))
    (own / "config").write_bytes(os.fsencode(_settings(common, len(commit) == 64)))
    (own / "objects/info/alternates").write_bytes(os.fsencode(f"{common}/objects\n"))
    shared_indexes = glob.glob("sharedindex.*", root_dir=private)
    for folder, names in ((private, ["index", *shared_indexes]), (common, ["shallow", "info/exclude"])):
        for name in names:
            with suppress(FileNotFoundError):
                shutil.copyfile(f"{folder}/{name}", own / name)
    with suppress(GitFailed):  # the commit is right even so
        _hide_what_is_not_copied(workspace, top, own.parent, copied, links)
    return True
