"""Taking interleaved medians, and printing them."""

from collections.abc import Callable, Iterable
from statistics import median
from typing import NamedTuple, TypeVar

K = TypeVar("K")
T = TypeVar("T")


class Figure(NamedTuple):
    what: str
    ours: str
    beside: str
    target: str
    holds: bool


def interleave(rounds: int, contenders: dict[K, Callable[[], T]]) -> dict[K, list[T]]:
    """Each round starts one contender further on. A first round, which fills the caches, is not counted."""
    names = list(contenders)
    samples: dict[K, list[T]] = {name: [] for name in names}
    for number in range(rounds + 1):
        first = number % len(names)
        for name in names[first:] + names[:first]:
            samples[name].append(contenders[name]())
    return {name: values[1:] for name, values in samples.items()}


def medians(rounds: int, contenders: dict[K, Callable[[], float]]) -> dict[K, float]:
    return {name: median(values) for name, values in interleave(rounds, contenders).items()}


def ms(seconds: float) -> str:
    return f"{seconds * 1000:,.{1 if seconds < 0.1 else 0}f} ms"


def at_most(limit: float, what: str, seconds: float, base: str, base_seconds: float, more: str = "") -> Figure:
    ratio = seconds / base_seconds
    beside = f"{base} {ms(base_seconds)}{more}"
    return Figure(what, f"{ms(seconds)} ({ratio:.2f}x)", beside, f"at most {limit:g}x", ratio <= limit)


def row(cells: list[str]) -> str:
    return f"| {' | '.join(cells)} |"


def markdown(header: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(map(row, [header, ["---"] * len(header), *rows]))


TABLE_HEAD = markdown(["what", "containerrun", "beside", "target"], [])


def as_row(figure: Figure) -> str:
    return row([*figure[:3], figure.target + ": **missed**" * (not figure.holds)])
