"""The tables on planned stops: what was measured and, apart from it, what follows for a real run."""

import math
from itertools import starmap
from typing import NamedTuple

from bench_suite.figures import markdown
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
    "1,024 GPUs, stopped daily": Scene(10, 60, 120, 8 * _HOUR, 24 * _HOUR),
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


def _with_ratio(name: str, lost: dict[str, float], form: str) -> str:
    """Our figure also says how many times the best peer's it is."""
    peers = [value for other, value in lost.items() if other != OURS]
    ratio = f" ({lost[name] / min(peers):.2f}x)" if name == OURS and peers else ""
    return form.format(lost[name]) + ratio


def measured(results: dict[str, Lost]) -> str:
    stops, seconds = [CRASH, LIMIT, PREEMPTION, DOWN], {name: lost.seconds for name, lost in _in_trace(results).items()}

    def cells(name: str, lost: Lost) -> list[str]:
        times = [_with_ratio(name, seconds, "{:.1f} s"), f"{lost.starting_seconds:.1f} s"] if name in seconds else []
        return [name, *(str(lost.twice.get(stop, "")) for stop in stops), *(times or ["", ""])]

    header = ["steps done twice", *stops, "GPU time lost", "in starts"]
    return markdown(header, starmap(cells, results.items()))


def projected(results: dict[str, Lost]) -> str:
    columns = [_shares(results, scene) for scene in SCENES.values()]
    labels = {OURS: "containerrun", DEFAULT: DEFAULT}
    rows = (
        [labels.get(name, "torchrun, at the best interval"), *(_with_ratio(name, one, "{:.1%}") for one in columns)]
        for name in columns[0]
    )
    return markdown(["projected GPU time lost", *SCENES], rows)
