"""GPU samples in nvidia-smi's CSV format, and their one parser."""

from collections.abc import Iterator
from datetime import datetime, timezone
from typing import NamedTuple

QUERY = "timestamp,index,name,utilization.gpu,memory.used,memory.total,power.draw,temperature.gpu"
HEADER = (
    "timestamp, index, name, utilization.gpu [%], memory.used [MiB], memory.total [MiB], "
    "power.draw [W], temperature.gpu"
)


class Sample(NamedTuple):
    """What a card does not report is None."""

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
    """`84.33 W`; or None for `[N/A]`, `[Not Supported]` and the like."""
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
    """A row counts once its newline is written."""
    return filter(None, map(parse_row, data.decode(errors="replace").split("\n")[:-1]))


def latest(data: bytes) -> dict[int, Sample]:
    """Each card's last sample, in the order of their numbers."""
    return dict(sorted({sample.number: sample for sample in parse(data)}.items()))
