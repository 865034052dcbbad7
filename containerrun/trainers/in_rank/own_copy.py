"""Before a rank writes through one of its snapshot's links, the link gives way to a file or folder of the run's own."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

BORROWED = "/./"
"""Marks the target of a link that is only for reading. Other links, such as those of `shared`, are written through."""
_CURRENT_FOLDER, _EXCHANGE = -100, 2
_MOST_LINKS = 40
_MANY_ENTRIES, _MANY_BYTES = 50_000, 1 << 30
_TOPS = [os.environ.get(name) for name in ("CONTAINERRUN_CODE", "CR_RUN_DIR")]
_realpath = os.path.realpath


def borrowed(path: str) -> str:
    """Returns the target that marks a link to this absolute path as only for reading."""
    folder, name = os.path.split(path)
    return folder.rstrip("/") + BORROWED + name


def _say(what: str) -> None:
    print(f"containerrun: {what}. To write to the workspace's own instead, name it in `shared`.", file=sys.stderr)


def _spare_name(link: str) -> str:
    return os.path.join(os.path.dirname(link), ".containerrun-" + os.urandom(6).hex())


def _own_file(link: str, target: str, keeps_content: bool) -> None:
    import shutil

    spare = _spare_name(link)
    try:
        # Even an empty one is made: a missing file would let through an open that must not create.
        os.close(os.open(spare, os.O_WRONLY | os.O_CREAT | os.O_EXCL, os.stat(target).st_mode & 0o777 | 0o200))
        if keeps_content:
            if os.path.getsize(target) > _MANY_BYTES:
                _say(f"copying {link}, which is opened for writing")
            shutil.copyfile(target, spare)
            found = os.stat(target)
            os.utime(spare, ns=(found.st_atime_ns, found.st_mtime_ns))
        if target_of(link):  # otherwise another rank was quicker, and may have begun to write
            os.replace(spare, link)
    finally:
        if os.path.lexists(spare):
            os.unlink(spare)


def _swap(folder: str, link: str) -> None:
    """Replaces a link by a folder, in one step if possible, since a data loader may be reading through it."""
    try:
        import ctypes

        names = _CURRENT_FOLDER, os.fsencode(folder), _CURRENT_FOLDER, os.fsencode(link)
        if ctypes.CDLL(None).renameat2(*names, _EXCHANGE) == 0:
            return
    except (ImportError, AttributeError, OSError):
        pass
    os.unlink(link)
    os.rename(folder, link)


def _own_folder(link: str, target: str) -> None:
    import shutil

    spare = _spare_name(link)
    os.mkdir(spare, os.stat(target).st_mode & 0o777 | 0o700)
    try:
        if len(names := os.listdir(target)) > _MANY_ENTRIES:
            _say(f"making {len(names):,} links, to keep a write to {link} in this run")
        for name in names:
            os.symlink(borrowed(os.path.normpath(f"{target}/{name}")), f"{spare}/{name}")
        if target_of(link):
            _swap(spare, link)
    finally:
        if target_of(spare):
            os.unlink(spare)
        elif os.path.exists(spare):
            shutil.rmtree(spare)


def make_own(link: str, keeps_content: bool = True) -> None:
    """Replace a borrowed link by a copy of its file, or by a folder of links to what its folder holds."""
    import fcntl
    from contextlib import suppress

    lock = os.open(os.path.dirname(link), os.O_RDONLY)
    try:
        with suppress(OSError):  # not every file system locks folders
            fcntl.flock(lock, fcntl.LOCK_EX)
        if BORROWED not in (target := target_of(link)):
            return
        if os.path.isdir(target):
            _own_folder(link, target)
        elif os.path.exists(target):
            _own_file(link, target, keeps_content)
        else:
            os.unlink(link)
    finally:
        os.close(lock)


def target_of(path: str) -> str:
    try:
        return os.readlink(path)
    except (OSError, ValueError):
        return ""


def steps_to(path: str, follows_last: bool) -> Iterator[tuple[str, str]]:
    """Yields each borrowed link on the way, with the rest of the path. The caller replaces one before the next."""
    try:
        remaining = (path if os.path.isabs(path) else os.path.join(os.getcwd(), path)).rstrip("/").split("/")[::-1]
    except OSError:  # the working directory has been removed
        return
    reached, links = "/", 0
    while remaining and links < _MOST_LINKS:
        reached = os.path.normpath(os.path.join(reached, remaining.pop()))
        if not (target := target_of(reached)) or not (remaining or follows_last):
            continue
        if BORROWED in target and _is_in_snapshot(reached):
            yield reached, "/".join(reversed(remaining))
        else:
            remaining += os.path.join(os.path.dirname(reached), target).split("/")[::-1]
            reached, links = "/", links + 1


def _own_the_way(path: str, keeps_content: bool, follows_last: bool) -> None:
    for link, _ in steps_to(path, follows_last):
        make_own(link, keeps_content)


def _is_in_snapshot(path: str) -> bool:
    """Tells whether a path is in the snapshot, which a container sees as its working directory and in the run's."""
    return any(path.startswith(_realpath(top) + "/") for top in _TOPS if top)


def before_write(path: str, keeps_content: bool) -> None:
    """Gives the run its own copy of a file that is about to be written. Raises OSError if it cannot."""
    _own_the_way(path, keeps_content, follows_last=True)


def before_change(path: str) -> None:
    """Gives the run its own copy of the folder in which this name is about to be made, renamed or removed."""
    _own_the_way(path, keeps_content=True, follows_last=False)
