"""Sampling a node's GPUs into a CSV file."""

import threading
from collections.abc import Callable
from pathlib import Path

from containerrun.errors import Error
from containerrun.gpu.samples import HEADER
from containerrun.log import passed_over


class Sampler:
    """A thread of its own, so that a driver call that fails or hangs can never end or hold up a run."""

    def __init__(self, file: Path, sample: Callable[[], list[str]], interval: float) -> None:
        self._file, self._sample, self._interval = file, sample, interval
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._loop, daemon=True)
        self._thread.start()

    def _record(self) -> None:
        with passed_over(Error, OSError), self._file.open("a") as file:
            if not file.tell():
                print(HEADER, file=file, flush=True)
            file.writelines(row + "\n" for row in self._sample())

    def _loop(self) -> None:
        self._record()
        while not self._stop.wait(self._interval):
            self._record()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join(1)
