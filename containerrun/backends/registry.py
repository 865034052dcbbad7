"""Which backend a run uses. Each is loaded only when it is needed."""

from containerrun.backends.base import Scheduler
from containerrun.config.schema import Run
from containerrun.plan.model import Plan


def _direct() -> type[Scheduler]:
    from containerrun.backends.direct.scheduler import DirectScheduler

    return DirectScheduler


def _slurm() -> type[Scheduler]:
    from containerrun.backends.slurm.scheduler import SlurmScheduler

    return SlurmScheduler


def scheduler_class(config: Run) -> type[Scheduler]:
    return _slurm() if config.slurm else _direct()


def scheduler_for(plan: Plan) -> Scheduler:
    return scheduler_class(plan.config)(plan)


def users_by_scheduler(plans: list[Plan]) -> list[tuple[type[Scheduler], list[Plan]]]:
    """Every scheduler, with the plans that use it."""
    return [(kind, [plan for plan in plans if scheduler_class(plan.config) is kind]) for kind in (_direct(), _slurm())]
