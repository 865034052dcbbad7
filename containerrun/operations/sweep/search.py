"""Lists the trials of a search. All are queued at once, with random values, which TPE replaces as each one starts.

So a search needs no process of its own, and its trials are frozen, queued, waited for and stopped like any sweep's.
"""

import re
from collections.abc import Callable, Iterator
from importlib.util import find_spec

from containerrun.config.placeholders import differ
from containerrun.errors import Error, Findings
from containerrun.operations.sweep.space import SearchSettings, Space, examples, size_of
from containerrun.operations.sweep.trials import Overrides, overrides_of, values_in
from containerrun.plan import dotted_keys
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.model import Plan
from containerrun.record import events
from containerrun.secrets.references import labels_in
from containerrun.text import counted

_READ_AT_THE_START = re.compile(
    r"params\..+ | \$.+ | data\.(epochs|total_batch_size)"
    r"| (stages\.[^.]+\.)?(env\..+|command|shell|prelude|launcher_args|resume_args|checkpoint_glob|timeout)",
    re.VERBOSE,
)


def _needs_of(plan: Plan) -> dict[str, object]:
    """Return the settings that a run is queued with, such as its cards and its image."""
    settings = {key: it for key, it in dotted_keys.settings(plan).items() if not _READ_AT_THE_START.fullmatch(key)}
    cards = (plan.config.gpus, plan.config.gpu_pool, [stage.gpus for stage in plan.stages])
    options = Binding(plan, None, Facts()).scope().fill(plan.config.apptainer.options, "apptainer.options")
    return settings | {"gpus": repr(cards), "env_file": plan.config.env_file, "apptainer.options": repr(options)}


def check_space(settings: SearchSettings, read: Callable[[Overrides], Plan], findings: Findings) -> Space:
    """Read the run with each end and choice, and return the keys that TPE can choose once a trial is queued."""
    if not find_spec("optuna"):
        raise Error("sweep.search needs Optuna. Install it with: pip install 'containerrun[search]'")
    first, early = None, set()
    for key, overrides in examples(settings.space):
        with findings.collect(f"sweep.space.{key}: "):
            needs = _needs_of(read(overrides))
            first = first or needs
            if labels_in(values_in(overrides)[key]) or any(
                differ(first.get(it), needs.get(it)) for it in first | needs
            ):
                early.add(key)
        findings.refuse()
    if settings.sampler != "tpe":
        return {}
    for key in sorted(early):
        findings.warn(f"sweep.space.{key} is drawn at random, not by TPE: a trial needs it before it is queued.")
    return {key: values for key, values in settings.space.items() if key not in early}


def more_trials(settings: SearchSettings, earlier: dict[int, Overrides], findings: Findings) -> Iterator[Overrides]:
    """Draw the trials that the earlier ones, by number, leave to the search's count."""
    from containerrun.operations.sweep import study

    taken, first = list(map(values_in, earlier.values())), max(earlier, default=0) + 1
    if other := next((values for values in taken if values.keys() != settings.space.keys()), None):
        raise Error(
            f"sweep.space: this sweep's earlier trials vary {', '.join(other)}, not {', '.join(settings.space)}. "
            "Restore its keys to go on with it, or start another with --name."
        )
    for number in range(first, first + settings.count_of_trials - len(earlier)):
        if not (values := study.draw(settings.space, settings.seed or 0, number, taken)):
            size = size_of(settings.space)
            has = counted(int(size), "combination") if size <= len(taken) else "no more combinations"
            findings.warn(f"sweep.count: the space has {has}, so the search ends with trial {number - 1}.")
            return
        taken.append(values)
        yield overrides_of(values)


def question_for(settings: SearchSettings, space: Space, number: int, lag: int) -> events.Question | None:
    """Say what a trial will ask TPE when it starts. None if it keeps its random values."""
    from containerrun.operations.sweep import study

    if not space or number <= study.random_trials(space):
        return None
    return events.Question(space, settings.seed or 0, lag)
