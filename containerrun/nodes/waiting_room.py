"""Keeps a user's queued runs, which have no process of their own, and starts the waiter that serves them.

A room is a private folder in memory, since each run's entry holds its environment and secrets. The waiter keeps
nothing else, so it can be killed and replaced at any moment. Runs share a room unless they differ in what a
process cannot set for its child, such as its groups, or in their release.
"""

import fcntl
import json
import os
import re
import resource
import signal
import subprocess
import time
from contextlib import suppress
from functools import cache, lru_cache
from pathlib import Path

import msgspec

from containerrun.errors import Error
from containerrun.gpu.line import Line, Waiter, holder_of, is_locked
from containerrun.log import passed_over
from containerrun.plan.model import digest
from containerrun.record.index import listing
from containerrun.record.layout import text_of, write_whole
from containerrun.record.privacy import make_state_folder, state_folder
from containerrun.record.processes import ProcessId

_LIMITS = sorted({getattr(resource, name) for name in dir(resource) if name.startswith("RLIMIT_")})
_START_SECONDS = 10


class Inherited(msgspec.Struct):
    """Holds what a fork of the command that queued the run would have inherited."""

    environment: dict[str, str]
    umask: int
    limits: list[tuple[int, int]]
    cores: list[int]

    @classmethod
    def of_this_process(cls, environment: dict[str, str]) -> "Inherited":
        os.umask(umask := os.umask(0o077))
        return cls(environment, umask, list(map(resource.getrlimit, _LIMITS)), sorted(os.sched_getaffinity(0)))

    def take_on(self) -> None:
        """Set the limits and the cores. The waiter has already given this process the rest."""
        for kind, limit in zip(_LIMITS, self.limits, strict=False):
            with passed_over(OSError, ValueError):
                resource.setrlimit(kind, limit)
        with passed_over(OSError):
            os.sched_setaffinity(0, self.cores)


class RoomEntry(msgspec.Struct):
    """Describes a run that waits in a room. Its file has the name of its ticket in the line for GPUs."""

    run_dir: str
    waiter: Waiter
    is_remote: bool
    group: str
    parallel: int
    argv: list[str]
    """Starts the starter, a fork of which takes the run's turn."""
    waiter_argv: list[str]
    """Starts the room's waiter. A command of any release may read it."""
    inherited: Inherited
    after: str = ""
    """The directory of a run that must succeed before this one joins the line."""

    @classmethod
    def decode(cls, text: bytes) -> "RoomEntry":
        return msgspec.convert(json.loads(text), cls)  # unlike msgspec, json takes text that is not UTF-8


def _top() -> Path:
    return Path(f"/dev/shm/containerrun-{os.getuid()}")


def _is_private(folder: Path) -> bool:
    found = folder.lstat()
    return found.st_uid == os.getuid() and found.st_mode & 0o170077 == 0o040000


def make() -> None:
    """Make the folder of this user's rooms. Raises Error unless it is private and in memory."""
    try:
        _top().mkdir(mode=0o700, exist_ok=True)
        if not _is_private(_top()):
            raise Error(f"cannot queue the run: {_top()} is not your private folder. Have it removed.")
    except OSError as error:
        raise Error(f"cannot queue the run in {_top()}: {error.strerror}. Use --wait-gpus.") from None
    mounts = [line.split()[1:3] for line in text_of(Path("/proc/self/mounts")).splitlines()]
    folders = {str(folder) for folder in (_top().resolve(), *_top().resolve().parents)}
    above = [(len(point), kind) for point, kind in reversed(mounts) if point in folders]
    if max(above, key=lambda mount: mount[0], default=(0, ""))[1] not in ("tmpfs", "ramfs", "devtmpfs"):
        raise Error("cannot queue the run: /dev/shm is no tmpfs, so its environment would be on disk. Use --wait-gpus.")


@cache
def _surroundings() -> str:
    """Digest what a command must share with a room's runs in order to start their waiter."""
    own, groups = ProcessId.of(os.getpid()), (os.getgid(), sorted({os.getgid(), *os.getgroups()}))
    return digest(ascii((str(state_folder()), own.boot_id, own.namespace, groups, os.environ.get("SLURM_JOB_ID"))))


def add(entry: RoomEntry) -> Path:
    """Put a run in its room, and return its file."""
    make()
    cgroup = re.sub(r"/(session|vte-spawn|tmux-spawn)-[^/]*\.scope", "", text_of(Path("/proc/self/cgroup")))
    hard_limits = [hard for _, hard in entry.inherited.limits]
    room = _top() / f"{_surroundings()}-{digest(ascii((entry.waiter_argv, cgroup, os.nice(0), hard_limits)))}"
    path = room / Line().next_name()
    while True:
        room.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):  # a waiter that has served its last run removes the room
            write_whole(path, json.dumps(msgspec.to_builtins(entry)))
            return path


def entries(room: Path) -> list[str]:
    return sorted(name for name in listing(room) if name[:1].isdigit() and not name.endswith(".starting"))


def starting(entry: Path) -> Path:
    """Return the name that the entry has from when the run has its cards until its driver is in the record."""
    return entry.with_suffix(".starting")


def is_waiting(entry: Path) -> bool:
    """Say whether the run is still in its room. Another user's cannot be seen, and gets the benefit of the doubt."""
    try:
        entry.stat()
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def is_starting(entry: Path) -> bool:
    return is_locked(starting(entry))


def withdraw(entry: Path) -> None:
    """Take the run out of its room and out of the line. The path is from a record, so it is checked first."""
    if entry.parent.parent == _top():
        for path in (entry, starting(entry)):
            with suppress(OSError):
                path.unlink()
        Line().remove(entry.name)


def holder_name(room: Path) -> str:
    """Name the file in the line by which a room's waiter holds the places of all its runs."""
    return f"waiter-{os.getuid()}-{room.name}"


def _start(room: Path, lock: int) -> ProcessId:
    if not (text := next(filter(None, (text_of(room / name) for name in entries(room))), "")):
        raise Error("the queued run was stopped before its waiter had started.")
    argv = json.loads(text)["waiter_argv"]
    with (make_state_folder() / "waiter.log").open("ab") as log:
        child = subprocess.Popen([*argv, room], stdin=lock, stdout=log, stderr=log, cwd="/", start_new_session=True)
    os.ftruncate(lock, 0)
    os.write(lock, msgspec.json.encode(holder_of(child.pid)))
    return ProcessId.of(child.pid)


def ensure_waiter(room: Path) -> ProcessId:
    """Return the room's waiter, after starting one if there is none, or replacing one that is stuck."""
    line, deadline = Line(), time.monotonic() + _START_SECONDS
    line.make()
    path = line.folder / holder_name(room)
    while time.monotonic() < deadline:
        lock = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o644)
        try:
            if os.fstat(lock).st_uid != os.getuid():
                break
            os.fchmod(lock, 0o644)
            with suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return _start(room, lock)
        finally:
            os.close(lock)
        holder = line.read(path.name)
        if holder and (process := ProcessId.of(holder.process[0])).start == holder.process[1]:
            if not holder.is_stuck:
                return process
            process.send(signal.SIGKILL)
            line.remove(path.name)  # one that hangs in the kernel keeps its lock
        time.sleep(0.02)
    raise Error(f"cannot start the queue's waiter: {path} is held by something else. Have it removed.")


def revive_waiters() -> None:
    """Bring back the waiter of each room that has runs and no working waiter. It looks at most once a second."""
    _revive(int(time.monotonic()))


@lru_cache(maxsize=1)
def _revive(_second: int) -> None:
    with passed_over(OSError, Error, ValueError):
        for name in listing(_top()):
            if name.startswith(_surroundings()) and _is_private(_top()) and entries(_top() / name):
                ensure_waiter(_top() / name)
