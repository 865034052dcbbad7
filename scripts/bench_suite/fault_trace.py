"""The seeded faults, in the mix of Llama 3's 419 unexpected interruptions."""

import random
from typing import NamedTuple

CARD, CRASH, NODE, HANG = "bad card", "crash", "lost node", "hang"
# A GPU or its memory; software and "other"; a host's unplanned maintenance; the network.
LLAMA_3 = {CARD: 268, CRASH: 54 + 30, NODE: 32, HANG: 35}
WAITS = (NODE, HANG)
_WAYS = {CARD: ("lost", "reset"), CRASH: ("exception", "segfault", "killed"), NODE: ("off",), HANG: ("sleep",)}


class Fault(NamedTuple):
    kind: str
    way: str
    rank: int
    after_steps: int


def trace(seed: int, count: int) -> list[Fault]:
    """For two nodes with a rank each. The faults that are waited out come last, so that the contenders wait together.

    Rank 0's node keeps its hardware: torchrun and ft_launcher meet there, and cannot outlive it.
    """
    draw, total = random.Random(seed), sum(LLAMA_3.values())
    kinds = [kind for kind, share in LLAMA_3.items() for _ in range(max(1, round(count * share / total)))]
    draw.shuffle(kinds)
    kinds.sort(key=lambda kind: (kind == NODE, kind == HANG))
    ranks = [1 if kind in (CARD, NODE) else draw.randrange(2) for kind in kinds]
    return [
        Fault(kind, draw.choice(_WAYS[kind]), rank, draw.randint(11, 20))
        for kind, rank in zip(kinds, ranks, strict=True)
    ]


def short_trace(*, waits: bool) -> list[Fault]:
    """Each way of a crash or a bad card once. With `waits`, a hang and a lost node too."""
    kinds = (CRASH, CARD, HANG, NODE) if waits else (CRASH, CARD)
    return [Fault(kind, way, 1, 11) for kind in kinds for way in _WAYS[kind]]


def for_blame(seed: int, ranks: int) -> list[Fault]:
    """Twenty faults on one node, with every way of each kind."""
    draw = random.Random(seed)
    ways = {**_WAYS, CARD: (*_WAYS[CARD], "ecc", "remap-failed"), HANG: ("sleep", "frozen")}
    faults = [
        Fault(kind, ways[kind][number % len(ways[kind])], draw.randrange(ranks), draw.randint(11, 20))
        for kind, count in {CARD: 8, CRASH: 8, HANG: 4}.items()
        for number in range(count)
    ]
    draw.shuffle(faults)
    return faults
