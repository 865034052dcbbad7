"""Drawing the cases. One depends only on the seed and its number, so it can be run again alone."""

import random
from typing import NamedTuple

MOMENTS = ("start-up", "launch", "build", "training", "teardown")
_ONCE_LAUNCHED = MOMENTS[1:]

# The weights keep the dear places and the faults that wait for a timeout to a part of the whole.
PLACES = {"host": 20, "docker": 6, "ssh": 2, "ssh-unshared": 2, "slurm": 1.5}
_SEVERAL_NODES = ("ssh", "ssh-unshared", "slurm")
_DIRECT = ("host", "docker", "ssh", "ssh-unshared")


class Kind(NamedTuple):
    weight: float
    moments: tuple[str, ...] = MOMENTS
    places: tuple[str, ...] = tuple(PLACES)
    is_slow: bool = False
    """It waits for a timeout or has several runs, so it comes after the others, and a short slice leaves it out."""
    demo_only: bool = False


_TRAINING = ("training",)
FAULTS = {
    "none": Kind(0.5, ("build", "training")),
    "bad-input": Kind(0.5, ("start-up",), demo_only=True),
    "rank": Kind(6, _ONCE_LAUNCHED),
    "supervisor": Kind(4, _ONCE_LAUNCHED),
    "driver": Kind(4, _ONCE_LAUNCHED),
    "driver+rank": Kind(2, _TRAINING),
    "cli": Kind(4),
    "dockerd": Kind(1.5, places=("docker", *_SEVERAL_NODES)),
    "cut": Kind(2, places=_SEVERAL_NODES),
    "lose-node": Kind(1, ("training", "teardown"), _SEVERAL_NODES),
    "disk": Kind(4),
    "down": Kind(4),
    "second-up": Kind(3),
    "adoption": Kind(2, _TRAINING, _DIRECT, is_slow=True),
    "frozen-driver": Kind(1, _TRAINING, _DIRECT, is_slow=True),
    "hang": Kind(0.7, _TRAINING, is_slow=True),
    "bad-card": Kind(2, _TRAINING, is_slow=True),
    "truncated-log": Kind(1, _TRAINING, ("host", "docker", "ssh", "slurm"), is_slow=True),
    "offline": Kind(0.5, _TRAINING, ("ssh", "ssh-unshared"), is_slow=True),
    "suspend": Kind(1, _TRAINING, ("slurm",), is_slow=True),
    "controller": Kind(1, ("training", "teardown"), ("slurm",), is_slow=True),
    "whole-seconds": Kind(0.5, _TRAINING, ("ssh", "slurm"), is_slow=True),
    "file-server": Kind(1, _TRAINING, ("ssh", "slurm"), is_slow=True),
    "caching": Kind(1.5, ("launch", "training", "teardown"), ("ssh", "slurm"), is_slow=True),
    "queue-waiter": Kind(0.2, _TRAINING, _DIRECT, is_slow=True, demo_only=True),
    "queue-down": Kind(0.2, _TRAINING, _DIRECT, is_slow=True, demo_only=True),
    "queue-driver": Kind(0.2, _TRAINING, _DIRECT, is_slow=True, demo_only=True),
    "sweep-cli": Kind(0.4, ("launch", "training"), is_slow=True, demo_only=True),
    "sweep-trial": Kind(0.3, _TRAINING, is_slow=True, demo_only=True),
}
PAIRS = [(place, fault) for place in PLACES for fault, kind in FAULTS.items() if place in kind.places]
TRAINERS = ("demo", "torch")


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
    trainer: str

    def dice(self) -> random.Random:
        """For the choices that a fault makes: which rank, which signal, for how long."""
        return random.Random(f"{self.seed}/{self.number}/fault")

    def __str__(self) -> str:
        what = f"{self.fault} at {self.moment} +{self.fraction:.2f}, {self.place}, {self.runtime}, {self.trainer}"
        return f"seed {self.seed} case {self.number}: {what}"


def _every_pair(seed: int) -> list[tuple[str, str]]:
    groups = [[pair for pair in PAIRS if FAULTS[pair[1]].is_slow == is_slow] for is_slow in (False, True)]
    return [pair for group in groups for pair in random.Random(seed).sample(group, len(group))]


def _by_weight(dice: random.Random, pairs: list[tuple[str, str]]) -> tuple[str, str]:
    return dice.choices(pairs, [PLACES[place] * FAULTS[fault].weight for place, fault in pairs])[0]


def draw(seed: int, number: int) -> Case:
    """Every tenth case has PyTorch. The first of the others are every pair of place and fault once."""
    dice, trainer = random.Random(f"{seed}/{number}"), "demo" if number % 10 else "torch"
    if trainer == "torch":
        # The fault is drawn first, so that these few cases reach the faults that have few places too.
        faults = {fault: kind.weight**0.5 for fault, kind in FAULTS.items() if not kind.demo_only}
        [fault] = dice.choices(list(faults), list(faults.values()))
        place, fault = _by_weight(dice, [(place, fault) for place in FAULTS[fault].places])
    elif (nth := number - number // 10) <= len(PAIRS):
        place, fault = _every_pair(seed)[nth - 1]
    else:
        place, fault = _by_weight(dice, PAIRS)
    runtime = "docker" if fault == "dockerd" else dice.choice(["host", "host", "docker"])
    runtime = runtime if place in _SEVERAL_NODES else place
    moments = FAULTS[fault].moments
    [moment] = dice.choices(moments, [2 if one == "training" else 1 for one in moments])
    builds = moment == "build" or (dice.random() < 0.15 and not FAULTS[fault].demo_only)
    return Case(seed, number, place, fault, runtime, moment, dice.random(), builds, trainer)
