"""Defines the interface that every runtime implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

from containerrun.config.schema import Stage
from containerrun.errors import Error, Findings
from containerrun.machines.base import Machine
from containerrun.machines.interactive import run_on
from containerrun.nodes.probes import Finding
from containerrun.nodes.task import Task
from containerrun.plan.bind import Binding
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan
from containerrun.record.processes import ProcessId, process_mark
from containerrun.secrets.references import Secrets

RUN_VARIABLE = "CONTAINERRUN_RUN"
SEES_ALL_CARDS = "CONTAINERRUN_SEES_ALL_CARDS"
"""Set for a task by a runtime that would show it only its own cards, and cannot on that node."""


class Image(NamedTuple):
    name: str
    """The stage's `image` or `dockerfile`."""
    id: str
    digest: str | None = None
    content: str = ""
    """The same on two nodes whose images hold the same files, however each was made."""
    skipped_entrypoint: str = ""


class Leftover(NamedTuple):
    """Describes a container that may have outlived its run."""

    what: str
    run_dir: str
    uid: str
    is_from_here: bool
    """Whether this user started it from this machine: only then does a missing run directory mean anything."""
    remove: Callable[[], object]


def check_same_images(host: str, images: Mapping[str, Image], other_host: str, others: Mapping[str, Image]) -> None:
    for name in sorted(images.keys() & others.keys()):
        if images[name].content != others[name].content:
            raise Error(f"image: {name} differs between {host} and {other_host}. Pull it again on both.")


def missing_file(image: str) -> str:
    return f"image: {image} does not exist. Name an image file, or write docker://NAME."


class Runtime(ABC):
    shell_defaults: ClassVar[tuple[str, ...]] = ()
    """Shell lines that set what every process needs, and that depends on the image."""
    endpoint = ""
    """The engine's address. A reader sets it to the one that the run started on."""

    def __init__(self, plan: Plan, machine: Machine) -> None:
        self.plan, self.machine = plan, machine

    # With no machine

    @classmethod
    def load(cls) -> None:
        """Import now what it would import on first use."""
        return None

    @classmethod
    def check_settings(cls, plan: Plan, findings: Findings) -> None:
        """Add what is wrong with the runtime's own table in runs.toml."""
        return None

    @classmethod
    def describe(cls, binding: Binding, uuids: list[str]) -> dict[str, Any] | list[str] | None:
        """Describe the container that `up` would ask for, as `plan` shows it."""
        return None

    @classmethod
    def shows_only_its_gpus(cls, plan: Plan) -> bool:
        """Say whether a task sees no cards but its own, which are then numbered from 0."""
        return False

    @classmethod
    def discards_writes(cls, plan: Plan) -> bool:
        """Say whether a task can write files that are deleted with its container."""
        return True

    @classmethod
    def container_name(cls, plan: Plan, task: str) -> str:
        return ""

    @classmethod
    def doctor(cls, machine: Machine, plans: list[Plan], *, has_gpus: bool, no_file: bool) -> Iterator[Finding]:
        """Examine the runtime on that machine. `plans` are those that use it there."""
        return iter(())

    @classmethod
    def leftovers(cls, places: list[tuple[str, Plan]], findings: Findings) -> Iterator[Leftover]:
        """List the runs' containers on this machine, and on each host where that plan has been run."""
        return iter(())

    # Getting ready

    def check(self, stage: Stage, findings: Findings) -> None:
        """Raise Unreachable if the runtime cannot be used here, and add any other problem to the findings."""
        return None

    def cron_settings(self) -> dict[str, Any]:
        """List what the runtime takes from the environment, which must be the same under cron."""
        return {}

    def find_image(self, stage: Stage, pinned_id: str = "") -> Image | None:
        """Find the stage's image, if it is here already."""
        return Image("", "")

    def fetch_image(self, stage: Stage, progress: Progress) -> None:
        """Pull or build the stage's image."""
        return None

    def skipped_entrypoint(self, stage: Stage, image_id: str) -> str:
        """Name the image's entry point if tasks will not start through it. It may start a container to find out."""
        return ""

    def copy_image(self, stage: Stage, source: "Runtime") -> None:
        """Copy the stage's image from the same runtime on another node."""
        return None

    def gpu_users(self) -> dict[str, str]:
        return {}

    # A task

    @abstractmethod
    def start(self, task: Task, secrets: Secrets) -> ProcessId | None: ...

    def is_running(self, task: Task) -> bool:
        return task.process is not None and self.machine.is_alive(task.process)

    def terminate(self, task: Task) -> None:
        """Have the supervisor stop its ranks now, and not at its next look at the stop file."""
        if task.process:
            self.machine.terminate(task.process)

    def interruption(self, task: Task) -> str:
        """Say why the runtime itself sent the task's supervisor SIGTERM. Empty if it did not."""
        return ""

    def kill(self, task: Task) -> None:
        self.machine.sweep(f"CONTAINERRUN_JOB={task.name}", process_mark(self.plan.uid, task.name))

    def forestall(self, task: Task) -> None:
        """Wait until `remove_containers` can miss no container of a task whose starter was killed."""
        return None

    def remove_containers(self, uid: str, *, wait: bool) -> None:
        """Remove the run's containers. Without `wait`, one that has stopped may be left to remove itself."""
        return None

    # The user's own command, on the user's terminal. Each returns its exit code.

    @abstractmethod
    def exec(self, task: Task, argv: list[str], secrets: Callable[[], Secrets]) -> int:
        """Run a command beside a live task's ranks, with their mounts and GPUs."""

    @abstractmethod
    def shell(self, task: Task, argv: list[str], secrets: Callable[[], Secrets]) -> int:
        """Run a command in a fresh container like the task's, which belongs to no run."""


class WrappingRuntime(Runtime):
    """Runs a command by putting a prefix before it. It shares the host's processes, so nothing needs entering."""

    @abstractmethod
    def wrap(self, task: Task, argv: list[str], env: dict[str, str]) -> tuple[list[str], dict[str, str]]:
        """Return the command line and variables that run `argv` with `env`. No secret may be in the command line."""

    def start(self, task: Task, secrets: Secrets) -> ProcessId | None:
        marker = {RUN_VARIABLE: self.plan.uid}
        argv, env = self.wrap(task, task.argv, secrets | marker)
        return self.machine.spawn(argv, env | marker, task.folder.supervisor_log)

    def exec(self, task: Task, argv: list[str], secrets: Callable[[], Secrets]) -> int:
        marker = {RUN_VARIABLE: self.plan.uid}
        argv, env = self.wrap(task, argv, secrets() | marker)
        return run_on(self.machine, argv, env | marker)

    def shell(self, task: Task, argv: list[str], secrets: Callable[[], Secrets]) -> int:
        return run_on(self.machine, *self.wrap(task, argv, secrets()))
