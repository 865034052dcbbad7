"""Whether training has diverged."""

from containerrun.analysis.blame import subject
from containerrun.record.history import Failure
from containerrun.record.layout import RunDir
from containerrun.trainers.lines import Reading


def diverged(run: RunDir, stage: str, rank: int, reading: Reading) -> Failure:
    plan = run.plan
    node = next((node for node in plan.nodes if rank in plan.ranks_of(plan.stage(stage), node)), 0)
    loss = reading.val_loss if reading.loss is None else reading.loss
    step = "" if reading.step is None else f" at step {reading.step}"
    return Failure(
        "nan",
        f"the loss of {subject(run, stage, node, rank)} became {loss}{step}",
        stage,
        node,
        rank,
        hint="The run diverged. Lower the learning rate or check the data; fail_on_nan = false lets it go on.",
        log=str(run.rank_log(stage, rank).relative_to(run.path)),
    )
