"""Asks each stage's trainer for the defaults that the user's keys do not set."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from containerrun.config.schema import Stage
from containerrun.config.scripts import possible_paths
from containerrun.errors import Error
from containerrun.plan.as_in_shell import filled_shell
from containerrun.plan.bind import Binding, Facts, view_of
from containerrun.plan.model import Plan, trainer_of
from containerrun.plan.paths import is_within
from containerrun.plan.scripts import main_source
from containerrun.plan.usage import asks_for_checkpoint, names_used
from containerrun.trainers.base import Assumed, Command
from containerrun.trainers.in_rank.training import STAY_OUT
from containerrun.trainers.observed import HOOKED
from containerrun.trainers.registry import TRAINERS


def command_of(plan: Plan, stage: Stage, gpus_per_node: int) -> Command:
    """Describes a stage's command for its trainer. Raises Error if a placeholder cannot be filled."""
    binding = Binding(plan, stage, Facts())
    scope = binding.scope()
    words = binding.words(scope, "command") + (plan.args if stage == plan.main_stage else [])
    return Command(
        words=words,
        shell=filled_shell(stage, scope),
        source=main_source(binding, possible_paths(stage.shell) or words),
        workspace=plan.config.workspace,
        env={name: scope.text(value, binding.key(f"env.{name}")) for name, value in stage.env.items()},
        launcher=stage.launcher,
        nodes=len(plan.span_of(stage)),
        ranks_per_node=stage.ranks_per_node,
        gpus_per_node=gpus_per_node,
        from_checkpoint=plan.from_checkpoint,
        stage=stage.name if plan.pipeline else "",
    )


def _likely_trainer(plan: Plan, stage: Stage, command: Command) -> str:
    is_said = stage.trainer or trainer_of(stage).finds_checkpoints or stage.resumes_itself
    if is_said or asks_for_checkpoint(plan, stage) or "CR_CHECKPOINT" in command.source:
        return ""
    return next((name for name in HOOKED if TRAINERS[name].recognises(command)), "")


def _assumed(plan: Plan, stage: Stage, command: Command) -> Assumed:
    assumed = trainer_of(stage).assume(command)
    env = assumed.env | ({STAY_OUT: "1"} if stage.trainer == "generic" else {})
    own = {*stage.env, *plan.config.pass_env}
    if stage.trainer not in ("", "generic", "llmc") and "WANDB_RUN_ID" not in own:
        env = {"WANDB_RUN_ID": f"{plan.uid}-{stage.name}"[:64], "WANDB_RESUME": "allow"} | env
    folder, workspace = assumed.checkpoint_folder, view_of(plan.config, stage).workspace
    if "workspace" in names_used(plan, stage) and is_within(folder, workspace):  # which will mean the run's copy
        folder = "${workspace}" + folder.removeprefix(workspace)
    likely = _likely_trainer(plan, stage, command)
    note = f"this looks like {likely}. If its ranks show that it is, a retry goes on from the newest checkpoint"
    return replace(
        assumed,
        notes=assumed.notes + [note] * bool(likely),
        checkpoint_folder=folder,
        env={name: value for name, value in env.items() if name not in own},
        resume_args=[] if asks_for_checkpoint(plan, stage) else assumed.resume_args,
        reads_checkpoint_variable="CR_CHECKPOINT" in command.source,
        likely_trainer=likely,
        gpu_id_format=plan.assumed_for(stage).gpu_id_format,
    )


def with_assumptions(plan: Plan, gpu_count: Callable[[Any], int]) -> Plan:
    assumed = {}
    for stage in plan.stages:
        with suppress(Error):  # pre-flight reports it, with its key
            assumed[stage.name] = _assumed(plan, stage, command_of(plan, stage, gpu_count(stage.gpus)))
    return replace(plan, assumed={name: found for name, found in assumed.items() if found != Assumed()})
