"""Receives fetched files into one folder. It writes nowhere else, and replaces nothing."""

import errno
import fcntl
import hashlib
import os
import shutil
from collections.abc import Callable, Generator, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from containerrun.errors import Busy, Error, Failed
from containerrun.operations.fetch.model import BLOCK_BYTES, DIGEST_BYTES, Item, Wanted
from containerrun.text import size as size_text
from containerrun.text import some

UNFINISHED = ".containerrun-fetch"
Send = Callable[[Wanted, Callable[[bytes], object]], None]


def _refuse(paths: list[Path]) -> Error:
    return Error(f"{some(list(map(str, paths)))}: already here, with other content. Move that away, or add --to DIR.")


def _size(path: Path) -> int:
    return path.lstat().st_size if os.path.lexists(path) else 0


class Target:
    """The folder. Files wait in a hidden one until all are checked, so that half a checkpoint never looks whole."""

    def __init__(self, folder: Path, items: list[Item], progress: Callable[[str], None]) -> None:
        self._folder, self._items, self._progress = folder, items, progress
        self._total, self._done = sum(item.size for item in items), 0
        self.received = 0
        """How many bytes were sent, as against found here."""

    def _is_blocked(self, item: Item) -> Path | None:
        """Find what is in the way of a file. A link is, since it may lead out of the folder."""
        parts = item.name.split("/")
        if {"", ".", ".."} & {*parts} or "\0" in item.name or parts[0] == UNFINISHED:
            raise Error(f"{item.name!r} cannot be written inside {self._folder}. Fetch the other paths by name.")
        for depth in range(1, len(parts) + 1):
            if os.path.lexists(path := self._folder.joinpath(*parts[:depth])):
                fits = path.is_dir() if depth < len(parts) else path.is_file() and _size(path) == item.size
                if path.is_symlink() or not fits:
                    return path
        return None

    def _check_nothing_is_in_the_way(self) -> None:
        if blocked := list(dict.fromkeys(filter(None, map(self._is_blocked, self._items)))):
            raise _refuse(blocked)

    def _part(self, item: Item) -> Path:
        """Name the unfinished copy of this version of a file."""
        version = f"{item.name}\0{item.size}\0{item.modified}"
        return self._folder / UNFINISHED / hashlib.sha256(os.fsencode(version)).hexdigest()[:32]

    @contextmanager
    def _alone(self) -> Iterator[None]:
        if (waiting := self._folder / UNFINISHED).is_symlink():
            raise _refuse([waiting])
        self._folder.mkdir(parents=True, exist_ok=True)
        lock = os.open(self._folder, os.O_RDONLY)
        try:
            try:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise Busy(f"another fetch is writing to {self._folder}. Wait for it, or add --to DIR.") from None
            except OSError:
                pass  # NFS cannot lock a folder
            waiting.mkdir(0o700, exist_ok=True)
            try:
                yield
            finally:
                with suppress(OSError):
                    waiting.rmdir()
        finally:
            os.close(lock)

    def _advance(self, doing: str, item: Item, count: int) -> None:
        self._done += count
        share = f"{100 * self._done // max(1, self._total)}%"
        self._progress(f"{doing} files: {share}, {size_text(self._done)} of {size_text(self._total)}, {item.name}")

    def _receiver(self, files: list[tuple[Item, Path]], right: set[Item]) -> Generator[None, bytes, None]:
        """Take the stream piece by piece, and add to `right` each file that then has its sender's digest."""
        data = yield
        for item, path in files:
            digest, is_part = hashlib.sha256(), path == self._part(item)
            flags = os.O_NOFOLLOW | (os.O_RDWR | os.O_CREAT if is_part else os.O_RDONLY)
            with open(os.open(path, flags, 0o666), "r+b" if is_part else "rb") as file:
                while block := file.read(BLOCK_BYTES):
                    digest.update(block)
                    self._advance("checking", item, len(block))
                while file.tell() < item.size:
                    data = data or (yield)
                    block, data = data[: item.size - file.tell()], data[item.size - file.tell() :]
                    file.write(block)
                    digest.update(block)
                    self.received += len(block)
                    self._advance("fetching", item, len(block))
                if is_part:
                    file.flush()
                    os.fsync(file.fileno())
            while len(data) < DIGEST_BYTES:
                data += yield
            if data[:DIGEST_BYTES] == digest.digest():
                right.add(item)
            data = data[DIGEST_BYTES:]
        while True:
            yield

    def _complete(self, files: list[tuple[Item, Path]], send: Send) -> list[Item]:
        """Have the rest of these files sent, and return those that then differ from the sender's."""
        right: set[Item] = set()
        if files:
            with closing(self._receiver(files, right)) as receiver:
                next(receiver)
                send([(item, _size(path)) for item, path in files], receiver.send)
        return [item for item, _ in files if item not in right]

    def _put_in_place(self, item: Item) -> None:
        part, path = self._part(item), self._folder / item.name
        path.parent.mkdir(parents=True, exist_ok=True)
        os.utime(part, (item.modified, item.modified))
        try:
            os.link(part, path)  # unlike a rename, it fails if something has taken the name meanwhile
            part.unlink()
        except OSError as error:
            if error.errno == errno.EEXIST or os.path.lexists(path):
                raise _refuse([path]) from None
            part.rename(path)  # this file system has no hard links

    def fetch(self, send: Send) -> None:
        """Get all the files, and go on from what an earlier try has left."""
        self._check_nothing_is_in_the_way()
        with self._alone():
            here = {item: path for item in self._items if (path := self._folder / item.name).exists()}
            if differing := self._complete(list(here.items()), send):
                raise _refuse([here[item] for item in differing])
            missing = damaged = [item for item in self._items if item not in here]
            needed = sum(item.size - _size(self._part(item)) for item in missing)
            if needed > (free := shutil.disk_usage(self._folder).free):
                room = f"has {size_text(free)} free, and this needs {size_text(needed)}"
                raise Error(f"{self._folder} {room}. Make room, or add --to DIR.")
            for _ in range(2):  # what was here may have been damaged by the cut
                damaged = self._complete([(item, self._part(item)) for item in damaged], send)
                for item in damaged:
                    self._done -= _size(self._part(item))
                    self._part(item).unlink(missing_ok=True)
            if damaged:
                raise Failed(f"{some([item.name for item in damaged])} arrived damaged twice, and was not kept.")
            self._check_nothing_is_in_the_way()
            for item in missing:
                self._put_in_place(item)
