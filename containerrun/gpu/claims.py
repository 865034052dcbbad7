"""Claims GPUs, in a way that all users of a machine see. node.sh makes the same claims over ssh.

A claim is an flock on the folder FOLDER/UUID, so it ends with its holder. Beside it, the link UUID.UID says who
that is. Nothing is ever opened for writing here, so another user's link cannot turn us against a file of ours.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from containerrun.errors import NO_ROOM, Error
from containerrun.log import passed_over

FOLDER = Path("/tmp/containerrun-gpus")
_DIRECTORY = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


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


def _lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def _turn() -> Iterator[None]:
    """Admit one claimant at a time, so that two never take half each. One that hangs delays the others briefly."""
    descriptor, deadline = open_folder(FOLDER, 0o1777), time.monotonic() + 5
    try:
        while not _lock(descriptor) and time.monotonic() < deadline:
            time.sleep(0.002)
        yield
    finally:
        os.close(descriptor)


def _holder(uuid: str) -> str:
    with passed_over(OSError, ValueError):
        return os.readlink(max(FOLDER.glob(f"{uuid}.*"), key=lambda link: link.lstat().st_mtime_ns))
    return "another containerrun run"


class Claims:
    def __init__(self) -> None:
        self._held: dict[str, int] = {}

    def holders(self, uuids: list[str]) -> dict[str, str]:
        """Find who has claimed each card, leaving no trace."""
        found: dict[str, str] = {}
        if FOLDER.exists():
            with _turn():
                for uuid in (uuid for uuid in uuids if (FOLDER / uuid).exists()):
                    descriptor = open_folder(FOLDER / uuid, 0o755)
                    found |= {} if _lock(descriptor) else {uuid: _holder(uuid)}
                    os.close(descriptor)
        return found

    def claim(self, uuids: list[str], count: int, holder: str) -> list[str]:
        """Claim the first `count` of the cards that nobody has claimed, or fewer if there are not so many."""
        with _turn():
            for uuid in uuids:
                if len(self._held) == count:
                    break
                descriptor = open_folder(FOLDER / uuid, 0o755)
                if not _lock(descriptor):
                    os.close(descriptor)
                    continue
                self._held[uuid] = descriptor
                with passed_over(OSError):
                    note = FOLDER / f"{uuid}.{os.getuid()}"
                    note.unlink(missing_ok=True)
                    note.symlink_to(holder)
        return list(self._held)

    def release(self) -> None:
        """Let go of this process's share. A forked driver keeps the claims until it does the same."""
        while self._held:
            os.close(self._held.popitem()[1])
