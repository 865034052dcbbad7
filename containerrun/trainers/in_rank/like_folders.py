"""To Python, a snapshot's links look like the files and folders that they stand for.

Otherwise `os.walk` and `rglob` would pass over a linked folder of data, and a path that has been resolved would name
the workspace's own file, and be saved to.
"""

from __future__ import annotations

import os

from .own_copy import BORROWED, steps_to, target_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

_scandir, _islink, _realpath = os.scandir, os.path.islink, os.path.realpath
_tops: list[str] = []


def _is_in_copy(path: Any) -> bool:
    try:
        return bool((os.path.abspath(path) + "/").startswith(tuple(_tops)))
    except (TypeError, OSError):  # a descriptor, bytes, or a working directory that has been removed
        return False


def _stands_for_a_folder(path: Any) -> bool:
    target = target_of(path)
    is_folder = target.startswith("/") and os.path.isdir(target) and not _islink(target)
    # Following a link to the run root would lead round in a circle.
    return is_folder and not _realpath(os.path.dirname(path)).startswith(_realpath(target)) and _is_ours(path, target)


def _is_ours(path: Any, target: str) -> bool:
    """Tells whether a link is the snapshot's. Those are named as their targets are, which a script's own seldom are."""
    is_in_workspace = target.startswith(os.environ.get("CONTAINERRUN_WORKSPACE", "") + "/")
    return BORROWED in target or (is_in_workspace and os.path.basename(path) == os.path.basename(target))


class _LinkAsFolder:
    def __init__(self, entry: os.DirEntry[str]) -> None:
        self._entry = entry

    def __getattr__(self, name: str) -> Any:
        return getattr(self._entry, name)

    def __fspath__(self) -> str:
        return self._entry.path

    def is_symlink(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return True


class Entries:
    """Stands in for what os.scandir has returned, and yields the `shown` entries in place of its own."""

    def __init__(self, original: Any, shown: Iterator[Any]) -> None:
        self._shown, self.close = shown, original.close

    def __iter__(self) -> Entries:
        return self

    def __enter__(self) -> Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __next__(self) -> Any:
        return next(self._shown)


def _as_folder(entry: os.DirEntry[str]) -> Any:
    return _LinkAsFolder(entry) if entry.is_symlink() and _stands_for_a_folder(entry.path) else entry


class _Scandir:
    """Replaces os.scandir. A plain function would become a method where an older pathlib keeps it in a class."""

    __name__ = "scandir"

    def __call__(self, path: Any = ".") -> Any:
        found = _scandir(path)
        return Entries(found, map(_as_folder, found)) if _is_in_copy(path) else found


def islink(path: Any) -> bool:
    return _islink(path) and not (_is_in_copy(path) and _stands_for_a_folder(path))


def realpath(filename: Any, **options: Any) -> Any:
    real = _realpath(filename, **options)
    if _is_in_copy(filename) and not _is_in_copy(real):
        for link, rest in steps_to(os.fspath(filename), follows_last=True):
            return os.path.normpath(os.path.join(link, rest))
    return real


def attach(tarfile: Any) -> None:
    """Has tarfile archive the file behind a borrowed link, and not the link."""
    original = tarfile.TarFile.gettarinfo

    def gettarinfo(self: Any, name: Any = None, arcname: Any = None, fileobj: Any = None) -> Any:
        was = self.dereference
        self.dereference = was or (_is_in_copy(name) and BORROWED in target_of(name))
        try:
            return original(self, name, arcname, fileobj)
        finally:
            self.dereference = was

    tarfile.TarFile.gettarinfo = gettarinfo


def start(top: str) -> None:
    _tops[:] = [top + "/"]
    scandir = _Scandir()
    os.supports_fd.add(scandir)  # which shutil.rmtree asks, and then never follows a link
    os.scandir, os.path.islink, os.path.realpath = scandir, islink, realpath
