"""Keeps the host's copy of a workspace equal to the sender's, and links `remote_workspace` into it."""

import fcntl
import glob
import json
import os
import re
import shutil
import subprocess
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any

from containerrun import limits
from containerrun.config import sent
from containerrun.errors import Error

# The host's own checkout must not bring back a program that was deleted, or lend its compiled files.
_NOT_LINKED = re.compile(r"\.git|__pycache__|log_.*_runs|runs\.toml|.*\.(py|pyc|sh|c|cc|cpp|cu|cuh|h|hpp|o)")


def _stamp(path: str) -> list[int]:
    with suppress(OSError):
        found = os.lstat(path)
        return [found.st_size, found.st_mtime_ns]
    return []


def _folders_above(paths: Iterator[str]) -> set[str]:
    folders: set[str] = set()
    for path in paths:
        while (path := os.path.dirname(path)) not in folders:
            folders.add(path)
    return folders


class Mirror:
    """One update of one workspace. Paths are the sender's, and each lies here at `root` + path.

    `files` gives each file's version and whether it is code, and `links` each link's target.
    """

    def __init__(self, root: str, workspace: str, files: dict[str, list[Any]], links: dict[str, str]) -> None:
        self._root, self._workspace, self._files, self._links = root, workspace, files, links
        os.makedirs(f"{root}/{sent.MARK}", exist_ok=True)
        self._lock = os.open(f"{root}/{sent.MARK}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        with suppress(OSError):  # some file systems have no locks
            fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._record: dict[str, Any] = {"files": {}, "links": {}, "tracked": [], "empty": [], "commit": ""}
        self._record |= sent.record_of(root + workspace)
        self._folders = _folders_above(iter([*files, *links, workspace.rstrip("/") + "/."]))

    def _write_record(self) -> None:
        file = sent.record_file(self._root, self._workspace)
        file.with_suffix(".new").write_text(json.dumps(self._record))
        file.with_suffix(".new").replace(file)

    def _is_current(self, path: str) -> bool:
        """Say whether a file need not be sent. What a run has written over a file that is no code is kept."""
        (version, is_code), had = self._files[path], self._record["files"].get(path)
        stamp = _stamp(self._root + path)
        return bool(had and had[0] == version and stamp and (stamp == had[1] or not is_code))

    def _may_remove(self, path: str) -> bool:
        """Say whether what is there is the file that was sent, or a program: not a run's output, or the host's own."""
        (folder, name), had = os.path.split(self._root + path), self._record["files"][path]
        is_ours = not had or had[1] == _stamp(self._root + path) or _NOT_LINKED.fullmatch(name)
        return bool(is_ours) and os.path.realpath(folder) == folder

    def prepare(self) -> dict[str, Any]:
        """Remove what the sender no longer has, make the folders, and say what must be sent."""
        root, record = self._root, self._record
        gone = record["files"].keys() - self._files.keys()
        for path in filter(self._may_remove, gone):
            with suppress(OSError):
                os.unlink(root + path)
        for path in sorted(_folders_above(iter(gone)).union(record["empty"]) - self._folders, reverse=True):
            with suppress(OSError):  # it holds what a run has made
                os.rmdir(root + path)
        for path in sorted(self._folders):
            if os.path.islink(root + path):  # nothing may be written through it, into remote_workspace
                os.unlink(root + path)
            os.makedirs(root + path, exist_ok=True)
        # Should the connection be cut, the next update must still know of each file that may have arrived.
        wanted = [path for path in self._files if not self._is_current(path)]
        record["files"] = {path: record["files"].get(path) for path in self._files} | dict.fromkeys(wanted)
        self._write_record()
        return {"wanted": wanted, "commit": record["commit"]}

    def store(self, files: list[list[Any]], packed: bytes) -> None:
        content, start, new = zlib.decompress(packed), 0, f"{self._root}/{sent.MARK}/next"
        for path, version, size, is_program in files:
            mode = 0o777 if is_program else 0o666
            with open(os.open(new, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, mode), "wb") as file:
                file.write(content[start : (start := start + size)])
            os.replace(new, self._root + path)
            self._record["files"][path] = [version, _stamp(self._root + path)]

    def store_commit(self, top: str, commit: str, branch: str, pack: bytes) -> None:
        """Make a checkout that has the one commit and no file's content, for scripts that ask git where they are."""
        folder = self._root + top
        shutil.rmtree(f"{folder}/.git", ignore_errors=True)
        steps = [["init", "-q", "--template="], ["index-pack", "--stdin"], ["symbolic-ref", "HEAD", branch]]
        try:
            for words in [*steps, ["update-ref", "HEAD", commit], ["read-tree", "HEAD"]]:
                own = [] if words[0] == "init" else ["--git-dir=.git"]
                subprocess.run(["git", *own, *words], cwd=folder, input=pack, capture_output=True, check=True)
            with open(f"{folder}/.git/shallow", "w") as file:
                file.write(commit + "\n")
        except (OSError, subprocess.CalledProcessError):  # the run's record needs no git
            shutil.rmtree(f"{folder}/.git", ignore_errors=True)
        self._record["commit"] = f"{commit} {branch}"

    def _links_to(self, data: str, levels: int) -> Iterator[tuple[str, str]]:
        """Yield a link for each entry of remote_workspace, and of the folders above it, that was not sent."""
        inside = self._workspace + "/"
        places = {path: f"{data}/{path[len(inside) :]}" for path in self._folders if (path + "/").startswith(inside)}
        for level in range(1, levels + 1):
            places[os.path.normpath(self._workspace + "/.." * level)] = os.path.normpath(data + "/.." * level)
        for path, theirs in places.items():
            with suppress(OSError), os.scandir(theirs) as entries:
                for entry in entries if (path + "/").startswith(inside) else islice(entries, limits.FOLDER_ENTRIES):
                    own, target = os.path.join(path, entry.name), os.path.normpath(entry.path)
                    is_taken = own in self._files or own in self._folders or self._root.startswith(target + "/")
                    if not (is_taken or _NOT_LINKED.fullmatch(entry.name)):
                        yield own, target

    def _link(self, links: dict[str, str]) -> None:
        for path, target in self._record["links"].items():
            with suppress(OSError):
                if links.get(path) != target and os.readlink(self._root + path) == target:
                    os.unlink(self._root + path)
        for path, target in links.items():
            with suppress(FileExistsError):
                os.symlink(target, self._root + path)
        self._record["links"] = links

    def _import_from_the_copy(self, data: str, stages: list[dict[str, Any]]) -> None:
        """Put what was sent before the host's own checkout, where a Python there has that installed as editable."""
        from containerrun.code.outside import import_paths  # slow to import, and most commands do without
        from containerrun.config.schema import Run, Stage

        config = Run(workspace=data, stages=[Stage(**stage) for stage in stages])
        for path in import_paths(config, [f"{data}/.venv", f"{data}/venv"]):
            is_module = os.path.isfile(path) or os.path.exists(f"{path}/__init__.py")
            name = os.path.relpath(os.path.dirname(path) if is_module else path, data)
            if not name.startswith("..") and (own := os.path.normpath(f"{self._workspace}/{name}")) in self._folders:
                os.environ["PYTHONPATH"] = f"{self._root}{own}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")

    def _has_own(self, pattern: str) -> bool:
        """Say whether the host has anything at a path or glob here, apart from what was sent."""
        for match in [pattern] if os.path.exists(pattern) else glob.iglob(pattern, recursive=True):
            path = match.removeprefix(self._root)
            if path in self._folders or (path in self._record["empty"] and not os.path.islink(match)):
                if self._has_own(glob.escape(match) + "/*"):
                    return True
            elif match == path or path not in self._files:
                return True
        return False

    def finish(self, fields: dict[str, Any]) -> dict[str, Any]:
        """Make the links and the record. Returns those of the needed paths that this host lacks."""
        root, data = self._root, fields["remote_workspace"]
        data = data and os.path.join(os.path.expanduser("~"), os.path.expanduser(os.path.expandvars(data)))
        if data and not os.path.isdir(data):
            raise Error(f"remote_workspace: {data} is not a folder. Create it there, or correct the path.")
        self._link((dict(self._links_to(os.path.normpath(data), fields["levels"])) if data else {}) | self._links)
        if data:
            self._import_from_the_copy(os.path.realpath(data), fields["stages"])
        self._record |= {"git": fields["git"], "tracked": fields["tracked"], "empty": []}
        for path in sorted(set(fields["folders"]) - self._folders):
            if os.path.dirname(path) in self._folders or os.path.dirname(path) in self._record["empty"]:
                with suppress(FileExistsError):
                    os.mkdir(root + path)
                    self._record["empty"].append(path)
        with suppress(FileExistsError):
            os.symlink(root + fields["home"], f"{root}/{sent.MARK}/home")
        self._write_record()
        os.close(self._lock)
        places = {name: os.path.join(root + self._workspace, os.path.expanduser(name)) for name in fields["needed"]}
        missing = [name for name, path in places.items() if not self._has_own(os.path.normpath(path))]
        return {"missing": missing, "remote_workspace": data}
