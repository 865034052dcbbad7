"""Claims GPUs, in a way that all users of a machine see. node.sh makes the same claims over ssh.

A claim is an flock on the folder FOLDER/UUID, so it ends with its holder. Beside it, the link UUID.UID says who
that is. Nothing is ever opened for writing here, so another user's link cannot turn us against a file of ours.

Runs with `runs_per_gpu` = K hold that lock together, and each also locks a seat: the folder UUID+UID+K+N. A card that
is claimed is joined only by the user who has seats on it. Where the values of K differ, the lowest counts.
"""

import fcntl
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from containerrun.errors import NO_ROOM, Error
from containerrun.log import passed_over

FOLDER = Path("/tmp/containerrun-gpus")
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


class Seats(NamedTuple):
    """How full a card is that this user's runs share."""

    taken: int
    most: int
    """The lowest `runs_per_gpu` among them."""

    def admits(self, runs_per_gpu: int) -> bool:
        return self.taken < min(self.most, runs_per_gpu)


def seats_named(names: list[str]) -> dict[str, Seats]:
    """Sum up, by UUID, the seats that have these folder names."""
    limits: dict[str, list[int]] = {}
    for name in names:
        if found := re.fullmatch(r"(.+)\+\d+\+(\d+)\+\d+", name):
            limits.setdefault(found[1], []).append(int(found[2]))
    return {uuid: Seats(len(each), min(each)) for uuid, each in limits.items()}


def open_folder(path: Path, mode: int) -> int:
    try:
        try:
            os.mkdir(path)
            os.chmod(path, mode)
        except FileExistsError:
            pass
        try:
            return os.open(path, _DIRECTORY)
        except PermissionError:
            time.sleep(0.5)  # another user, with a strict umask, may be between mkdir and chmod
            return os.open(path, _DIRECTORY)
    except OSError as error:
        fix = f"Make room in {FOLDER.parent}" if error.errno in NO_ROOM else "Have its owner remove it"
        raise Error(f"cannot claim GPUs in {path}: {error.strerror}. {fix}.") from None


def _lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _turn() -> Iterator[None]:
    """Admit one claimant at a time, so that two never take half each.

    One that is suspended in its turn, as by Ctrl-Z, is waited for once. A link then says so, until the turn is free.
    """
    descriptor, stuck = open_folder(FOLDER, 0o1777), FOLDER / f"stuck.{os.getuid()}"
    try:
        deadline = time.monotonic() + (0.05 if stuck.is_symlink() else 5)
        while not (has_turn := _lock(descriptor)) and time.monotonic() < deadline:
            time.sleep(0.002)
        with suppress(OSError):
            stuck.unlink() if has_turn else stuck.symlink_to("turn")
        yield
    finally:
        os.close(descriptor)


def _holder(uuid: str) -> str:
    with passed_over(OSError, ValueError):
        return os.readlink(max(FOLDER.glob(f"{uuid}.*"), key=lambda link: link.lstat().st_mtime_ns))
    return "another containerrun run"


def _is_held(name: str) -> bool:
    descriptor = open_folder(FOLDER / name, 0o755)
    try:
        return not _lock(descriptor)
    finally:
        os.close(descriptor)


def _seats() -> dict[str, Seats]:
    return seats_named([seat.name for seat in FOLDER.glob(f"*+{os.getuid()}+*+*") if _is_held(seat.name)])


def seats() -> dict[str, Seats]:
    """Find the cards that this user's runs share."""
    if not FOLDER.exists():
        return {}
    with _turn():
        return _seats()


def _take(name: str, kind: int = fcntl.LOCK_EX, mode: int = 0o755) -> list[int]:
    if _lock(descriptor := open_folder(FOLDER / name, mode), kind):
        return [descriptor]
    os.close(descriptor)
    return []


def _take_seat(uuid: str, runs_per_gpu: int, there: Seats | None) -> list[int]:
    may_join = there.admits(runs_per_gpu) if there else not _is_held(uuid)
    if not (may_join and (card := _take(uuid, fcntl.LOCK_SH))):
        return []
    free = (_take(f"{uuid}+{os.getuid()}+{runs_per_gpu}+{number}", mode=0o700) for number in range(runs_per_gpu))
    return card + next(filter(None, free), [])


class Claims:
    def __init__(self) -> None:
        self._held: dict[str, list[int]] = {}

    def holders(self, uuids: list[str]) -> dict[str, str]:
        """Find who has claimed each card, leaving no trace."""
        if not FOLDER.exists():
            return {}
        with _turn():
            held = [uuid for uuid in uuids if (FOLDER / uuid).exists() and _is_held(uuid)]
        return {uuid: _holder(uuid) for uuid in held}

    def claim(self, uuids: list[str], count: int, holder: str, runs_per_gpu: int = 1) -> list[str]:
        """Claim `count` of the cards that have room, the emptiest first, or fewer if there are not so many."""
        with _turn():
            shared = _seats() if runs_per_gpu > 1 else {}
            for uuid in sorted(uuids, key=lambda uuid: shared[uuid].taken if uuid in shared else 0):
                if len(self._held) == count:
                    break
                if uuid in self._held:
                    continue
                if not (locks := _take_seat(uuid, runs_per_gpu, shared.get(uuid)) if runs_per_gpu > 1 else _take(uuid)):
                    continue
                self._held[uuid] = locks
                with passed_over(OSError):
                    note = FOLDER / f"{uuid}.{os.getuid()}"
                    note.unlink(missing_ok=True)
                    note.symlink_to(holder)
        return list(self._held)

    def release(self) -> None:
        """Let go of this process's share. A forked driver keeps the claims until it does the same."""
        while self._held:
            for descriptor in self._held.popitem()[1]:
                os.close(descriptor)
