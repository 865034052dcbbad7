"""Keeps the links in the user's state directory by which readers find runs wherever their run_root is.

runs/FILE_KEY/NAME[:TAG]/ID   every run
writers/FOLDER_KEY/UID.STAGE  the stages that save checkpoints in a folder outside their run directory
open/UID                      runs whose record is not complete, so that `ps` need not open the old ones
"""

import os
import re
import select
import signal
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from containerrun.log import passed_over
from containerrun.plan.model import Identity, digest
from containerrun.record.layout import RunDir
from containerrun.record.links import identity_of
from containerrun.record.privacy import make_state_folder
from containerrun.record.privacy import state_folder as state_folder

PATIENCE_SECONDS = 3


def hung_folders(folders: Iterable[str]) -> list[str]:
    """List the folders that do not answer. A process opens each, since a thread that hung could block our exit."""
    waiting: dict[bytes, tuple[str, int]] = {}
    answers, into = os.pipe()
    quiet = [(os.POSIX_SPAWN_OPEN, stream, os.devnull, os.O_RDWR, 0) for stream in (0, 2)]
    for number, folder in enumerate(sorted(set(folders))):
        argv = ["sh", "-c", 'true <"$1"; echo "$0"', str(number), folder]
        with passed_over(OSError):
            pid = os.posix_spawn("/bin/sh", argv, {}, file_actions=[(os.POSIX_SPAWN_DUP2, into, 1), *quiet])
            waiting[b"%d" % number] = folder, pid
    os.close(into)
    poll, deadline = select.poll(), time.monotonic() + PATIENCE_SECONDS
    poll.register(answers, select.POLLIN)
    while waiting and poll.poll(max(0, deadline - time.monotonic()) * 1000) and (said := os.read(answers, 1 << 16)):
        for word in said.split():
            with passed_over(ChildProcessError):
                os.waitpid(waiting.pop(word)[1], 0)
    os.close(answers)
    for _, pid in waiting.values():
        os.kill(pid, signal.SIGKILL)  # not waited for, as it may not end until the server is back
    return [folder for folder, _ in waiting.values()]


RUN_ID = re.compile(r"\d{8}_\d{6}(_.+)?")
_left_out: set[str] = set()


def identity_folder(identity: Identity) -> Path:
    return state_folder() / "runs" / digest(identity.file) / str(identity)


def listing(folder: Path) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []


def age_order(run_id: str) -> tuple[str, int, str]:
    return run_id[:15], len(run_id), run_id


def register(run: RunDir) -> None:
    make_state_folder()
    for link in (identity_folder(run.plan.identity) / run.id, state_folder() / "open" / run.plan.uid):
        link.parent.mkdir(parents=True, exist_ok=True)
        link.unlink(missing_ok=True)
        link.symlink_to(run.path)


def is_open(uid: str) -> bool:
    return (state_folder() / "open" / uid).is_symlink()


def mark_closed(run: RunDir) -> None:
    with passed_over(OSError):
        (state_folder() / "open" / run.plan.uid).unlink()


def forget(run: RunDir) -> None:
    mark_closed(run)
    with passed_over(OSError):
        (identity_folder(run.plan.identity) / run.id).unlink()


def _targets(folders: Iterable[Path]) -> Iterator[str]:
    """Yield the targets of the links in these folders, without opening them."""
    for folder in folders:
        for name in listing(folder):
            with passed_over(OSError):
                yield os.readlink(f"{folder}/{name}")


def hung_roots(*, everything: bool) -> list[str]:
    """List the run roots that do not answer: of every run, or of those whose record is not complete."""
    folders = identity_folders(None) if everything else [state_folder() / "open"]
    return hung_folders(map(os.path.dirname, _targets(folders)))


def leave_out_hung_roots(*, everything: bool) -> list[str]:
    """Make this process skip the run roots that do not answer, and return them, so that it can say so."""
    _left_out.update(roots := hung_roots(everything=everything))
    return roots


def _runs_at(paths: Iterable[str]) -> Iterator[RunDir]:
    for path in paths:
        with passed_over(OSError):
            if os.path.dirname(path) not in _left_out and (run := RunDir(path)).plan_file.exists():
                yield run


def follow(links: Iterable[Path]) -> Iterator[RunDir]:
    for link in links:
        with passed_over(OSError):
            yield from _runs_at([os.readlink(link)])


def _writers_folder(folder: str) -> Path:
    return state_folder() / "writers" / digest(os.path.realpath(folder))


def add_writer(folder: str, run: RunDir, stage: str) -> None:
    links = _writers_folder(folder)
    links.mkdir(parents=True, exist_ok=True)
    for link in links.iterdir():
        if not link.exists():  # that run has been removed
            link.unlink(missing_ok=True)
    with suppress(FileExistsError):
        (links / f"{run.plan.uid}.{stage}").symlink_to(run.path)


def writers_to(folder: str) -> Iterator[tuple[RunDir, str]]:
    links = _writers_folder(folder)
    for name in listing(links):
        uid, _, stage = name.partition(".")
        yield from ((run, stage) for run in follow([links / name]) if identity_of(run) and run.plan.uid == uid)


def open_runs(folders: Iterable[Path] | None = None) -> list[RunDir]:
    """List the runs whose record is not complete, or only those of `folders`: another's file server may hang."""
    paths = list(_targets([state_folder() / "open"]))
    if folders is not None:
        own = set(_targets(folders))
        paths = [path for path in paths if path in own]
    runs = _runs_at(paths)
    return sorted((run for run in runs if identity_of(run)), key=lambda run: age_order(run.id))


def identity_folders(file: Path | None) -> list[Path]:
    """List the folder of each NAME[:TAG] that has been run from the file, or from any file."""
    top = state_folder() / "runs"
    files = [digest(str(file))] if file else listing(top)
    return [top / key / label for key in files for label in listing(top / key)]


def newest_first(folders: Iterable[Path]) -> Iterator[RunDir]:
    """Yield the runs in these folders, newest first. It is lazy, since most callers want only the first."""
    by_second: dict[str, list[tuple[Path, str]]] = {}
    for folder in folders:
        for name in listing(folder):
            by_second.setdefault(name[:15], []).append((folder, name))
    for second in sorted(by_second, reverse=True):
        links = [folder / name for folder, name in by_second[second] if RUN_ID.fullmatch(name)]
        with passed_over(OSError):
            links.sort(key=lambda link: (link.lstat().st_mtime_ns, age_order(link.name)), reverse=True)
        yield from follow(links)


def runs_of(identity: Identity, run_root: str) -> Iterator[RunDir]:
    """Yield the identity's runs, newest first: those in the index, and those in run_root that it lacks."""
    folder = identity_folder(identity)
    indexed, beside = set(listing(folder)), set(listing(Path(run_root)))
    for name in sorted(filter(RUN_ID.fullmatch, indexed | beside), key=age_order, reverse=True):
        found = list(follow([folder / name])) if name in indexed else []
        # The index dangles once run_root has been moved.
        if not found and name in beside and not (path := Path(run_root, name)).is_symlink():
            found = [RunDir(path)]
        yield from (run for run in found if identity_of(run) == identity)


def trial_identity(sweep: Identity, number: int) -> Identity:
    return sweep._replace(tag=f"{sweep.tag}.{number}")


class TrialFinder:
    """Finds a sweep's trials, reading each plan only once. `sweep` has the sweep's name as its tag."""

    def __init__(self, sweep: Identity, run_root: Path) -> None:
        self._sweep, self._root = sweep, run_root
        self._pattern = re.compile(rf"\d{{8}}_\d{{6}}_{re.escape(sweep.tag or '')}\.(\d+)(_\d+)?")
        self._known: dict[str, RunDir] = {}

    def newest(self) -> dict[int, RunDir]:
        """Return each trial's newest run, by the trial's number."""
        found = {}
        for name in sorted(listing(self._root), key=age_order):
            if match := self._pattern.fullmatch(name):
                run, number = self._known.get(name) or RunDir(self._root / name), int(match[1])
                if name in self._known or identity_of(run) == trial_identity(self._sweep, number):
                    found[number] = self._known[name] = run
        return dict(sorted(found.items()))


def newest_indexed(identity: Identity) -> RunDir | None:
    """Find the identity's newest run that can be read, in whichever run_root."""
    return next(filter(identity_of, newest_first([identity_folder(identity)])), None)
