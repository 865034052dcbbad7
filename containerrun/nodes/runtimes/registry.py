"""Loads a runtime by its name in config/schema.py."""

from importlib import import_module

from containerrun.config.schema import RUNTIMES
from containerrun.errors import Findings
from containerrun.nodes.runtimes.base import Runtime
from containerrun.plan.model import Plan


def runtime_class(name: str) -> type[Runtime]:
    module, _, class_name = RUNTIMES[name].implementation.partition(":")
    found: type[Runtime] = getattr(import_module(f"{__package__}.{module}"), class_name)
    return found


def users_by_runtime(plans: list[Plan]) -> list[tuple[type[Runtime], list[Plan]]]:
    """Pair every runtime with the plans that have a stage in it."""
    return [
        (runtime_class(name), [plan for plan in plans if any(stage.runtime == name for stage in plan.stages)])
        for name in RUNTIMES
    ]


def check_runtime_settings(plan: Plan, findings: Findings) -> None:
    for name in dict.fromkeys(stage.runtime for stage in plan.stages):
        runtime_class(name).check_settings(plan, findings)
