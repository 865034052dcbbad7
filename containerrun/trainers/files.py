"""Reads a trainer's files, on whichever machine has them."""

import glob
import os
from collections.abc import Iterable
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
        """Lists the matches, following links. `**` matches any depth of folders."""

    def open(self, path: str) -> BinaryIO:
        """Opens a seekable file, or raises OSError. On another host each read is a round trip, so read little."""


def local_files(paths: Iterable[str]) -> list[File]:
    files = []
    for path in paths:
        with suppress(OSError):  # a trainer may remove an old checkpoint at any moment
            stat = os.stat(path)
            files.append(File(path, stat.st_size, stat.st_mtime, S_ISDIR(stat.st_mode)))
    return files


class LocalFiles:
    def glob(self, pattern: str) -> list[File]:
        return local_files(glob.glob(pattern, recursive=True))

    def open(self, path: str) -> BinaryIO:
        return open(path, "rb")


def inside(files: Files, folder: str, pattern: str = "*") -> dict[str, File]:
    """Returns the folder's matches, by their paths within it."""
    return {file.path[len(folder) + 1 :]: file for file in files.glob(f"{glob.escape(folder)}/{pattern}")}
