"""Asks Optuna's samplers for a trial's values. The study is made anew each time, from what the trials have recorded.

Each trial's sampler is seeded by the search's seed and the trial's number, so it has no state to keep between them.
A stopped loser ranks below all that finished. With a seed, a trial among N at a time waits for the one N before it.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, count, islice
from typing import Any, NamedTuple

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.trial import TrialState

from containerrun.operations.sweep.space import Space, size_of, spelled
from containerrun.plan.model import digest
from containerrun.record.events import Range

optuna.logging.set_verbosity(optuna.logging.ERROR)
warnings.filterwarnings("ignore", category=optuna.exceptions.ExperimentalWarning)

Values = dict[str, str]
"""By key, as typed after `--set KEY=`."""
_TPE_TRIES, _RANDOM_TRIES = 10, 10_000
_TPE_MARGIN = 0.1
"""TPE is given a range that is so much wider at each end, and what it draws there counts as that end.
Otherwise it would never try one, though the best value is often an end, such as no dropout or no warm-up."""


class Told(NamedTuple):
    """A trial as the sampler is told of it. A score is better the lower it is."""

    values: Values
    state: TrialState
    score: float | None = None
    step: int = 0


def _distribution(values: Range | list[str], margin: float) -> BaseDistribution:
    if isinstance(values, list):
        return CategoricalDistribution(values)
    low, high = values.low, values.high
    if values.kind == "log":
        factor = high**margin / low**margin
        return FloatDistribution(low / factor, high * factor, log=True)
    more = (high - low) * margin
    if values.kind == "int":
        more -= more % values.step
        return IntDistribution(round(low - more), round(high + more), step=values.step)
    return FloatDistribution(low - more, high + more)


def _parsed(values: Range | list[str], text: str) -> Any:
    return text if isinstance(values, list) else int(text) if values.kind == "int" else float(text)


def _study(space: Space, distributions: dict[str, BaseDistribution], told: Sequence[Told]) -> optuna.Study:
    study = optuna.create_study()
    for trial in told:
        with suppress(KeyError, ValueError):  # it lies outside the space, which has been changed since
            frozen = optuna.trial.create_trial(
                params={key: _parsed(values, trial.values[key]) for key, values in space.items()},
                distributions=distributions,
                state=trial.state,
                value=trial.score,
                intermediate_values={} if trial.score is None else {trial.step: trial.score},
            )
            study.add_trial(frozen)
    return study


def _asked(space: Space, seed: int, number: int, told: Sequence[Told] | None) -> Iterator[Values]:
    """Yield what TPE proposes after these trials or, with None, what the random sampler does."""
    margin = 0 if told is None else _TPE_MARGIN
    distributions = {key: _distribution(values, margin) for key, values in sorted(space.items())}
    study = _study(space, distributions, told or ())
    for again in count():
        own = int(digest(f"{seed} {number} {again}", 8), 16)
        if told is None:
            study.sampler = optuna.samplers.RandomSampler(own)
        else:
            study.sampler = optuna.samplers.TPESampler(
                seed=own, n_startup_trials=1, multivariate=True, constant_liar=True
            )
        trial = study.ask(distributions)
        study.tell(trial, state=TrialState.FAIL)  # which leaves it out of the next try
        yield {
            key: trial.params[key] if isinstance(values, list) else spelled(values, trial.params[key])
            for key, values in space.items()
        }


def random_trials(space: Space) -> int:
    """Count the first trials of a TPE search, which are random so that it has something to learn from."""
    return min(10, max(4, len(space) + 1))


def draw(space: Space, seed: int, number: int, taken: Sequence[Values]) -> Values | None:
    """Draw values at random that no other trial has. None if there seem to be none left."""
    tries = islice(_asked(space, seed, number, None), _RANDOM_TRIES * (len(taken) < size_of(space)))
    return next((values for values in tries if values not in taken), None)


def propose(space: Space, seed: int, number: int, told: Sequence[Told], others: Values) -> Values:
    """Ask TPE for the keys of `space`, and add the trial's `others`. A repeat is the last resort."""
    taken = [trial.values for trial in told]
    has_results = any(trial.score is not None for trial in told)
    tries = chain(
        islice(_asked(space, seed, number, told), _TPE_TRIES * has_results),
        islice(_asked(space, seed, number, None), _RANDOM_TRIES),
    )
    return next((others | values for values in tries if others | values not in taken), others)
