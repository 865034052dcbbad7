"""Whether, and how, a stage asks for a checkpoint."""

import re
from collections.abc import Iterator
from typing import Any

from containerrun.config.placeholders import Expression, names_in, pieces
from containerrun.config.schema import Stage
from containerrun.errors import Error
from containerrun.plan.bind import variable_name
from containerrun.plan.model import Plan, trainer_of


def _names(template: Any) -> Iterator[str]:
    for part in template if isinstance(template, list) else ():
        yield from _names(part)
    try:
        for piece in pieces(template) if isinstance(template, str) else ():
            yield from names_in(piece) if isinstance(piece, Expression) else ()
    except Error:
        return  # pre-flight reports it, with its key


def names_used(plan: Plan, stage: Stage) -> set[str]:
    """The names that reach the stage's command: in placeholders, through params, or as CR_ variables."""
    params, templates = plan.config.params, [*stage.command, *stage.launcher_args, *stage.env.values()]
    variables = set(re.findall(r"\bCR_\w+", "\n".join([stage.shell, stage.prelude, *stage.command])))
    known = [*params, "checkpoint", "checkpoint_step", *(f"stages.{other.name}.checkpoint" for other in plan.stages)]
    pending = [*_names(templates), *(name for name in known if variable_name(name) in variables)]
    used: set[str] = set()
    while pending:
        if (name := pending.pop()) not in used:
            used.add(name)
            pending += _names(params.get(name))
    return used


def asks_for_checkpoint(plan: Plan, stage: Stage) -> bool:
    """By the user's own keys, as against its trainer's."""
    return bool(stage.resume_args or names_used(plan, stage) & {"checkpoint", "checkpoint_step"})


def can_resume(plan: Plan, stage: Stage) -> bool:
    """Whether the stage's command is known to be told of a checkpoint."""
    assumed = plan.assumed_for(stage)
    by_trainer = trainer_of(stage).finds_checkpoints and assumed.resumes
    return by_trainer or assumed.reads_checkpoint_variable or asks_for_checkpoint(plan, stage)


def first_to_resume(plan: Plan) -> Stage | None:
    """The stage that `--from-checkpoint` is for."""
    return next((stage for stage in plan.stages if can_resume(plan, stage)), None)


def stages_read(plan: Plan, stage: Stage) -> list[str]:
    """Those whose `${stages.NAME.checkpoint}` it uses."""
    used = names_used(plan, stage)
    return [other.name for other in plan.stages if f"stages.{other.name}.checkpoint" in used]
