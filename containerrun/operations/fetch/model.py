"""Defines what the two ends of a fetch tell each other. Both are the same release."""

from typing import NamedTuple

BLOCK_BYTES = 4 << 20
DIGEST_BYTES = 32


class Item(NamedTuple):
    """One file to fetch."""

    name: str
    """Within the target folder."""
    path: str
    host: str
    """The ssh host on whose own disk it is, as the run's machine knows it. Empty if it is on that machine."""
    size: int
    modified: float


class Offer(NamedTuple):
    """The files that were asked for, in the order in which they are to appear."""

    run: str
    """NAME/ID."""
    items: list[Item]
    tops: list[str]
    """The names of the checkpoint or the paths themselves."""
    left_out: list[str]
    """Links that lead out of the run, or to folders."""


Wanted = list[tuple[Item, int]]
"""Files, each with the number of bytes that the receiver has. It is sent the rest, and then the SHA-256 of all."""
