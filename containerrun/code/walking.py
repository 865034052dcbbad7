"""Walks a workspace, and tells the files that could be copied from what only a link can reach."""

import fnmatch
import os
import re
import stat
from collections import Counter, deque
from functools import cache
from itertools import islice
from typing import NamedTuple

from containerrun import limits
from containerrun.code.git import top_of_checkout, tracked_files
from containerrun.config import sent
from containerrun.config.schema import Run
from containerrun.errors import Error
from containerrun.plan.paths import data_folders, has_unguarded_writers, is_environment, is_within, shared_paths
from containerrun.secrets.private_files import looks_secret
from containerrun.trainers.in_rank.own_copy import borrowed

_PROGRAMS = (".py", ".pyx", ".sh", ".bash", ".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".rs", ".jl", ".lua")
# The run would pick up what was compiled from other code, and no run needs the caches of an editor's tools.
_LEFT_OUT = re.compile(
    r"(^|/)(__pycache__|\.containerrun-build\.lock[^/]*|\.(mypy|ruff|pytest)_cache|\.ipynb_checkpoints)$|\.(pyc|o)$"
)
_HOLDS_KEYS = re.compile(r"(secrets?|credentials?|creds|passwords?|keys?|token|env)\.\w+$", re.IGNORECASE)
_RUN_ID = re.compile(r"\d{8}_\d{6}")


class SourceFile(NamedTuple):
    size: int
    modified_ns: int
    tracked: bool


def is_program(name: str) -> bool:
    return name.endswith(_PROGRAMS)


def _holds_secrets(name: str, tracked: bool) -> bool:
    """Say whether a file is linked for its name: an untracked `my_secrets.py` is, and `password_utils.py` is not."""
    is_source = is_program(name) and (tracked or not _HOLDS_KEYS.search(name))
    return not is_source and looks_secret(name)


def levels_up(name: str) -> int:
    return name.split("/").count("..")


def _join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if folder else name


@cache
def _home() -> str:
    return os.path.realpath(os.path.expanduser("~"))


class _Folder(NamedTuple):
    name: str
    path: str
    real: str
    branch: str
    """The topmost folder on its way, whose allowance of entries it draws on."""
    is_beside_programs: bool = True


class Walk:
    """Walks the workspace breadth first, so that an allowance runs out deep inside data that a link can replace."""

    def __init__(self, config: Run) -> None:
        self._config = config
        self._root, self._real = config.workspace, os.path.realpath(config.workspace)
        self._sent = sent.record_of(self._root)
        self._run_root = os.path.realpath(config.run_root)
        self._env_file = os.path.realpath(config.env_file) if config.env_file else ""
        self._outputs = [os.path.normpath(output) for output in config.build.outputs] if config.build else []
        patterns = [os.path.normpath(text) for text in (config.data.train, config.data.val)] if config.data else []
        patterns += [pattern.replace("**/", "") for pattern in patterns]
        self._shards = re.compile("|".join(map(fnmatch.translate, patterns)) or "(?!)")
        self._shared, self._data = shared_paths(config), data_folders(config)
        self.needed = [*self._shared, *self._data, *self._outputs, os.path.relpath(self._run_root, self._real)]
        self._data_entries = limits.UNGUARDED_FOLDER_ENTRIES if has_unguarded_writers(config) else limits.FOLDER_ENTRIES
        self._waiting: deque[_Folder] = deque()
        self._spent: Counter[str] = Counter()
        self._untracked_entries = 0
        self._tracked: set[str] = set()
        """Files, and the folders that they are in."""
        self.files: dict[str, tuple[str, SourceFile]] = {}
        """With the path of each."""
        self.folders: dict[str, int] = {}
        self.entries: dict[str, int] = {}
        self.links: dict[str, str] = {}
        self.checkouts: list[str] = []
        self.unfrozen: list[str] = []
        self.too_large: list[str] = []
        self.environments: list[str] = []
        self.run_roots: dict[str, str] = {}

    def _ask_git(self, name: str, path: str) -> None:
        for inner in self._sent["tracked"] if self._sent and not name else tracked_files(path):
            inner = _join(name, inner)
            while inner and inner not in self._tracked:
                self._tracked.add(inner)
                inner = inner.rpartition("/")[0]

    def _holds_runs(self, folder: _Folder, entries: list[os.DirEntry[str]]) -> bool:
        runs = (entry.path for entry in entries if _RUN_ID.match(entry.name))
        return (
            folder.real == self._run_root
            or any(entry.name == ".containerrun" for entry in entries)
            or any(os.path.isdir(f"{path}/.containerrun") for path in islice(runs, 20))
        )

    def _is_worth_a_look(self, folder: _Folder) -> bool:
        if folder.name in self._tracked:
            return len(self.files) < limits.SNAPSHOT_FILES
        is_cheap = self._spent[folder.branch] < self._data_entries
        is_likely = folder.is_beside_programs or is_cheap or os.path.exists(f"{folder.path}/__init__.py")
        return folder.name == folder.branch or (is_likely and self._untracked_entries < limits.UNTRACKED_ENTRIES)

    def _borrow(self, folder: _Folder, has_programs: bool) -> None:
        self.links[folder.name] = borrowed(folder.path)
        self.too_large.append(folder.name)
        if has_programs:
            self.unfrozen.append(folder.name)

    def _open(self, folder: _Folder) -> None:
        name, path = folder.name, folder.path
        is_needed = not name or any(other.startswith(name + "/") for other in self.needed)
        if not (is_needed or self._is_worth_a_look(folder)):
            return self._borrow(folder, name in self._tracked or os.path.exists(f"{path}/__init__.py"))
        most = limits.UNTRACKED_ENTRIES if name in self._tracked else self._data_entries
        try:
            mode = stat.S_IMODE(os.stat(path).st_mode)
            with os.scandir(path) as found:
                entries = list(found if is_needed else islice(found, most + 1))
                programs = sum(is_program(entry.name) for entry in entries)
                if programs:
                    most = limits.SNAPSHOT_FILES if 2 * programs > most else limits.UNTRACKED_ENTRIES
                    entries += islice(found, most)
        except OSError as error:
            if not name:
                raise Error(f"snapshot: cannot read the workspace {path}: {error.strerror}.") from None
            self.links[name] = path
            return None
        if name and self._holds_runs(folder, entries):
            self.run_roots[name] = path
            return None
        is_made_there = bool(self._config.data and self._config.data.after)
        if name in self._data and (is_made_there or not programs or len(entries) > most):
            self.links[name] = path
            return None
        if name and any(entry.name == ".git" for entry in entries):
            self._ask_git(name, path)
        if name not in self._tracked:
            self._untracked_entries += len(entries)
            self._spent[folder.branch] += 0 if programs else len(entries)
        if len(entries) > most and not is_needed:
            return self._borrow(folder, bool(programs))
        self.folders[name] = mode
        self.entries[path] = hash(frozenset(bases := sorted(entry.name for entry in entries)))
        parent = folder._replace(is_beside_programs=bool(programs) or not name)
        for base in bases:
            self._add(parent, base)
        return None

    def _add(self, parent: _Folder, base: str) -> None:
        name, path, links = _join(parent.name, base), _join(parent.path, base), self.links
        tracked, real = name in self._tracked, _join(parent.real, base)
        if base == ".git":
            return self.checkouts.append(parent.name)
        is_built = name in self._outputs or (name == "build" and self._config.build)
        if name not in self._shared and not tracked and (is_built or _LEFT_OUT.search(name)):
            return None
        try:
            found = os.lstat(path)
            if self._sent and stat.S_ISLNK(found.st_mode) and (target := os.readlink(path)).startswith("/"):
                path = target  # a later `up` may point the link at another remote_workspace
            if stat.S_ISLNK(found.st_mode) and name not in self._shared:
                real = os.path.realpath(path)
                if is_within(real, self._real) and not (is_within(real, self._run_root) or levels_up(name)):
                    links[name] = os.path.relpath(real, os.path.join(self._real, parent.name))
                    return None
                found = os.stat(path)
        except OSError:
            links |= {name: path} if os.path.lexists(path) else {}
            return None
        # A home folder's hidden entries are its owner's settings, keys and caches.
        is_personal = base.startswith(".") and not tracked and parent.real == _home()
        if name in self._shared or is_personal or real == self._env_file:
            links[name] = path
        elif stat.S_ISDIR(found.st_mode):
            if is_environment(path):
                self.environments.append(path)
                links[name] = path
            elif is_within(parent.real, real) or is_within(self._real, real) or base == "node_modules":
                links[name] = path  # the first two would lead round in a circle
            else:
                branch = parent.branch or name
                self._waiting.append(_Folder(name, path, real, branch, parent.is_beside_programs))
        elif (
            not (stat.S_ISREG(found.st_mode) and os.access(path, os.R_OK))
            or _holds_secrets(name, tracked)
            or self._shards.match(name)
        ):
            links[name] = path
        else:
            self.files[name] = path, SourceFile(found.st_size, found.st_mtime_ns, tracked)
        return None

    def _walk(self) -> None:
        while self._waiting:
            self._open(self._waiting.popleft())

    def add_workspace(self) -> None:
        if self._sent or top_of_checkout(self._real):
            self._ask_git("", self._root)
        self._waiting.append(_Folder("", self._root, self._real, ""))
        self._walk()

    def _above(self, levels: int) -> _Folder:
        path = os.path.normpath(self._real + "/.." * levels)
        return _Folder("/".join([".."] * levels), path, path, "")

    def add_surroundings(self, levels: int, used: set[str]) -> None:
        """Add the folders above the workspace. What the project names there is frozen, and the rest is linked."""
        for level in range(1, levels + 1):
            above, below = self._above(level), os.path.basename(self._above(level - 1).path)
            try:
                names = set(os.listdir(above.path))
            except OSError:
                names = {name for name in used if os.path.lexists(f"{above.path}/{name}")}
            for base in sorted(names - {below, ".git"}):
                path = os.path.join(above.path, base)
                is_named = base in used or base.removesuffix(".py") in used or base in (".gitignore", ".gitattributes")
                is_needed = any(is_within(other, _join(above.name, base)) for other in self.needed[:-1])
                if is_needed or (is_named and above.path != "/"):
                    self._add(above, base)
                elif is_named or (len(names) <= limits.FOLDER_ENTRIES and not base.startswith(".")):
                    self.links[_join(above.name, base)] = borrowed(path)
        self._walk()

    def add_import_path(self, path: str) -> None:
        """Add a path that Python imports from, with real folders on the way to it."""
        name = os.path.relpath(path, self._real)
        parent = self._above(levels_up(name))
        *ways, last = name.split("/")[levels_up(name) :]
        for base in ways:
            path = os.path.join(parent.path, base)
            parent = _Folder(_join(parent.name, base), path, path, "")
            if self.links.get(parent.name) == path:
                return  # it is shared
            self.folders.setdefault(parent.name, stat.S_IMODE(os.stat(path).st_mode))
            if self.links.pop(parent.name, None):
                with os.scandir(path) as found:
                    names = [entry.name for entry in islice(found, limits.FOLDER_ENTRIES) if entry.name != ".git"]
                self.links.update({f"{parent.name}/{base}": borrowed(f"{path}/{base}") for base in names})
        if name not in self.folders and name not in self.files:
            self.links.pop(name, None)
            self._add(parent, last)
            self._walk()
