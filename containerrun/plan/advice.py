"""Warns of settings that would run, but probably not as the user means them to."""

import re
from collections.abc import Iterator

from containerrun.config.schema import Stage
from containerrun.errors import Error
from containerrun.plan.assume import command_of
from containerrun.plan.model import Plan, launcher_of, trainer_of
from containerrun.plan.usage import can_resume
from containerrun.trainers.base import Command
from containerrun.trainers.observed import HOOKED
from containerrun.trainers.registry import TRAINERS


def _commands(plan: Plan) -> Iterator[tuple[str, Stage, Command]]:
    """Yields each stage whose command can be filled in, with the prefix of its keys."""
    for stage in plan.stages:
        try:
            command = command_of(plan, stage, stage.ranks_per_node)
        except Error:
            continue  # pre-flight reports it
        yield f"stages.{stage.name}." if plan.pipeline else "", stage, command


def _retry_advice(plan: Plan, stage: Stage, command: Command) -> Iterator[str]:
    trainer, is_told = trainer_of(stage), can_resume(plan, stage)
    trains = launcher_of(stage).trains or stage == plan.main_stage
    if stage.resumes_itself or plan.assumed_for(stage).likely_trainer or not (stage.retries and trains):
        return
    gets_words = stage.resume_args or plan.assumed_for(stage).resume_args
    start = "retries: a retry would start from step 0,"
    if not is_told:
        unless = "" if stage.trainer else " (unless Hugging Face or Lightning trains)"
        fix = 'Set resume_args, as in "--resume ${checkpoint}", or resumes_itself.'
        yield f"{start} as the command is not told of a checkpoint{unless}. {fix}"
    elif not (stage.checkpoint_glob or trainer.finds_checkpoints):
        yield f"{start} unless it saves with torch, as no checkpoints are known. Set checkpoint_glob."
    elif gets_words and command.shell and not re.search(r"\$\{?[@*1-9]|CR_CHECKPOINT", command.shell):
        yield f'{start} as the script never passes on the words that resume. Add "$@" to the trainer\'s line.'


def advice(plan: Plan) -> Iterator[str]:
    """Yields the warnings that only `plan` prints, as they are not worth a mail from cron each night."""
    for where, stage, command in _commands(plan):
        yield from (where + text for text in _retry_advice(plan, stage, command))
        if not stage.trainer and not trainer_of(stage).finds_checkpoints:
            for name in [name for name in TRAINERS if name not in HOOKED and TRAINERS[name].recognises(command)][:1]:
                yield (
                    f'{where}trainer: this looks like {name}. With trainer = "{name}", its progress is read and '
                    'a retry continues from its newest checkpoint. If it is not, set trainer = "generic".'
                )
