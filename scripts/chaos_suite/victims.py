"""The processes of a test-bed host, seen and signalled from outside it."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from support import Host


class Process(NamedTuple):
    folder: Path
    """Its entry in its own host's /proc."""
    start: str
    parent: int
    argv: list[str]

    @property
    def pid(self) -> int:
        return int(self.folder.name)

    def variables(self) -> dict[str, str]:
        with suppress(OSError):
            entries = (self.folder / "environ").read_text(errors="replace").split("\0")
            return dict(entry.partition("=")[::2] for entry in entries)
        return {}

    def has(self, variable: str) -> bool:
        name, _, value = variable.partition("=")
        return self.variables().get(name) == value

    def _state(self) -> str | None:
        fields = _stat(self.folder)
        return fields[0] if fields and fields[19] == self.start else None

    def send(self, number: int) -> bool:
        """Through a descriptor of its folder, so that a reused pid is never hit."""
        with suppress(OSError):
            descriptor = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                if self._state():
                    signal.pidfd_send_signal(descriptor, number)
                    return True
            finally:
                os.close(descriptor)
        return False

    def freeze(self) -> bool:
        """Whether it has stopped, and so cannot have ended by itself."""
        self.send(signal.SIGSTOP)
        while (state := self._state()) not in ("T", None):
            time.sleep(0.003)
            self.send(signal.SIGSTOP)
        return state == "T"


def _stat(folder: Path) -> list[str] | None:
    with suppress(OSError):
        fields = (folder / "stat").read_text(errors="replace").rpartition(")")[2].split()
        return fields if fields and fields[0] not in "ZX" else None
    return None


def _read(folder: Path) -> Process | None:
    with suppress(OSError):
        if fields := _stat(folder):
            argv = (folder / "cmdline").read_text(errors="replace").rstrip("\0").split("\0")
            return Process(folder, fields[19], int(fields[1]), argv)
    return None


def process(host: Host, pid: int) -> Process | None:
    return _read(host.path(f"/proc/{pid}"))


def processes(node: Host) -> Iterator[Process]:
    """Only for a node: `login` shares the machine's process table."""
    proc = node.path("/proc")
    return filter(None, (_read(proc / name) for name in os.listdir(proc) if name.isdigit()))
