"""Whether `--resume` may continue a run, and from what. `plan` and `up` both ask here."""

from typing import NamedTuple

from msgspec.structs import replace

from containerrun.actions.changes import check_resumable
from containerrun.actions.preflight import check_site
from containerrun.analysis.checkpoints import Checkpoints
from containerrun.backends.base import Scheduler
from containerrun.config.schema import Stage
from containerrun.errors import Error, Findings
from containerrun.gpu.cards import Wanted
from containerrun.plan.checkpoint_use import can_resume
from containerrun.plan.make import load_secrets
from containerrun.plan.model import Plan, trainer_of
from containerrun.plan.preflight import check_files
from containerrun.plan.shards import Progress, Scan
from containerrun.record import index
from containerrun.record.history import effective_plan, read_history
from containerrun.record.layout import RunDir
from containerrun.status.model import Status
from containerrun.trainers.base import Checkpoint


def _check_nodes_agree(run: RunDir, stage: Stage, checkpoint: Checkpoint | None) -> None:
    """Nodes that are started by hand each choose alone, and one that started from step 0 would spoil the rest."""
    plan, trainer = run.plan, trainer_of(stage)
    if not (can_resume(plan, stage) and (stage.checkpoint_glob or trainer.finds_checkpoints)):
        return
    fix = (
        "Start every node without --resume, and with --from-checkpoint PATH to go on from a checkpoint. For "
        "--resume to work, save to one folder that all the nodes see, outside ${run_dir}."
    )
    if not checkpoint:
        raise Error(f"--resume: node {plan.node_rank} has no whole checkpoint, and the others may have one. {fix}")
    prefix = (plan.tag or "").removesuffix(f"node{plan.node_rank}")
    for node in set(range(plan.config.nodes)) - {plan.node_rank}:
        # Only where run_root is shared can the others be seen.
        other = next(index.runs_of(plan.identity._replace(tag=f"{prefix}node{node}"), plan.config.run_root), None)
        if other and (history := read_history(other)).outcome and stage in other.plan.stages:
            theirs = Checkpoints(other, history, stage).choose().checkpoint
            if not theirs or theirs.step != checkpoint.step:
                what = f"would take {theirs.path}" if theirs else "has no whole checkpoint"
                raise Error(f"--resume: this node would take {checkpoint.path}, but node {node} {what}. {fix}")


class Resumption(NamedTuple):
    plan: Plan
    gpus: Wanted
    """As runs.toml has them now: a run may go on on other cards."""
    scheduler: Scheduler
    secrets: dict[str, str]
    scans: dict[str, Scan]
    checkpoints: dict[str, Checkpoint | None]
    """By unfinished stage."""


def check_resume(
    latest: Status, now: Plan, findings: Findings, progress: Progress, *, lenient: bool = False
) -> Resumption:
    """`now` is what runs.toml gives today, with the run's own overrides. Problems go to the findings."""
    run, history, gpus = latest.run, latest.history, now.config.gpus
    plan = effective_plan(run, history)
    plan = replace(plan, config=replace(plan.config, gpu_pool=now.config.gpu_pool))
    secrets = load_secrets(plan, findings)
    # Once the run has a checkpoint of its own, it no longer needs the one that it started from.
    check_files(replace(plan, from_checkpoint="") if history.checkpoint else plan, findings)
    scans = check_resumable(run, now, secrets, findings, progress)
    scheduler, chosen = check_site(plan, gpus, scans, findings, lenient=lenient), {}
    unfinished = [stage for stage in plan.stages if stage.name in history.stages.keys() - history.finished]
    for stage in () if findings.problems else unfinished:
        with findings.collect():
            files = {} if findings.unchecked else scheduler.files_by_host(run, stage)
            chosen[stage.name] = Checkpoints(run, history, stage, files).choose().checkpoint
            if plan.node_rank is not None and plan.config.nodes > 1:
                _check_nodes_agree(run, stage, chosen[stage.name])
    return Resumption(plan, gpus, scheduler, secrets, scans, chosen)
