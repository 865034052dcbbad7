"""Chooses which files a snapshot copies, and which it reaches through links. This is the one list of a run's code."""

import os
import re
from contextlib import suppress
from functools import cache
from typing import NamedTuple

from containerrun import limits
from containerrun.code import outside
from containerrun.code.git import top_of_checkout
from containerrun.code.hashes import stamp
from containerrun.code.walking import SourceFile, Walk, is_program, levels_up
from containerrun.errors import Error
from containerrun.plan.model import Plan
from containerrun.plan.paths import FOR_RESULTS, data_folders, has_unguarded_writers, host_path, is_within, shared_paths
from containerrun.trainers.in_rank.own_copy import borrowed

_SETTINGS = (".mk", ".cmake", ".toml", ".yaml", ".yml", ".gin", ".jsonnet", ".cfg", ".ini", "/Makefile", "/Dockerfile")
_MAY_NAME_PATHS = re.compile(r"\.(py|sh|bash|jl|lua|toml|ya?ml|gin|jsonnet|json|cfg|ini|conf)$|(^|/)Makefile$")
_MAY_LIST_PATHS = re.compile(r"\.(txt|csv|tsv|jsonl?|li?st|scp|args|xml|properties|c|cc|cpp|cu|h|rs|R|ipynb)$")
_MOST_LISTS, _HEAD_BYTES = 500, 1 << 16
_MOST_SCANNED_BYTES = 200_000


class Source(NamedTuple):
    """What a snapshot would hold, before any file is read. Names are from the workspace, and may start with `../`."""

    files: dict[str, SourceFile]
    """These are copied and hashed."""
    folders: dict[str, int]
    """The mode of each, outermost first. The workspace itself is ""."""
    links: dict[str, str]
    """The target of each: relative for the source's own links, and absolute for what stays in the workspace."""
    large: dict[str, SourceFile]
    """These are cloned where the file system can. Otherwise they are linked if `links` has them, or else copied."""
    checkouts: list[str]
    """The folders that are the top of a git checkout."""
    unfrozen: list[str]
    """The folders with programs in them that are too large to copy."""
    place: str = ""
    """The end of the workspace's path, with as many folders above it as the copy needs. Empty if it needs none."""
    entries: dict[str, int] | None = None
    """For the path of each folder that was read, a hash of the names in it."""

    def linked_folders(self, workspace: str) -> list[str]:
        """List the workspace's folders that are reached through one link, as they hold no code."""
        names = (name for name in self.links if name not in self.unfrozen and not name.startswith("../"))
        return [name for name in names if os.path.isdir(path := f"{workspace}/{name}") and not os.path.islink(path)]


def is_code(name: str, tracked: bool = False) -> bool:
    """Say whether a change to the file is a change of the code, and not just what a program left behind."""
    return tracked or is_program(name) or ("/" + name).endswith(_SETTINGS)


def _ways_to(name: str) -> list[str]:
    """List each folder on the way down to a name, and the name itself."""
    parts = name.split("/")
    return ["/".join(parts[: end + 1]) for end in range(levels_up(name), len(parts))]


@cache
def _text(path: str, _version: SourceFile) -> str:
    """Read a file once, though each trial of a sweep lists the source."""
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace")
    except OSError:
        return ""


def _head(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(_HEAD_BYTES))
    except OSError:
        return ""


class _Lister:
    def __init__(self, plan: Plan) -> None:
        self._plan, self._walk = plan, Walk(plan.config)
        self._root, self._real = plan.config.workspace, os.path.realpath(plan.config.workspace)

    def _link_data_whole(self) -> None:
        """Link a partly copied data set whole, or a program that does not follow links would see only a part."""
        walk, tops = self._walk, set[str]()
        if not walk.too_large:
            return
        code = [name for name, (_, file) in walk.files.items() if is_program(name) or (file.tracked and is_code(name))]
        kept = {way for name in (*code, *walk.needed) for way in _ways_to(name)[:-1]}
        while walk.too_large:
            name = walk.too_large.pop()
            tops.add(next(way for way in _ways_to(name) if way not in kept or way == name))
        for top in sorted(tops & walk.folders.keys()):
            walk.links[top] = borrowed(os.path.normpath(f"{self._real if levels_up(top) else self._root}/{top}"))
            del walk.folders[top]
        below = tuple(top + "/" for top in tops)
        for by_name in (walk.folders, walk.links, walk.files):
            for name in [name for name in by_name if name.startswith(below)]:
                del by_name[name]
        walk.checkouts[:] = [name for name in walk.checkouts if not (name + "/").startswith(below)]

    def _texts(self) -> dict[str, str]:
        config = self._plan.config
        words = [*self._plan.args, *map(str, config.params.values()), *config.requires, *self._walk.needed[:-1]]
        for stage in [*config.stages, *([self._plan.build_stage] if config.build and config.stages else [])]:
            words += [*stage.command, *stage.launcher_args, *stage.resume_args, *stage.env.values()]
            words += [stage.checkpoint_glob, *stage.shell.splitlines(), *f"{stage.prelude}\n{stage.ready}".splitlines()]
        words += [*config.build.command, *config.build.shell.splitlines()] if config.build else []
        texts = {
            name: _text(path, file)
            for name, (path, file) in self._walk.files.items()
            if file.size < _MOST_SCANNED_BYTES
            and _MAY_NAME_PATHS.search(name)
            and path != self._plan.file
            and not name.startswith(("tests/", "docs/", "."))
        }
        lists = [path for path, file in self._walk.files.values() if _MAY_LIST_PATHS.search(path)][:_MOST_LISTS]
        heads = (_head(path) for path in (*lists, config.env_file) if os.path.isfile(path))
        words += outside.paths_above(self._real, [*heads, *os.environ.values()])
        return texts | {"": "\n".join(f'"{word}"' for word in words)}

    def _add_outside(self, texts: dict[str, str]) -> int:
        """Add what is used outside the workspace. Returns how many folders above it the copy must have."""
        config, top = self._plan.config, top_of_checkout(self._real)
        levels, used = outside.reach_of(texts)
        if top and top != self._real:
            self._walk.checkouts.append(name := os.path.relpath(top, self._real))
            levels = max(levels, levels_up(name))
        on_host = any(not stage.runtime_kind.is_container for stage in config.stages)
        paths = outside.import_paths(config, self._walk.environments) if on_host else []
        paths = [path for path in paths if not is_within(path, self._real)]
        above = [path for path in paths if is_within(self._real, path)]
        levels = max([levels, *(levels_up(os.path.relpath(path, self._real)) for path in above)])
        if levels := min(levels, self._real.count("/")):
            self._walk.add_surroundings(
                levels, used | outside.imported_names("\n".join(texts.values()) if above else "")
            )
            self._link_data_whole()
        for path in (path for path in paths if path not in above):
            self._walk.add_import_path(path)
            self._link_data_whole()
            levels = max(levels, levels_up(os.path.relpath(path, self._real)))
        return levels

    def _choose_copies(self, source: Source, command: str) -> None:
        """Choose what to copy: all code, and other files, smallest and tracked first, while there is room."""
        found, room = self._walk.files, limits.COPIED_BYTES
        for name in sorted(found, key=lambda name: (not found[name][1].tracked, found[name][1].size)):
            path, file = found[name]
            is_small = file.size <= limits.UNTRACKED_BYTES
            if (is_small and is_code(name, file.tracked)) or is_program(name):
                source.files[name] = file
            elif file.size <= room:
                (source.files if is_small else source.large)[name] = file
                room -= file.size
            else:
                source.large[name], source.links[name] = file, borrowed(path)

        def is_likely_written(name: str) -> bool:
            return os.path.basename(name) in command or any(map(FOR_RESULTS.fullmatch, name.split("/")))

        room += limits.UNGUARDED_BYTES - limits.COPIED_BYTES
        linked = (
            [name for name in source.large if name in source.links] if has_unguarded_writers(self._plan.config) else []
        )
        for name in sorted(linked, key=is_likely_written, reverse=True):
            if (size := source.large[name].size) <= min(room, limits.UNGUARDED_FILE_BYTES):
                del source.links[name]
                room -= size

    def list(self) -> Source:
        config, walk, levels = self._plan.config, self._walk, 0
        walk.add_workspace()
        self._link_data_whole()
        texts = self._texts()
        # In a container, `..` leads to the image and the mounts, unless the workspace is there under its own name.
        is_in_place = is_within(self._root, config.workspace_mount) or is_within(config.workspace_mount, self._root)
        if is_in_place or not all(stage.runtime_kind.is_container for stage in config.stages):
            levels = self._add_outside(texts)
        for name, path in walk.run_roots.items():  # a link to itself would send any walk of the copy in circles
            if any(os.path.basename(name) + "/" in text for text in texts.values()) or name in texts[""]:
                walk.links[name] = path
        for name in [*shared_paths(config), *(data_folders(config) if config.data and config.data.after else ())]:
            self._add_missing(name, levels)
        place = "/".join(["root", *self._real.split("/")[1:]][-levels - 1 :]) if levels else ""
        source = Source({}, walk.folders, walk.links, {}, walk.checkouts, walk.unfrozen, place, walk.entries)
        self._choose_copies(source, texts[""])
        return source

    def _add_missing(self, name: str, levels: int) -> None:
        """Link a shared path that no run has made yet."""
        walk, ways = self._walk, _ways_to(name)
        if levels_up(name) <= levels and name not in walk.folders and walk.links.keys().isdisjoint(ways):
            walk.folders.update({way: 0o755 for way in ways[:-1] if way not in walk.folders})
            walk.links[name] = os.path.normpath(os.path.join(self._real if levels_up(name) else self._root, name))


def list_source(plan: Plan) -> Source:
    """List what a snapshot would hold. What is too large to copy is linked, and never listed whole."""
    root = plan.config.workspace
    for path in plan.config.shared:
        if is_within(root, host_path(root, path)):
            raise Error(f"shared: {path!r} holds the whole workspace. Name folders in it, or set snapshot = false.")
        if re.search(r"[*?]", path):
            raise Error(f"shared: {path!r} is a pattern. Name the file, or the folder that holds the files.")
    return _Lister(plan).list()


def _code_files(source: Source) -> dict[str, SourceFile]:
    return {name: file for name, file in source.files.items() if is_code(name)}


def is_current(source: Source, plan: Plan) -> bool:
    """Say whether the files of code are still as listed. They are listed again only if a name has come or gone."""
    root, listed = plan.config.workspace, _code_files(source)
    if any(stamp(f"{root}/{name}") != [file.size, file.modified_ns] for name, file in listed.items()):
        return False
    with suppress(OSError):
        if source.entries and all(hash(frozenset(os.listdir(path))) == was for path, was in source.entries.items()):
            return True
    return listed == _code_files(list_source(plan))
