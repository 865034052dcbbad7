"""Writes and reads samples of a node's GPUs, in nvidia-smi's CSV format."""

import threading
from collections.abc import Callable, Iterator
from datetime import datetime, timezone
from pathlib import Path
from typing import NamedTuple

from containerrun.errors import Error
from containerrun.log import passed_over

QUERY = "timestamp,index,name,utilization.gpu,memory.used,memory.total,power.draw,temperature.gpu"
HEADER = (
    "timestamp, index, name, utilization.gpu [%], memory.used [MiB], memory.total [MiB], "
    "power.draw [W], temperature.gpu"
)


class Sample(NamedTuple):
    """One sample of one card. What the card does not report is None."""

    clock: float
    """The node's local time, read as if it were UTC."""
    number: int
    name: str
    use: float | None
    memory: float | None
    total_memory: float | None
    power: float | None
    temperature: float | None


def _value(cell: str) -> float | None:
    """Read a cell such as `84.33 W`. It is None for `[N/A]`, `[Not Supported]` and the like."""
    try:
        value = float(cell.partition(" ")[0])
    except ValueError:
        return None
    return value if 0 <= value < 1e12 else None


def parse_row(line: str) -> Sample | None:
    try:
        moment, index, *name, use, memory, total, power, temperature = line.strip().split(", ")
        clock = datetime.fromisoformat(moment.replace("/", "-")).replace(tzinfo=timezone.utc).timestamp()
        values = map(_value, (use, memory, total, power, temperature))
        return Sample(clock, int(index), ", ".join(name), *values) if name else None
    except ValueError:  # the header, or a torn row
        return None


def parse(data: bytes) -> Iterator[Sample]:
    """Read the samples. A row counts once its newline is written."""
    return filter(None, map(parse_row, data.decode(errors="replace").split("\n")[:-1]))


def latest(data: bytes) -> dict[int, Sample]:
    """Return each card's last sample, in the order of their numbers."""
    return dict(sorted({sample.number: sample for sample in parse(data)}.items()))


class Sampler:
    """Samples in a thread of its own, so that a driver call that fails or hangs can never end or hold up a run."""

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
