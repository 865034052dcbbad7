"""What `--resume` would continue from, asked before anything is started."""

from containerrun.analysis.checkpoints import Checkpoints
from containerrun.backends.direct.executor import DirectExecutor
from containerrun.config.schema import Stage
from containerrun.errors import Error, Findings
from containerrun.plan.model import trainer_of
from containerrun.plan.resuming import can_resume
from containerrun.record import index
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir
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


def choose_checkpoints(
    run: RunDir, history: History, executor: DirectExecutor | None, findings: Findings
) -> dict[str, Checkpoint | None]:
    """By unfinished stage. Problems go to the findings."""
    plan, chosen = run.plan, {}
    for stage in (stage for stage in plan.stages if stage.name in history.stages.keys() - history.finished):
        machines = [executor.machine(node) for node in plan.nodes_of(stage)] if executor else []
        with findings.collect():
            choice = Checkpoints(run, history, stage, {machine.host: machine for machine in machines}).choose()
            if plan.node_rank is not None and plan.config.nodes > 1:
                _check_nodes_agree(run, stage, choice.checkpoint)
            chosen[stage.name] = choice.checkpoint
    return chosen
