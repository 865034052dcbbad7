"""Runs scripts in another container of this pod, through its agent.sh and a folder in memory that both mount."""

import os
import select
import time
from itertools import count
from pathlib import Path

from containerrun.errors import Error
from containerrun.record.layout import text_of

FOLDER = Path("/.containerrun")
OVER = FOLDER / "over"
"""With this file the agents exit 0, so that the pod is not replaced."""


class Script:
    def __init__(self, path: Path) -> None:
        self._path, self._output, self._done = path, Path(f"{path}.out"), Path(f"{path}.done")

    def result(self) -> str | None:
        """Return what it printed, once it has ended. It can be asked only until then."""
        if not self._done.exists():
            return None
        printed = text_of(self._output)
        for file in (self._path, self._output, self._done):
            file.unlink(missing_ok=True)
        return printed


class ShellAgent:
    """Talks to one container's agent.sh. Each side holds a pipe open, so the kernel tells the other when it dies."""

    def __init__(self, container: str) -> None:
        self._container, self._numbers = container, count()
        self.is_up = self.has_died = False
        self._alive = self._pipe("alive", os.O_RDONLY)
        self._orders = self._pipe("orders", os.O_RDWR)

    def _pipe(self, name: str, mode: int) -> int:
        """Make a pipe and open it. It is named last, as the agent may be looking."""
        os.mkfifo(new := FOLDER / "new")
        new.chmod(0o666)  # the `pod` table may give that container another user
        descriptor = os.open(new, mode | os.O_NONBLOCK)
        new.rename(FOLDER / f"{self._container}.{name}")
        return descriptor

    def look(self) -> None:
        if select.select([self._alive], [], [], 0)[0]:
            self.is_up, self.has_died = True, not os.read(self._alive, 1)

    def start(self, text: str) -> Script:
        path = FOLDER / f"{self._container}.{next(self._numbers)}"
        path.write_bytes(os.fsencode(text))
        path.chmod(0o644)
        os.write(self._orders, os.fsencode(path) + b"\n")
        return Script(path)

    def sh(self, text: str) -> str:
        script = self.start(text)
        while (printed := script.result()) is None:
            if self.has_died:
                raise Error(f"the container {self._container} has ended")
            time.sleep(0.05)
        return printed
