"""Finds the backend that a run uses.

A backend is a folder here whose `scheduler` module has the class NameScheduler. The run's table of that name, such as
[slurm], selects it. A run with no such table uses `direct`.
"""

from importlib import import_module

from containerrun import backends
from containerrun.backends.base import Scheduler
from containerrun.config.schema import CLUSTERS, Run
from containerrun.plan.model import Plan


def _load(name: str) -> type[Scheduler]:
    kind: type[Scheduler] = getattr(import_module(f"{backends.__name__}.{name}.scheduler"), f"{name.title()}Scheduler")
    return kind


def scheduler_class(config: Run) -> type[Scheduler]:
    return _load(config.cluster or "direct")


def scheduler_for(plan: Plan) -> Scheduler:
    return scheduler_class(plan.config)(plan)


def users_by_scheduler(plans: list[Plan]) -> list[tuple[type[Scheduler], list[Plan]]]:
    """List every scheduler, with the plans that use it."""
    kinds = map(_load, ["direct", *CLUSTERS])
    return [(kind, [plan for plan in plans if scheduler_class(plan.config) is kind]) for kind in kinds]
