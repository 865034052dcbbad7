"""The lists that cases are drawn from, and the drawing. A case depends only on the seed and its number."""

import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

T = TypeVar("T")
PROGRAMS = ("python", "sh", "torch")
ONE_RUN = "one-run"
MOMENTS = {"start-up": 1, "launch": 1.5, "loading": 0.7, "training": 3, "saving": 3, "ending": 1.2}
SECOND_MOMENTS = ("in-teardown", "in-asked-save", "in-retry", "in-resume")
_SECOND_FAULTS = 0.55


class Place(NamedTuple):
    trial: type
    weight: float
    nodes: int
    runtimes: tuple[str, ...]
    faults: tuple[str, ...] | None
    """Those that can strike there. None for any that does not name other places."""
    programs: tuple[str, ...]


class Scenario(NamedTuple):
    play: Callable[[Any], None]
    weight: float
    places: tuple[str, ...] | None
    programs: tuple[str, ...]


@dataclass(frozen=True)
class Fault:
    strike: Callable[[Any], None]
    weight: float
    moments: tuple[str, ...]
    places: tuple[str, ...] | None
    prepare: Callable[[Any], None]
    """Gives the trial's setup what the fault needs."""
    leads_to: tuple[str, ...]
    """The second moments that follow from it."""
    comes_second: tuple[str, ...]
    """Those at which it may be the second fault."""

    def __call__(self, trial: Any) -> None:
        trial.note(f"fault: {self.strike.__name__}")
        self.strike(trial)


PLACES: dict[str, Place] = {}
SCENARIOS: dict[str, Scenario] = {}
FAULTS: dict[str, Fault] = {}


def _adding(table: dict[str, Any], name: str, make: Callable[..., Any], *rest: Any) -> Callable[[T], T]:
    def add(thing: T) -> T:
        table[name] = make(thing, *rest)
        return thing

    return add


def place(
    name: str,
    weight: float,
    nodes: int = 1,
    runtimes: tuple[str, ...] = ("host",),
    faults: tuple[str, ...] | None = None,
    programs: tuple[str, ...] = PROGRAMS,
) -> Callable[[T], T]:
    """Register a subclass of Trial."""
    return _adding(PLACES, name, Place, weight, nodes, runtimes, faults, programs)


def scenario(
    name: str, weight: float, places: tuple[str, ...] | None = None, programs: tuple[str, ...] = PROGRAMS
) -> Callable[[T], T]:
    """Register a function that sets a trial up, plays it and checks it."""
    return _adding(SCENARIOS, name, Scenario, weight, places, programs)


def fault(
    name: str,
    weight: float,
    moments: tuple[str, ...] = tuple(MOMENTS)[1:],
    places: tuple[str, ...] | None = None,
    prepare: Callable[[Any], None] = lambda _: None,
    leads_to: tuple[str, ...] = (),
    comes_second: tuple[str, ...] = (),
) -> Callable[[T], T]:
    """Register a function that strikes a trial's run at once."""
    return _adding(FAULTS, name, Fault, weight, moments, places, prepare, leads_to, comes_second)


class Case(NamedTuple):
    seed: int
    number: int
    place: str
    scenario: str
    runtime: str
    program: str
    fault: str = ""
    moment: str = ""
    second: str = ""
    second_moment: str = ""

    def dice(self) -> random.Random:
        """For all further choices: the settings, the habits, the victim."""
        return random.Random(f"{self.seed}/{self.number}/trial")

    def words(self) -> set[str]:
        return {self.place, self.scenario, self.program, self.fault, self.moment, self.second_moment} - {""}

    def __str__(self) -> str:
        what = f"{self.fault} at {self.moment}" if self.fault else self.scenario
        what += f", then {self.second} {self.second_moment}" * bool(self.second)
        where = ", ".join(dict.fromkeys([self.place, self.runtime]))
        return f"seed {self.seed} case {self.number}: {what}; {where}, {self.program}"


def pick(dice: random.Random, weights: dict[T, float]) -> T:
    return dice.choices(list(weights), list(weights.values()))[0]


def _weights(table: dict[str, Any], fits: Callable[[str, Any], bool]) -> dict[str, float]:
    return {name: entry.weight for name, entry in sorted(table.items()) if fits(name, entry)}


def _with_faults(dice: random.Random, case: Case) -> Case:
    allowed = PLACES[case.place].faults

    def can_strike(name: str, fault: Fault) -> bool:
        if allowed is not None:
            return name in allowed
        return (fault.places is None or case.place in fault.places) and (name != "dockerd" or case.runtime == "docker")

    first = pick(dice, _weights(FAULTS, can_strike))
    moments = FAULTS[first].moments
    case = case._replace(fault=first, moment=pick(dice, {moment: MOMENTS[moment] for moment in moments}))
    later = [when for when in FAULTS[first].leads_to if when != "in-asked-save" or case.program != "sh"]
    if not later or dice.random() > _SECOND_FAULTS * (0.5 if case.program == "torch" else 1):
        return case
    when = dice.choice(later)
    seconds = _weights(FAULTS, lambda name, fault: can_strike(name, fault) and when in fault.comes_second)
    # The first fault has to land, or there is nothing to handle.
    moment = dice.choice([moment for moment in ("training", "saving") if moment in moments] or moments)
    return case._replace(moment=moment, second=pick(dice, seconds), second_moment=when) if seconds else case


def draw(seed: int, number: int) -> Case:
    """Every tenth case has PyTorch."""
    dice = random.Random(f"{seed}/{number}")
    program = pick(dice, {"python": 7, "sh": 3}) if number % 10 else "torch"
    name = pick(dice, _weights(SCENARIOS, lambda _, one: program in one.programs))
    places = SCENARIOS[name].places or PLACES
    where = pick(dice, _weights(PLACES, lambda key, one: key in places and program in one.programs))
    case = Case(seed, number, where, name, dice.choice(PLACES[where].runtimes), program)
    return _with_faults(dice, case) if name == ONE_RUN else case
