"""Which of the workspace's files a snapshot copies, and which it reaches through links."""

import fnmatch
import os
import re
import stat
from collections.abc import Iterator
from typing import NamedTuple

from containerrun import limits
from containerrun.config.private_files import looks_secret
from containerrun.errors import Error
from containerrun.plan.git_changes import GitFailed, git
from containerrun.plan.model import Plan
from containerrun.plan.paths import is_within
from containerrun.text import size

_CODE = re.compile(
    r"(\.(py|pyx|sh|c|cc|cpp|cu|cuh|h|hpp|mk|cmake|rs|jl|toml|ya?ml|gin|jsonnet|cfg|ini)|(^|/)(Makefile|Dockerfile))$"
)
# Through a link, these would bring in what was compiled from other code, and be written back to the workspace.
_COMPILED = re.compile(r"(^|/)(__pycache__|\.containerrun-build\.lock[^/]*)(/|$)|\.(pyc|o|obj)$")
_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta")
_RUN_ID = re.compile(r"\d{8}_\d{6}")
_FIX = "Have git ignore data and outputs (outside git: `git init`), which are then linked, or set snapshot = false."


class SourceFile(NamedTuple):
    size: int
    modified_ns: int
    tracked: bool


class Source(NamedTuple):
    """Names are relative to the workspace."""

    files: dict[str, SourceFile]
    folders: dict[str, int]
    """The mode of each, outermost first. The workspace itself is ""."""
    links: dict[str, str]
    """The target of each: relative for the source's own links, and absolute for what stays in the workspace."""


def is_code(name: str, tracked: bool = False) -> bool:
    """Whether a change to the file is a change of the code, and not just something that a program left behind."""
    return tracked or bool(_CODE.search(name))


def git_files(folder: str, *options: str) -> list[str]:
    try:
        listing = git(folder, "ls-files", "-z", *options)
    except GitFailed as error:
        raise error.reworded(f"snapshot: git cannot list the files of {folder}: {error}") from None
    return [name.rstrip("/") for name in os.fsdecode(listing).split("\0") if name]


def in_checkout(folder: str) -> bool:
    return os.path.exists(f"{folder}/.git") or (folder != "/" and in_checkout(os.path.dirname(folder)))


class _Lister:
    def __init__(self, plan: Plan) -> None:
        config = plan.config
        self._root = root = config.workspace
        self._run_root = os.path.relpath(os.path.realpath(config.run_root), os.path.realpath(root))
        self._env_file = os.path.relpath(config.env_file, root) if config.env_file else ""
        self._outputs = [os.path.normpath(output) for output in config.build.outputs] if config.build else []
        self._builds = bool(config.build)
        patterns = [os.path.normpath(text) for text in (config.data.train, config.data.val)] if config.data else []
        patterns += [pattern.replace("**/", "") for pattern in patterns]
        self._data = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
        self._words = repr([plan.stages, config.params, plan.args, config.data])
        self._listed: dict[str, bool] | None = None
        """What git knows and does not ignore, and whether it is tracked. None outside git."""
        self._listed_folders: set[str] = set()
        self.source = Source({}, {}, {})
        if in_checkout(os.path.realpath(root)):
            self._ask_git("")
        if not (self._listed or os.path.exists(f"{root}/.git")):
            self._listed = None  # an enclosing checkout ignores the whole workspace

    def _ask_git(self, prefix: str) -> None:
        folder, self._listed = os.path.join(self._root, prefix), self._listed or {}
        for tracked, options in ((False, ["--others", "--exclude-standard"]), (True, [])):
            for name in git_files(folder, *options):
                self._listed[name := prefix + name] = tracked
                while (name := name.rpartition("/")[0]) and name not in self._listed_folders:
                    self._listed_folders.add(name)

    def _holds_runs(self, name: str, entries: list[os.DirEntry[str]]) -> bool:
        runs = (entry.path for entry in entries if _RUN_ID.match(entry.name))
        return (
            name == self._run_root
            or any(entry.name == ".containerrun" for entry in entries)
            or any(os.path.isdir(f"{path}/.containerrun") for path in runs)
        )

    def _add_folder(self, name: str, path: str) -> bool:
        """Returns whether it is dealt with. Otherwise it holds no source, and one link stands for it."""
        try:
            with os.scandir(path) as found:
                entries = list(found)
        except OSError:
            return False
        names = {entry.name for entry in entries}
        if name and self._holds_runs(name, entries):
            return name not in self._words  # left out, unless the run reads another's results there
        if name and self._listed is not None and name in self._listed and ".git" in names:
            self._ask_git(name + "/")  # a submodule, or a checkout inside this one
        is_needed = not name or any(other.startswith(name + "/") for other in (self._run_root, *self._outputs))
        is_ignored = self._listed is not None and name not in self._listed_folders
        is_installed = not names.isdisjoint(_ENVIRONMENT_MARKS) or name.endswith((".git", "node_modules"))
        if not is_needed and (is_ignored or is_installed):
            return self._builds and name == "build"
        source = self.source
        source.folders[name] = stat.S_IMODE(os.stat(path).st_mode)
        files, folders = len(source.files), len(source.folders)
        linked = [entry for entry in entries if not self._add(f"{name}/{entry.name}" if name else entry.name, entry)]
        if not is_needed and (len(source.files), len(source.folders)) == (files, folders):
            del source.folders[name]
            for entry in entries:
                source.links.pop(f"{name}/{entry.name}", None)
            return False
        source.links.update({f"{name}/{entry.name}" if name else entry.name: entry.path for entry in linked})
        return True

    def _add(self, name: str, entry: os.DirEntry[str]) -> bool:
        """Returns whether it is dealt with. Otherwise it is to be linked."""
        tracked = bool(self._listed and self._listed.get(name))
        is_listed = self._listed is None or name in self._listed
        if not tracked and (_COMPILED.search(name) or (name in self._outputs and name not in self._listed_folders)):
            return True
        if entry.is_dir(follow_symlinks=False):
            return self._add_folder(name, entry.path)
        if not is_listed or name == self._env_file or looks_secret(name) or self._data.match(name):
            return False
        try:
            found = entry.stat(follow_symlinks=False)
        except FileNotFoundError:
            return True
        if stat.S_ISLNK(found.st_mode):
            target = os.path.normpath(os.path.join(os.path.dirname(entry.path), os.readlink(entry.path)))
            if is_within(target, self._root):
                self.source.links[name] = os.path.relpath(target, os.path.dirname(entry.path))
            return name in self.source.links
        is_small = found.st_size <= limits.UNTRACKED_BYTES
        if not (stat.S_ISREG(found.st_mode) and (tracked or is_small) and os.access(entry.path, os.R_OK)):
            return False
        self.source.files[name] = SourceFile(found.st_size, found.st_mtime_ns, tracked)
        if len(self.source.files) > limits.SNAPSHOT_FILES:
            raise Error(
                f"snapshot: the source has over {limits.SNAPSHOT_FILES:,} files, such as those in "
                f"{os.path.dirname(entry.path)}. The largest: {_largest(self.source)}. {_FIX}"
            )
        return True

    def list(self) -> Source:
        if not self._add_folder("", self._root):
            raise Error(f"snapshot: cannot read the workspace {self._root}. Check that it is there, and its mode.")
        return self.source


def _largest(source: Source) -> str:
    names = sorted(source.files, key=lambda name: -source.files[name].size)[:5]
    return ", ".join(f"{name} ({size(source.files[name].size)})" for name in names)


def list_source(plan: Plan) -> Source:
    """Raises Error if it is too large to copy."""
    source = _Lister(plan).list()
    if (total := sum(file.size for file in source.files.values())) > limits.SNAPSHOT_BYTES:
        raise Error(
            f"snapshot: the source is {size(total)}, and the limit is {size(limits.SNAPSHOT_BYTES)}. "
            f"The largest files: {_largest(source)}. {_FIX}"
        )
    return source


def ways_around(plan: Plan) -> Iterator[str]:
    """Warnings of paths in a command that would not lead where they do without a snapshot."""
    root = plan.config.workspace
    for stage in plan.stages:
        words = [*stage.command, *stage.shell.split(), *plan.args, *map(str, plan.config.params.values())]
        for word in (word.partition("=")[2] or word for word in words):
            if word.startswith("../") and not stage.runtime_kind.is_container:
                meant = os.path.normpath(os.path.join(root, word))
                yield f"snapshot: the run starts in its own copy, from where {word} leads elsewhere. Write {meant}."
            elif word.startswith(root + "/") and is_code(word):
                yield f"snapshot: {word} is not the frozen copy. Write {os.path.relpath(word, root)}."
