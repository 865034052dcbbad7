"""Keeps the line of runs that wait for GPUs, for all users of a machine. It is a folder, and has no server.

A ticket is a file whose name gives its order. It counts while its holder keeps an flock, on the ticket itself or on
the one file that stands for all of a waiter's runs. A holder that has stopped touching that file is passed.

Runs are served first come, first served, so cards stand idle until a large run has them all. A later run passes only
for cards that no earlier one may use, and a plain `up` takes only those. The line is on the machine where `up` is
typed, so runs for the same hosts from different machines are in no order among themselves.
"""

import fcntl
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from containerrun.errors import Error
from containerrun.gpu import claims
from containerrun.log import passed_over
from containerrun.users import user_name

GPU_LINE = "queue"
_STUCK_SECONDS = 45
_LAST = "last"
"""Letters come after the digits of every ticket."""
_CAREFULLY = os.O_NOFOLLOW | os.O_NONBLOCK
_MOST_BYTES = 1 << 20


class Need(msgspec.Struct, frozen=True):
    """So many of one node's cards. They go by UUID, so it does not matter by what name a host is reached."""

    pool: frozenset[str]
    count: int


class Waiter(msgspec.Struct, frozen=True):
    """A run that waits, as its ticket describes it."""

    run: str
    """NAME[:TAG]."""
    uid: str
    """The plan's."""
    needs: list[Need]
    process: tuple[int, str] = (0, "")
    """The pid and its start time."""
    has_spares: bool = False
    holder: str = ""
    """The file of the shared waiter that holds the place. Empty if the run's own process does."""
    runs_per_gpu: int = 1
    user: str = ""
    is_stuck: bool = False
    """Its process is suspended, as by Ctrl-Z, or has stopped looking at the cards."""
    is_aside: bool = False
    """It lets others pass, as a host of its own does not answer."""

    @property
    def cards(self) -> frozenset[str]:
        return frozenset().union(*(need.pool for need in self.needs))

    @property
    def gpus(self) -> int:
        return sum(need.count for need in self.needs)

    def is_blocked_by(self, cards: Iterable[str]) -> bool:
        """Tell whether the run cannot start without one of these cards."""
        return any(len(need.pool.difference(cards)) < need.count for need in self.needs)

    def __str__(self) -> str:
        return f"{self.run} of user {self.user}"


class PlaceInLine(NamedTuple):
    number: int
    """From 1, among those that wait for any of the same cards."""
    waiter: Waiter
    since: float


def _state_and_start(pid: int) -> tuple[str, str]:
    with suppress(OSError, IndexError):
        fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].decode().split()
        return fields[0], fields[19]
    return "", ""


def _is_held(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    return False


def is_locked(path: Path) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return _is_held(file.fileno())
    return False


def holder_of(pid: int) -> Waiter:
    """Describe a shared waiter, for the file that stands for all of its runs."""
    return Waiter("", "", [], (pid, _state_and_start(pid)[1]))


class Line:
    """The line for GPUs or, by another name, for a sweep's slots. A slot is kept for as long as its trial runs."""

    def __init__(self, name: str = GPU_LINE) -> None:
        self.folder = claims.FOLDER / name

    def make(self) -> None:
        """Make the line's folder. Raises Error if this user could not join it."""
        for folder in (claims.FOLDER, self.folder):
            os.close(claims.open_folder(folder, 0o1777))
        if not os.access(self.folder, os.W_OK):
            raise Error(f"cannot join the queue: {self.folder} is not writable. Have its owner remove it.")

    def names(self) -> list[str]:
        try:
            return sorted(name for name in os.listdir(self.folder) if name[:1].isdigit() and name.endswith(".place"))
        except OSError:
            return []

    def next_name(self) -> str:
        # The clock may have been set back since the last one joined.
        number = max([time.time_ns(), *(_number(name) + 1 for name in self.names()[-1:])])
        return f"{number:020}-{os.urandom(4).hex()}.place"

    def remove(self, name: str) -> None:
        with suppress(OSError):  # another user's stays, and counts for nothing
            (self.folder / name).unlink()

    def read(self, name: str, holders: dict[str, Waiter | None] | None = None) -> Waiter | None:
        """Read a ticket; None if its holder has left. `holders` remembers the shared waiters during one look."""
        with (
            passed_over(OSError, msgspec.DecodeError),
            suppress(FileNotFoundError),
            open(os.open(self.folder / name, os.O_RDONLY | _CAREFULLY), "rb") as file,
        ):
            found, waiter = os.fstat(file.fileno()), msgspec.json.decode(file.read(_MOST_BYTES) or b"", type=Waiter)
            waiter = replace(waiter, user=user_name(found.st_uid), is_aside=not found.st_mtime)
            if not waiter.holder and _is_held(file.fileno()):
                is_late = self.folder.name == GPU_LINE and time.time() - found.st_mtime > _STUCK_SECONDS
                is_suspended = _state_and_start(waiter.process[0]) == ("T", waiter.process[1])
                return replace(waiter, is_stuck=is_late or is_suspended)
            if waiter.holder and holders is not None:
                if waiter.holder not in holders:
                    holders[waiter.holder] = self.read(os.path.basename(waiter.holder))
                if holder := holders[waiter.holder]:
                    return replace(waiter, is_stuck=holder.is_stuck)
        return None

    def tickets(self, before: str = _LAST) -> Iterator[tuple[str, Waiter]]:
        """Yield the tickets that are held, first come first. The others are removed: a new waiter puts its own back."""
        holders: dict[str, Waiter | None] = {}
        for name in (name for name in self.names() if name < before):
            if waiter := self.read(name, holders):
                yield name, waiter
            else:
                self.remove(name)

    def contenders(self, before: str = _LAST) -> Iterator[tuple[str, Waiter]]:
        """Yield the tickets that nobody may pass. One that steps aside takes its user's like sleeping runs along."""
        aside: set[tuple[object, ...]] = set()
        for name, waiter in self.tickets(before):
            wants = (waiter.user, waiter.has_spares, *waiter.needs)
            if waiter.is_aside:
                aside.add(wants)
            elif not (waiter.is_stuck or (waiter.holder and wants in aside)):
                yield name, waiter

    def places(self) -> list[PlaceInLine]:
        found: list[PlaceInLine] = []
        counts: dict[frozenset[str], int] = {}
        for name, waiter in self.tickets():
            cards = waiter.cards
            ahead = sum(count for theirs, count in counts.items() if not cards.isdisjoint(theirs))
            counts[cards] = counts.get(cards, 0) + 1
            found.append(PlaceInLine(ahead + 1, waiter, _number(name) / 1e9))
        return found

    def last_place(self, waiter: Waiter) -> "Ticket":
        """Return the place that the run would have, without joining."""
        return Ticket(self, _LAST, waiter)

    def write(self, name: str, waiter: Waiter) -> int:
        """Write a ticket, and return the descriptor that locks it."""
        self.make()
        unlisted = self.folder / f".{os.urandom(8).hex()}"
        try:
            lock = os.open(unlisted, os.O_WRONLY | os.O_CREAT | os.O_EXCL)
            os.fchmod(lock, 0o644)
            fcntl.flock(lock, fcntl.LOCK_EX)
            os.write(lock, msgspec.json.encode(waiter))
            unlisted.rename(self.folder / name)
        except OSError as error:
            self.remove(unlisted.name)
            raise Error(f"cannot join the queue in {self.folder}: {error.strerror}. Make room there.") from None
        return lock

    def put(self, name: str, waiter: Waiter) -> None:
        """Write a ticket that a shared waiter holds."""
        os.close(self.write(name, waiter))

    def join(self, waiter: Waiter, name: str = "") -> "Ticket":
        """Take the last place for this process, or take over the place with that name."""
        waiter = replace(waiter, process=holder_of(os.getpid()).process, holder="")
        name = name or self.next_name()
        return Ticket(self, name, waiter, self.write(name, waiter))


def _number(name: str) -> int:
    digits = name.partition("-")[0]
    return int(digits) if digits.isdecimal() else 0


class Ticket:
    """A place in a line that this process holds."""

    def __init__(self, line: Line, name: str, waiter: Waiter, lock: int | None = None) -> None:
        self.line, self.name, self.waiter, self._lock = line, name, waiter, lock

    def ahead(self) -> Iterator[Waiter]:
        """Yield the runs that came earlier and want any of the same cards."""
        cards = self.waiter.cards
        return (other for _, other in self.line.contenders(self.name) if not cards.isdisjoint(other.cards))

    def kept(self) -> dict[str, str]:
        """Find the cards that an earlier run might take, and so this one must not, by UUID."""
        found: dict[str, str] = {}
        for other in self.ahead():
            found = dict.fromkeys(other.cards, f"kept for {other}, which is ahead in the queue") | found
            if self.waiter.is_blocked_by(found):
                break
        return found

    def change_needs(self, needs: list[Need]) -> None:
        self.waiter = replace(self.waiter, needs=needs)
        before, self._lock = self._lock, self.line.write(self.name, self.waiter)
        if before is not None:
            os.close(before)

    def renew(self) -> None:
        """Show that we are not stuck. A ticket that has been removed, as by a cleaning of /tmp, is written again."""
        if self._lock is not None and os.fstat(self._lock).st_nlink:
            os.utime(self._lock)
        else:
            self.change_needs(self.waiter.needs)

    def step_aside(self) -> None:
        """Let others pass until the next `renew`."""
        if self._lock is not None:
            os.utime(self._lock, (0, 0))

    def leave(self) -> None:
        if self._lock is not None:
            self.line.remove(self.name)
            os.close(self._lock)
        self._lock = None


def waiting() -> list[PlaceInLine]:
    """List the runs that wait for GPUs, of every user, first come first."""
    return Line().places()
