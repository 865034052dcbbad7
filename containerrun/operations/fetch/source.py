"""Lists and reads the files that `fetch` asks for, on the machine that has the run's record."""

import glob
import hashlib
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

from containerrun.backends.registry import scheduler_for
from containerrun.checkpoints.choosing import Checkpoints
from containerrun.checkpoints.saves import saved_models
from containerrun.errors import Busy, Error, Failed
from containerrun.machines.ssh import machine_named
from containerrun.operations.fetch.model import BLOCK_BYTES, Item, Offer, Wanted
from containerrun.plan.paths import is_within
from containerrun.record.layout import PRIVATE, RunDir
from containerrun.status.model import Status
from containerrun.text import some
from containerrun.trainers.files import File, Files, local_files

# A live run adds to these, and what they hold so far is of use. Half of any other file is not.
_LOGS = (".log", ".jsonl", ".csv", ".tsv", ".txt", ".out")
# Weights that lie beside one of these can be loaded only with their whole folder.
_FOLDER_MARKS = ("config.json", "adapter_config.json", ".metadata")


@cache
def _machine(host: str) -> Files:
    return machine_named(host)


class _Listing:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._items: dict[str, Item] = {}
        self._tops: list[str] = []
        self._left_out: list[str] = []

    def _walk(self, top: str) -> Iterator[File]:
        """Yield a local folder's files. A snapshot's links lead to data sets, which nobody means to fetch."""

        def refuse(error: OSError) -> None:
            raise error

        homes = os.path.realpath(top), os.path.realpath(self._run.path)
        for folder, folders, names in os.walk(top, onerror=refuse):
            folders[:] = sorted(name for name in folders if name != PRIVATE)
            for path in (os.path.join(folder, name) for name in (*folders, *sorted(names))):
                if os.path.isfile(path) and any(is_within(os.path.realpath(path), home) for home in homes):
                    yield from local_files([path])
                elif os.path.islink(path):
                    self._left_out.append(path)

    def add(self, name: str, path: str, by_host: Mapping[str, Files]) -> bool:
        """Add a file or a folder under that name, from every host that has a part of it. False if none has."""
        is_found = False
        for host, files in by_host.items():
            for top in files.glob(glob.escape(path)):
                is_found, found = True, [top]
                if top.is_folder and host:
                    found = [file for last in ("*", ".*") for file in files.glob(f"{glob.escape(path)}/**/{last}")]
                elif top.is_folder:
                    found = list(self._walk(path))
                elif not (host or os.path.isfile(path)):
                    raise Error(f"{path} is not a plain file, so it cannot be fetched.")
                for file in (file for file in found if not file.is_folder):
                    inner = os.path.normpath(name + file.path.removeprefix(path))
                    item = self._items.setdefault(inner, Item(inner, file.path, host, file.size, file.modified))
                    if os.path.realpath(item.path) != os.path.realpath(file.path):
                        raise Error(f"{item.path} and {file.path} would both be {inner}. Fetch them one at a time.")
        return is_found

    def add_checkpoint(self, status: Status) -> None:
        run, history, by_host = self._run, status.history, {"": _machine("")}
        paths: Sequence[str] = ()
        if stage_name := history.checkpoint.stage if history.checkpoint else history.stage:
            stage, hosts = run.plan.stage(stage_name), scheduler_for(run.plan).known_hosts
            checkpoints = Checkpoints(run, history, stage, hosts.files_by_host(run, stage), hosts.machines(stage))
            if own := checkpoints.own():
                chosen = next((one for one in own if one.path == status.checkpoint), own[-1])
                paths, by_host = [chosen.path, *chosen.files], dict(checkpoints.listing.files.by_host)
        if not paths and history.checkpoint:
            raise Failed(f"{history.checkpoint.path} is gone, is being written, or is now another run's.")
        if not paths and (models := saved_models(run)):
            folder = os.path.dirname(models[-1].path)
            is_top = os.path.realpath(folder) in (os.path.realpath(run.path), os.path.realpath(run.working_folder))
            is_one_model = not is_top and any(os.path.exists(f"{folder}/{name}") for name in _FOLDER_MARKS)
            paths = [folder if is_one_model else models[-1].path]
        if not paths:
            kind = Busy if status.is_live else Error
            raise kind(f"{run.label} has no checkpoint{' yet' * status.is_live}. {self._choices()}")
        paths = [path.rstrip("/") for path in paths]
        base = os.path.commonpath(list(map(os.path.dirname, paths)))
        self._tops.append(os.path.relpath(paths[0], base))
        for path in [*paths[1:], paths[0]]:  # in the trainer's order, whose last file marks it as complete
            self.add(os.path.relpath(path, base), path, by_host)

    def _places(self) -> Iterator[dict[str, Files]]:
        """Yield this machine, and then the run's other hosts, which are asked only for what is not here."""
        yield {"": _machine("")}
        if hosts := list(filter(None, scheduler_for(self._run.plan).known_hosts.names)):
            yield {host: _machine(host) for host in hosts}

    def add_path(self, typed: str) -> None:
        """Add a path or pattern, which may be relative to the run's directory or to its working directory."""
        for by_host in self._places():
            for base in (str(self._run.path), self._run.working_folder):
                literal = os.path.normpath(os.path.join(base, typed))
                for pattern in (glob.escape(literal), os.path.normpath(os.path.join(glob.escape(base), typed))):
                    paths = sorted({file.path for files in by_host.values() for file in files.glob(pattern)})
                    for path in paths:
                        name = os.path.relpath(path, base) if is_within(path, base) else os.path.basename(path)
                        self._tops.append(name)
                        self.add(name, path, by_host)
                    if paths:
                        return
        raise Error(f"{self._run.label} has no {typed}. {self._choices()}")

    def _choices(self) -> str:
        names = sorted(name for name in os.listdir(self._run.path) if not name.startswith("."))
        return f"Name a path in its directory or its working directory, such as {some(names, 12)}."

    def offer(self) -> Offer:
        return Offer(self._run.label, list(self._items.values()), self._tops, self._left_out)


def offer(status: Status, paths: Sequence[str]) -> Offer:
    """List the files at those paths, or with none, those of the run's last checkpoint."""
    listing = _Listing(status.run)
    for path in paths:
        listing.add_path(path)
    if not paths:
        listing.add_checkpoint(status)
    return listing.offer()


def _check_is_unchanged(item: Item, *, is_short: bool = False) -> None:
    now = next(iter(_machine(item.host).glob(glob.escape(item.path))), None)
    has_grown = now and now.size >= item.size and (item.path.endswith(_LOGS) or ".tfevents." in item.path)
    if is_short or not (has_grown or (now and (now.size, now.modified) == (item.size, item.modified))):
        raise Busy(f"{item.path} was changed or removed while it was being fetched. Try again.")


def send(wanted: Wanted, out: Callable[[bytes], object]) -> None:
    """Pass to `out` the rest of each file, and its digest. A file that changes meanwhile gets none."""
    for item, start in wanted:
        _check_is_unchanged(item)
        digest, position = hashlib.sha256(), 0
        with _machine(item.host).open(item.path) as file:
            while block := file.read(min(BLOCK_BYTES, item.size - position)):
                digest.update(block)
                if rest := block[max(0, start - position) :]:
                    out(rest)
                position += len(block)
        _check_is_unchanged(item, is_short=position < item.size)
        out(digest.digest())
