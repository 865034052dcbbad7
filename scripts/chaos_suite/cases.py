"""Drawing the cases. One depends only on the seed and its number, so it can be run again alone."""

import random
from typing import NamedTuple

MOMENTS = ("start-up", "launch", "build", "training", "teardown")
_ONCE_LAUNCHED = MOMENTS[1:]

# The weights keep the dear places and the faults that wait for a timeout to a part of the whole.
PLACES = {"host": 6, "docker": 6, "ssh": 3, "ssh-unshared": 3, "slurm": 2}
_SEVERAL_NODES = ("ssh", "ssh-unshared", "slurm")
_DIRECT = ("host", "docker", "ssh", "ssh-unshared")


class Kind(NamedTuple):
    weight: float
    moments: tuple[str, ...] = MOMENTS
    places: tuple[str, ...] = tuple(PLACES)
    is_slow: bool = False
    """It waits for a timeout or a pause, so it comes after the others, and a short slice leaves it out."""


FAULTS = {
    "none": Kind(0.5, ("build", "training")),
    "bad-input": Kind(0.5, ("start-up",)),
    "rank": Kind(6, _ONCE_LAUNCHED),
    "supervisor": Kind(4, _ONCE_LAUNCHED),
    "driver": Kind(4, _ONCE_LAUNCHED),
    "driver+rank": Kind(2, ("training",)),
    "cli": Kind(4),
    "dockerd": Kind(1.5, places=("docker", *_SEVERAL_NODES)),
    "cut": Kind(2, places=_SEVERAL_NODES),
    "lose-node": Kind(1, ("training", "teardown"), _SEVERAL_NODES),
    "disk": Kind(4),
    "down": Kind(4),
    "second-up": Kind(3),
    "adoption": Kind(2, ("training",), _DIRECT, is_slow=True),
    "frozen-driver": Kind(1, ("training",), _DIRECT, is_slow=True),
    "hang": Kind(1, ("training",), is_slow=True),
    "bad-card": Kind(2, ("training",), is_slow=True),
    "truncated-log": Kind(1, ("training",), ("host", "docker", "ssh", "slurm"), is_slow=True),
    "offline": Kind(0.5, ("training",), ("ssh", "ssh-unshared"), is_slow=True),
    "suspend": Kind(0.5, ("training",), ("slurm",), is_slow=True),
    "controller": Kind(0.5, ("training", "teardown"), ("slurm",), is_slow=True),
    "whole-seconds": Kind(0.5, ("training",), ("ssh", "slurm"), is_slow=True),
    "file-server": Kind(0.5, ("training",), ("ssh", "slurm"), is_slow=True),
}
PAIRS = [(place, fault) for place in PLACES for fault, kind in FAULTS.items() if place in kind.places]


class Case(NamedTuple):
    seed: int
    number: int
    place: str
    fault: str
    runtime: str
    moment: str
    fraction: float
    """How far into the moment the fault comes."""
    builds: bool

    def dice(self) -> random.Random:
        """For the choices that a fault makes: which rank, which signal, for how long."""
        return random.Random(f"{self.seed}/{self.number}/fault")

    def __str__(self) -> str:
        return f"case {self.number}: {self.fault} at {self.moment} +{self.fraction:.2f}, {self.place}, {self.runtime}"


def _every_pair(seed: int) -> list[tuple[str, str]]:
    groups = [[pair for pair in PAIRS if FAULTS[pair[1]].is_slow == is_slow] for is_slow in (False, True)]
    return [pair for group in groups for pair in random.Random(seed).sample(group, len(group))]


def draw(seed: int, number: int) -> Case:
    """The first cases are every pair of place and fault once; the rest are drawn by weight."""
    dice = random.Random(f"{seed}/{number}")
    if number <= len(PAIRS):
        place, fault = _every_pair(seed)[number - 1]
    else:
        [(place, fault)] = dice.choices(PAIRS, [PLACES[place] * FAULTS[fault].weight for place, fault in PAIRS])
    runtime = "docker" if fault == "dockerd" else dice.choice(["host", "host", "docker"])
    runtime = runtime if place in _SEVERAL_NODES else place
    moments = FAULTS[fault].moments
    [moment] = dice.choices(moments, [2 if one == "training" else 1 for one in moments])
    builds = moment == "build" or dice.random() < 0.15
    return Case(seed, number, place, fault, runtime, moment, dice.random(), builds)
