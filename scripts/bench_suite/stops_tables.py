"""The tables on planned stops: what was measured and, apart from it, what follows for a real run."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from bench_suite.figures import Figure, markdown
from containerrun.driver.checks.save_every import default_interval

CRASH, LIMIT, PREEMPTION, DOWN = "crash", "time limit", "pre-emption", "`down`"
OURS, DEFAULT = "containerrun, Hugging Face", "torchrun, saving every 500 steps"
STEP_SECONDS, SAVE_SECONDS = 0.1, 0.2
_HOUR = 3600


class Lost(NamedTuple):
    """All but `twice` is counted up to the first step after the pre-emption."""

    twice: dict[str, int]
    held_seconds: float
    kept_steps: int
    step_seconds: float
    saves: int

    @property
    def seconds(self) -> float:
        return self.held_seconds - self.kept_steps * self.step_seconds

    @property
    def redone_seconds(self) -> float:
        return sum(count for stop, count in self.twice.items() if stop != DOWN) * self.step_seconds

    @property
    def starting_seconds(self) -> float:
        return self.seconds - self.redone_seconds - self.saves * SAVE_SECONDS


class Scene(NamedTuple):
    """In seconds. A start is that of the measured run, and the loading of a real model."""

    step: float
    save: float
    load: float
    between_faults: float
    between_planned: float


SCENES = {
    "8 GPUs, stopped hourly": Scene(10, 20, 30, 48 * 24 * _HOUR, _HOUR),
    "8 GPUs, every 4 hours": Scene(10, 20, 30, 48 * 24 * _HOUR, 4 * _HOUR),
    "1,024 GPUs, daily": Scene(10, 60, 120, 8 * _HOUR, 24 * _HOUR),
}


def best_interval(save: float, between_stops: float) -> float:
    """By Young's formula."""
    return math.sqrt(2 * save * between_stops)


def _in_trace(results: dict[str, Lost]) -> dict[str, Lost]:
    return {name: lost for name, lost in results.items() if CRASH in lost.twice}


def lost_share(name: str, start: float, scene: Scene) -> float:
    """Stops come at random, and one that loses steps loses those since the last save."""
    all_stops = 1 / (1 / scene.between_faults + 1 / scene.between_planned)
    if name == OURS:
        interval, losing = default_interval(scene.save, 0), scene.between_faults
    else:
        interval, losing = 500 * scene.step if name == DEFAULT else best_interval(scene.save, all_stops), all_stops
    # The share of the time between two such stops that ends in a save.
    kept = interval / losing / math.expm1((interval + scene.save) / losing)
    overhead = (start + scene.load) / all_stops + (scene.save / scene.between_planned if name == OURS else 0)
    return 1 - kept * (1 - overhead)


def _shares(results: dict[str, Lost], scene: Scene) -> dict[str, float]:
    starts = {name: lost.starting_seconds / 4 for name, lost in _in_trace(results).items()}
    return {name: lost_share(name, start, scene) for name, start in starts.items()}


def measured(results: dict[str, Lost]) -> str:
    stops = [CRASH, LIMIT, PREEMPTION, DOWN]
    twice = ([name, *(str(lost.twice.get(stop, "")) for stop in stops)] for name, lost in results.items())
    seconds = (
        [name, *(f"{part:.1f} s" for part in parts)]
        for name, lost in _in_trace(results).items()
        for parts in [(lost.held_seconds, lost.seconds, lost.redone_seconds, lost.saves * SAVE_SECONDS)]
        for parts in [(*parts, lost.starting_seconds)]
    )
    header = ["measured: GPU time", "held", "lost", "in steps done twice", "in saves", "in four starts and three stops"]
    return f"{markdown(['measured: steps done twice', *stops], twice)}\n\n{markdown(header, seconds)}"


def projected(results: dict[str, Lost]) -> str:
    columns = [_shares(results, scene) for scene in SCENES.values()]
    labels = {name: name if name in (OURS, DEFAULT) else "torchrun, at the best fixed interval" for name in columns[0]}
    rows = ([label, *(f"{column[name]:.1%}" for column in columns)] for name, label in labels.items())
    return markdown(["projected, not measured: GPU time lost", *SCENES], rows)


def _a_tenth(what: str, lost: dict[str, float], form: str) -> Figure:
    ours, best = lost[OURS], min(value for name, value in lost.items() if name != OURS)
    shown = f"{form.format(ours)} ({ours / best:.2f}x)"
    return Figure(what, shown, f"the best peer {form.format(best)}", "at most 0.1x", ours <= best / 10)


def targets(results: dict[str, Lost]) -> Iterator[Figure]:
    planned = {name: [n for stop, n in lost.twice.items() if stop != CRASH] for name, lost in results.items()}
    ours = [count for name, counts in planned.items() if DOWN in results[name].twice for count in counts]
    theirs = [count for name, counts in planned.items() if DOWN not in results[name].twice for count in counts]
    what = "steps done twice after `down`, a time limit or a pre-emption"
    beside = f"torchrun {min(theirs)} to {max(theirs)}"
    yield Figure(what, f"{sum(map(abs, ours))} in {len(ours)} stops", beside, "0", not any(ours))
    seconds = {name: lost.seconds for name, lost in _in_trace(results).items()}
    yield _a_tenth("GPU time lost in the trace, measured", seconds, "{:.0f} s")
    for name, scene in SCENES.items():
        yield _a_tenth(f"GPU time lost, projected for {name}", _shares(results, scene), "{:.1%}")
