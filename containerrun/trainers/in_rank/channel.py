"""A rank's own channel to containerrun: a file of JSON lines beside its log, which logs/reports.py reads."""

from __future__ import annotations

import os
import time

FOLDER_VARIABLE, LOGS_VARIABLE = "CONTAINERRUN_REPORTS", "CONTAINERRUN_LOGS"
RANK = os.environ.get("CR_RANK", "0")
FOLDER = os.environ.get(FOLDER_VARIABLE, "")
"""This attempt's folder for the stage. It is read at once, since a script may clear its environment."""
LOG = f"{os.environ.get(LOGS_VARIABLE, '')}/rank{RANK}.log"
_HIGH_DESCRIPTOR = 200


def file_name(rank: int | str) -> str:
    return f"rank{rank}.jsonl"


class _ReportFile:
    """Keeps the file open, since closing one on NFS waits for the server."""

    def __init__(self) -> None:
        import fcntl
        import json

        self.encode = json.JSONEncoder(separators=(",", ":")).encode
        low = os.open(f"{FOLDER}/{file_name(RANK)}", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        try:  # so that the script's own files get the numbers they would have had
            self.descriptor = fcntl.fcntl(low, fcntl.F_DUPFD_CLOEXEC, _HIGH_DESCRIPTOR)
            os.close(low)
        except OSError:
            self.descriptor = low
        self._link = os.readlink(f"/proc/self/fd/{self.descriptor}")
        self._output = next((number for number in (1, 2) if _is_the_log(number)), None)

    def is_open(self) -> bool:
        """Tells whether the descriptor is still ours. A script may close it, and get its number for another file."""
        try:
            return os.readlink(f"/proc/self/fd/{self.descriptor}") == self._link
        except OSError:
            return False

    def log_size(self) -> int:
        """Returns how far the log has been written. The output's position tells that without asking a file server."""
        try:
            return os.lseek(self._output, 0, os.SEEK_CUR) if self._output else os.stat(LOG).st_size
        except OSError:
            self._output = None
            return 0


def _is_the_log(descriptor: int) -> bool:
    try:
        return os.path.samestat(os.fstat(descriptor), os.stat(LOG))
    except OSError:
        return False


_file: _ReportFile | None = None
_has_failed = False


def report(kind: str, **fields: object) -> None:
    """Appends one message, in one write. It never raises, and any thread or forked process may call it."""
    global _file, _has_failed
    if not FOLDER:
        return
    try:
        if not (_file and _file.is_open()):
            _file = _ReportFile()
        message = {"kind": kind, "time": round(time.time(), 3), "pid": os.getpid(), "at": _file.log_size(), **fields}
        os.write(_file.descriptor, f"{_file.encode(message)}\n".encode())
    except Exception as error:
        if not _has_failed:
            _has_failed = True
            try:  # noqa: SIM105 (contextlib is slow to import)
                os.write(2, f"containerrun: passed over in report: {error!r}\n".encode(errors="replace"))
            except OSError:
                pass
