"""Remembers which runs each host has, so that a later command finds them with no flag.

Each answer of a host replaces what was known. The host's run directories stay the only record.
"""

import json
import os
import time
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote

from containerrun.plan.model import digest
from containerrun.record import index
from containerrun.record.privacy import make_state_folder

_STARTING_SECONDS = 24 * 3600


class KnownRun(NamedTuple):
    label: str
    """NAME or NAME:TAG."""
    id: str
    """Empty for one that was being started when the host last answered."""
    started: float
    is_open: bool
    path: str

    def matches(self, reference: str) -> bool:
        label, _, run_id = reference.partition("/")
        is_named = fnmatchcase(self.label, label) or self.label.partition(":")[0] == label
        is_starting_sweep = not self.id and label.startswith(self.label + ".")
        return reference.rstrip("/") == self.path or ((is_named or is_starting_sweep) and run_id in ("", self.id))


class KnownHost(NamedTuple):
    """The runs that one runs.toml has on one host. `file` is empty for commands that were typed near none."""

    name: str
    address: str
    file: str
    file_there: str
    runs: list[KnownRun]


def runs_in(folders: Iterable[Path]) -> list[KnownRun]:
    """List the runs in folders of this machine's index, without going to their file server."""
    opened, runs = set(), []
    for name in index.listing(folder := index.state_folder() / "open"):
        with suppress(OSError):
            opened.add(os.readlink(folder / name))
    for link in (folder / name for folder in folders for name in index.listing(folder)):
        with suppress(OSError):
            path = os.readlink(link)
            runs.append(KnownRun(link.parent.name, link.name, link.lstat().st_mtime, path in opened, path))
    return runs


def _file(host: KnownHost) -> Path:
    return index.state_folder() / "hosts" / quote(host.name, safe="@") / f"{digest(host.file)}.json"


def _read(path: Path) -> KnownHost | None:
    with suppress(OSError, ValueError, TypeError):
        name, address, file, file_there, runs = json.loads(path.read_bytes())
        return KnownHost(name, address, file, file_there, [KnownRun(*run) for run in runs])
    return None


def hosts(file: Path | None) -> list[KnownHost]:
    """List the hosts that have runs of this runs.toml, or of any."""
    paths = (index.state_folder() / "hosts").glob(f"*/{digest(str(file)) if file else '*'}.json")
    return list(filter(None, map(_read, sorted(paths))))


def _write(host: KnownHost) -> None:
    path = _file(host)
    with suppress(OSError):  # --on still finds the runs
        make_state_folder()
        path.parent.mkdir(parents=True, exist_ok=True)
        (new := path.with_suffix(f".{os.getpid()}")).write_text(json.dumps(host))
        new.replace(path)
        if not host.runs:
            path.unlink()


def add(host: KnownHost) -> None:
    _write(host._replace(runs=(before.runs if (before := _read(_file(host))) else []) + host.runs))


def update(host: KnownHost, *, settled: str = "") -> None:
    """Take a host's answer. `settled` is the label of a start that is over, whether or not it made a run."""
    runs = before.runs if (before := _read(_file(host))) else []
    old = {run.path for run in runs}
    new = {run.label.partition(":")[0] for run in host.runs if run.path not in old}
    starting = [run for run in runs if not run.id and run.label != settled and run.label.partition(":")[0] not in new]
    recent = [run for run in starting if time.time() - run.started < _STARTING_SECONDS]
    _write(host._replace(runs=host.runs + recent))
