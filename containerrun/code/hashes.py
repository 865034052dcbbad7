"""Hashes files: one by one, here or on another host, and as the sets that `build.inputs` and `requires` name."""

import glob
import hashlib
import os
from collections.abc import Iterable, Iterator
from shlex import join

from containerrun.config.schema import Run

REQUIRED, REQUIRED_FOLDERS = "required files", "required folders"
_LARGEST_HASHED = 64 << 20


def hash_file(path: str) -> str:
    """Return the file's SHA-256, or nothing if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return hashlib.sha256(file.read()).hexdigest()
    except OSError:
        return ""


def hashes_under(root: str | os.PathLike[str], names: Iterable[str]) -> dict[str, str]:
    return {name: hash_file(f"{root}/{name}") for name in names}


def hashing_line(names: Iterable[str]) -> str:
    """Return the shell line that hashes these files on another host. `hashes_in_listing` reads its output."""
    return join(["printf", "%s\\0", *names]) + " | xargs -0 sha256sum -- 2>/dev/null"


def hashes_in_listing(listing: list[str]) -> dict[str, str]:
    """Read the lines of GNU's sha256sum, which puts a backslash before one whose name it has escaped."""
    plain = (line[1:].replace("\\\\", "\\") if line.startswith("\\") else line for line in listing)
    return {line[66:]: line[:64] for line in plain}


def stamp(path: str | os.PathLike[str]) -> list[int]:
    """Return the size and time that stand in for the hash of a large file, or nothing if it is gone."""
    try:
        found = os.stat(path)
    except OSError:
        return []
    return [found.st_size, found.st_mtime_ns]


def hash_files(root: str, paths: Iterable[str]) -> str:
    """Hash the names and contents together. For a very large file, its size and time stand in for its content."""
    total = hashlib.sha256()
    for path in sorted(paths):
        total.update(os.fsencode(path) + b"\0")
        if not (found := stamp(full := os.path.join(root, path))):
            total.update(b"unreadable")
        elif os.path.isfile(full) and found[0] > _LARGEST_HASHED:
            total.update(f"{found[0]} {found[1]}".encode())
        elif os.path.isfile(full):
            total.update(bytes.fromhex(hash_file(full)) or b"unreadable")
    return total.hexdigest()[:32]


def _files_under(root: str, path: str) -> Iterator[str]:
    if not os.path.isdir(os.path.join(root, path)):
        yield path
    for folder, folders, names in os.walk(os.path.join(root, path)):
        folders[:] = [name for name in folders if not name.startswith(".") and name != "__pycache__"]
        yield from (os.path.relpath(os.path.join(folder, name), root) for name in names)


def build_inputs(config: Run) -> list[str]:
    """List the files that the build's `inputs` match, less its own outputs and any run directory."""
    if not config.build:
        return []
    root = config.workspace
    found = {
        os.path.normpath(file)
        for pattern in config.build.inputs
        for match in glob.glob(pattern.removeprefix(root + "/"), root_dir=root, recursive=True)
        for file in _files_under(root, match)
    }
    left_out = {os.path.normpath(output) for output in config.build.outputs}
    folders = {folder for path in found for folder in _parents(path)}
    left_out |= {folder for folder in folders if os.path.isdir(os.path.join(root, folder, ".containerrun"))}
    return [path for path in found if left_out.isdisjoint((path, *_parents(path)))]


def _parents(path: str) -> Iterator[str]:
    while (path := os.path.dirname(path)) not in ("", "/"):
        yield path


def _required_paths(config: Run) -> list[str]:
    return [match for pattern in config.requires for match in glob.glob(pattern) or [pattern]]


def _hash_required(paths: list[str]) -> str:
    """Hash required files by their content, and a required folder, which is often a data set, by its listing."""
    parts = []
    for path in paths:
        if os.path.isdir(path):
            with os.scandir(path) as entries:
                files = sorted((e.name, e.stat().st_size, e.stat().st_mtime_ns) for e in entries if e.is_file())
            parts.append(f"{path} {files}")
        else:
            parts.append(hash_files("/", [path]))
    return hashlib.sha256(os.fsencode("\0".join(parts))).hexdigest()[:32]


def folder_part(config: Run) -> dict[str, str]:
    """Hash the required folders alone, which `if_changed` counts as data too."""
    folders = [path for path in _required_paths(config) if os.path.isdir(path)]
    return {REQUIRED_FOLDERS: _hash_required(folders)} if folders else {}


def code_parts(config: Run) -> dict[str, str]:
    """Hash the build's inputs and the required files, under the names by which a change is reported."""
    return {
        "build inputs": hash_files(config.workspace, build_inputs(config)),
        REQUIRED: _hash_required(_required_paths(config)),
    }
