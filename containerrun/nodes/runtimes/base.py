"""In what a task runs. The base class is the `host` runtime."""

from typing import NamedTuple

from containerrun.config.schema import Stage
from containerrun.errors import Findings
from containerrun.nodes.machines.base import Machine
from containerrun.nodes.task import Task
from containerrun.plan.model import Plan
from containerrun.plan.shards import Progress
from containerrun.record.processes import ProcessId

RUN_VARIABLE = "CONTAINERRUN_RUN"


class Image(NamedTuple):
    name: str
    """The stage's `image` or `dockerfile`."""
    id: str
    digest: str | None = None
    content: str = ""
    """The same on two nodes whose images hold the same files, however each was made."""


def image_name(stage: Stage) -> str:
    return "" if stage.runtime == "host" else stage.image or stage.dockerfile


class Runtime:
    endpoint = ""
    """The engine's address. A reader sets it to the one that the run started on."""

    def __init__(self, plan: Plan, machine: Machine) -> None:
        self.plan, self.machine = plan, machine

    def check(self, stage: Stage, findings: Findings) -> None:
        """Raise Unreachable if the runtime cannot be used here, and add any other problem to the findings."""

    def find_image(self, stage: Stage, pinned_id: str = "") -> Image | None:
        """The stage's image, if it is here already."""
        return Image("", "")

    def fetch_image(self, stage: Stage, progress: Progress) -> None:
        """Pull or build it."""

    def copy_image(self, stage: Stage, source: "Runtime") -> None:
        """Take it from the same runtime on another node."""

    def gpu_users(self) -> dict[str, str]:
        return {}

    def start(self, task: Task, secrets: dict[str, str]) -> ProcessId | None:
        return self.machine.spawn(task.argv, secrets | {RUN_VARIABLE: self.plan.uid}, task.folder.supervisor_log)

    def is_running(self, task: Task) -> bool:
        return task.process is not None and self.machine.is_alive(task.process)

    def terminate(self, task: Task) -> None:
        """Have the supervisor stop its ranks now, and not at its next look at the stop file."""
        if task.process:
            self.machine.terminate(task.process)

    def interruption(self, task: Task) -> str:
        """If the runtime itself, and no person, sent the task's supervisor SIGTERM: why."""
        return ""

    def kill(self, task: Task) -> None:
        self.machine.sweep(f"CONTAINERRUN_JOB={task.name}")

    def remove_containers(self, uid: str, *, wait: bool) -> None:
        """Remove the run's containers. Without `wait`, one that has stopped may be left to remove itself."""
