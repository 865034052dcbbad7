"""Lists the models that the supervisors copied out of their containers after the ranks had ended."""

import os
from pathlib import Path
from typing import NamedTuple

from containerrun.record.history import History
from containerrun.record.journal import read_journals
from containerrun.record.layout import RunDir


class Rescues(NamedTuple):
    saved: list[str]
    """The copies, after `HOST:` where they are on another machine."""
    lost: list[str]
    """As the container named them. There was no room, or no permission."""


def rescue_folder(run: RunDir, attempt: int, stage: str, node: int) -> Path:
    """Name the folder for the files that are copied out of a container. No two containers share one."""
    parts = [stage] * run.plan.pipeline + [f"attempt{attempt}"] * (attempt > 1)
    return run.path.joinpath("rescued", *parts, *[f"node{node}"] * (run.plan.config.nodes > 1))


def rescues(run: RunDir, history: History) -> Rescues:
    found = Rescues([], [])
    for stage in (stage.name for stage in run.plan.stages if stage.image_name and stage.name in history.stages):
        for attempt in range(1, history.attempt + 1):
            for node, journal in read_journals(run, attempt, stage).items():
                for path in (f"{rescue_folder(run, attempt, stage, node)}{name}" for name in journal.rescued):
                    is_there = run.plan.is_remote and not os.path.exists(path)
                    found.saved.append(f"{run.plan.hosts[node]}:{path}" if is_there else path)
                found.lost.extend(journal.lost)
    return found
