"""Hides shards that arrived after the run started from a script that lists its data folder itself."""

from __future__ import annotations

import os
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache
from os.path import realpath
from typing import Any

from .like_folders import Entries

PINNED_VARIABLE = "CONTAINERRUN_PINNED"
"""JSON: the folder of the links, then each pattern as its plain folder and the rest."""
_listdir = os.listdir


@lru_cache(maxsize=None)  # noqa: UP033, as Python 3.8 has no `cache`
def _targets(links: str) -> dict[str, list[str]]:
    """Returns the pinned links' targets by file name. Empty if nothing has been pinned yet."""
    targets: dict[str, list[str]] = {}
    for split in _listdir(links) if os.path.isdir(links) else ():
        for name in _listdir(f"{links}/{split}"):
            if os.path.islink(link := f"{links}/{split}/{name}"):
                target = os.readlink(link)
                targets.setdefault(os.path.basename(target), []).append(target)
    return targets


def _matches(name: str, pattern: str) -> bool:
    if "**" in pattern:
        return fnmatchcase(name, pattern.replace("**/", "*"))
    return name.count("/") == pattern.count("/") and fnmatchcase(name, pattern)


def _unpinned_test(folder: Any, links: str, patterns: list[list[str]]) -> Callable[[str], bool] | None:
    """Returns a test for which names in a folder are shards that are not pinned. None if it holds no shards."""
    if not isinstance(folder, (str, os.PathLike)) or not isinstance(folder := os.fspath(folder), str):
        return None
    real = os.path.join(realpath(folder), "")
    here = [(real[len(top) :], rest) for top, rest in patterns if real.startswith(top)]
    if not (here and (targets := _targets(links))) or "/.containerrun/" in real:
        return None

    def is_unpinned(name: str) -> bool:
        ways = [f"/{way}{name}" for way, rest in here if _matches(way + name, rest) and not name.startswith(".")]
        is_pinned = any(target.endswith(tuple(ways)) for target in targets.get(name, ()))
        return bool(ways) and not is_pinned and not os.path.isdir(real + name)

    return is_unpinned


class _PinnedListing:
    """Replaces os.listdir or os.scandir. A function would become a method where an older pathlib stores it."""

    def __init__(self, original: Any, links: str, patterns: list[list[str]]) -> None:
        self._original, self._links, self._patterns, self.__name__ = original, links, patterns, original.__name__
        os.supports_fd.add(self)

    def __call__(self, path: Any = ".") -> Any:
        found = self._original(path)
        if not (is_unpinned := _unpinned_test(path, self._links, self._patterns)):
            return found
        if isinstance(found, list):
            return [name for name in found if not is_unpinned(name)]
        return Entries(found, (entry for entry in found if not is_unpinned(entry.name)))


def _take_absolute_patterns() -> None:
    """Lets `Path.glob` take `${train_pattern}`, which is absolute even where data.train is not."""
    from pathlib import Path

    original = Path.glob

    def glob(self: Any, pattern: Any, **options: Any) -> Any:
        if isinstance(pattern, str) and pattern.startswith("/") and "/.containerrun/pinned/" in pattern:
            return original(type(self)("/"), pattern[1:], **options)
        return original(self, pattern, **options)

    Path.glob = glob  # type: ignore[method-assign]


def start() -> None:
    import json

    links, *patterns = json.loads(os.environ[PINNED_VARIABLE])
    patterns = [[os.path.join(realpath(top), ""), rest] for top, rest in patterns]
    os.listdir, os.scandir = (_PinnedListing(original, links, patterns) for original in (os.listdir, os.scandir))
    _take_absolute_patterns()
