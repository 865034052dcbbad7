"""Failures that only the log shows: the ranks may be running well, or have exited 0."""

from containerrun.analysis.divergence import diverged
from containerrun.analysis.progress import Tracker
from containerrun.config.schema import Stage
from containerrun.plan.model import trainer_of
from containerrun.record.layout import RunDir
from containerrun.record.states import Failure

NOT_RESUMED = "not-resumed"


def training_failure(run: RunDir, stage: Stage, tracker: Tracker, resumed_step: int | None) -> Failure | None:
    if tracker.diverged and stage.fail_on_nan:
        return diverged(run, stage.name, *tracker.diverged)
    # Only a trainer's own lines are known to count in the same steps as its checkpoints.
    is_comparable = trainer_of(stage).finds_checkpoints and "?P<step>" not in stage.progress_regex
    if is_comparable and resumed_step and tracker.lowest_step and tracker.lowest_step < resumed_step:
        return Failure(
            "start",
            f"the checkpoint was of step {resumed_step}, but training started again at step {tracker.lowest_step}",
            stage.name,
            hint='The script ignores the checkpoint. Have it take the words that the plan shows under "when resuming", '
            "or name its own in resume_args.",
            cause=NOT_RESUMED,
            log=str(run.rank_log(stage.name, tracker.values.get("rank", 0)).relative_to(run.path)),
        )
    return None
