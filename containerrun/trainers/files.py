"""Reading a trainer's files, on whichever machine has them."""

import glob
import os
from contextlib import suppress
from stat import S_ISDIR
from typing import BinaryIO, NamedTuple, Protocol


class File(NamedTuple):
    path: str
    size: int
    modified: float
    is_folder: bool = False


class Files(Protocol):
    def glob(self, pattern: str) -> list[File]:
        """`**` matches any depth of folders. Links are followed."""

    def open(self, path: str) -> BinaryIO:
        """A seekable file. On another host each read is a round trip, so read little. Raises OSError."""


class LocalFiles:
    def glob(self, pattern: str) -> list[File]:
        files = []
        for path in glob.glob(pattern, recursive=True):
            with suppress(OSError):  # a trainer may remove an old checkpoint at any moment
                stat = os.stat(path)
                files.append(File(path, stat.st_size, stat.st_mtime, S_ISDIR(stat.st_mode)))
        return files

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")


def inside(files: Files, folder: str, pattern: str = "*") -> dict[str, File]:
    """The folder's matches, by their paths within it."""
    return {file.path[len(folder) + 1 :]: file for file in files.glob(f"{glob.escape(folder)}/{pattern}")}
