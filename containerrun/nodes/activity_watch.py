"""Sets up scripts/activity.sh, which tells for how long nothing has moved on a node, and reads what it has seen."""

import os
import secrets
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from shlex import quote
from typing import NamedTuple

from containerrun.config.schema import Stage
from containerrun.gpu.cards import Gpu
from containerrun.machines.base import Machine
from containerrun.nodes.scripts import script_text
from containerrun.plan.model import trainer_of
from containerrun.record.layout import RunDir, TaskFolder, size_of
from containerrun.trainers.in_rank.fatal import FOLDER_VARIABLE

MINUTE_VARIABLE = "CONTAINERRUN_TEST_MINUTE"
_SCRIPTS = {name: script_text(name) for name in ("activity.sh", "movement.awk", "sockets.py")}


class Limits(NamedTuple):
    """Holds what a stage's `stall_timeout` means, in seconds."""

    minute: float
    longest: float
    """For how long nothing may move. 0 turns every rule off."""
    is_default: bool
    is_auto: bool
    counts_cpu: bool

    @classmethod
    def of(cls, stage: Stage) -> "Limits":
        minute, given = float(os.environ.get(MINUTE_VARIABLE) or 60), stage.stall_timeout
        is_default = given is None or isinstance(given, str)
        longest = 30 * minute if given is None or isinstance(given, str) else given
        # llm.c cannot say when it is in a collective, and spins there. It prints each step.
        return cls(minute, longest, is_default, given == "auto", trainer_of(stage).name != "llmc")


@dataclass
class NodeLook:
    """Holds what one node last saw. Its times are in seconds before that look."""

    at: float = 0
    still: float = 0
    """Since anything moved, leaving the CPU aside."""
    calm: float = 0
    """Since a process waited for a disk or a file server."""
    computed: dict[int, float] = field(default_factory=dict)
    """Since each process used the CPU, by pid. -1 stands for a lone rank's cards."""
    is_sure: bool = False
    """Whether it has looked often enough since then for its stillness to be acted on."""
    has_group: bool = False
    is_saving: bool = False
    certain: str = ""
    """Why a rank cannot go on, if that is known: `crash.RANK` or `worker.RANK`."""


def activity_folder(task: TaskFolder) -> Path:
    return task.path / "activity"


def watch_files(run: RunDir, stage: Stage, task: TaskFolder, node: int, gpus: list[Gpu]) -> tuple[dict[str, str], str]:
    """Return the files that watch a task's ranks, and the text that job.sh needs for them."""
    if not (limits := Limits.of(stage)).longest:
        return {}, ""
    nodes, ranks = run.plan.nodes_of(stage), run.plan.ranks_of(stage, node)
    values = {
        "stall": max(1, round(100 * limits.longest)),
        "minute": round(100 * limits.minute),
        "stall_is_default": int(limits.is_default),
        "counts_cpu": "1" * limits.counts_cpu,
        "has_peers": "1" * (len(ranks) > 1 or len(nodes) > 1 or not limits.counts_cpu),
        "own_cards": ",".join(gpu.uuid for gpu in gpus) * (limits.is_default and run.plan.config.runs_per_gpu == 1),
        "peers": " ".join(str(other) for other in nodes if other != node),
        "is_first": "1" * (node == nodes[0]),
        "ends_itself": "1" * (stage.on_checkpoint or not stage.background),  # it may be waiting for the foreground
        "offsets": " ".join(f"{rank}:{size_of(run.rank_log(stage.name, rank))}" for rank in ranks),
    }
    lines = [f"cr_{name}={quote(str(value))}" for name, value in values.items()]
    lines += [
        f'export {FOLDER_VARIABLE}="$cr_job/activity"',
        'cr_watch_activity() { . "$cr_job/activity/activity.sh"; }',
    ]
    files = _SCRIPTS | {"seen": "", "asked": ""}
    return {str(activity_folder(task) / name): text for name, text in files.items()}, "\n".join([*lines, ""])


def parse_sample(text: str) -> NodeLook | None:
    sample = NodeLook()
    with suppress(ValueError):  # it was being written
        for line in text.split("\n"):
            match line.split():
                case ["at" | "still" | "calm" as name, hundredths]:
                    setattr(sample, name, int(hundredths) / 100)
                case ["computes", pid, hundredths]:
                    sample.computed[int(pid)] = int(hundredths) / 100
                case ["sure"]:
                    sample.is_sure = True
                case ["group"]:
                    sample.has_group = True
                case ["saving"]:
                    sample.is_saving = True
                case ["certain", why]:
                    sample.certain = why
                case ["end"]:
                    return sample
    return None


def last_sample(machine: Machine, task: TaskFolder) -> NodeLook | None:
    """Read what the node last saw, and let it know that it is watched. Raises Error."""
    folder = quote(str(activity_folder(task)))
    return parse_sample(machine.sh(f"echo {secrets.token_hex(4)} 1<>{folder}/asked; cat {folder}/seen; true"))
