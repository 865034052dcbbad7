"""Defines what a backend provides: a Scheduler, which commands ask, and an Executor, which the driver asks.

Those two are the core. All else is an optional capability: an attribute of one of them, whose class here does nothing,
and which a backend replaces if it has more to offer.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from shlex import join
from typing import Any, ClassVar, NamedTuple

import msgspec

from containerrun.config.schema import Run, Stage
from containerrun.errors import Error, Findings
from containerrun.gpu.cards import Gpu, GpuRequest, Wanted
from containerrun.gpu.line import Need
from containerrun.machines.base import Machine
from containerrun.machines.local import LocalMachine
from containerrun.nodes.node import Node
from containerrun.nodes.probes import Finding
from containerrun.nodes.runtimes.base import Image
from containerrun.nodes.task import Task
from containerrun.plan.data.shards import Progress, Scan
from containerrun.plan.model import Plan
from containerrun.record import events
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir, TaskFolder
from containerrun.record.states import Failure, Outcome, State
from containerrun.secrets.references import Secrets
from containerrun.trainers.files import Files

_FRUITLESS_REQUEUES = 3


class Site(NamedTuple):
    """What an attempt finds when its nodes are ready."""

    master_addr: str
    shared: bool
    """Whether every node sees our run directory."""
    gpus: dict[int, list[Gpu]]
    images: dict[int, dict[str, Image]]
    hosts: dict[int, str]
    has_cards: dict[int, bool]
    """Whether the run could have had a GPU there."""
    ports: Iterator[int]
    """Free ports on node 0 for the ranks to meet at: one for the build, and one for each stage."""
    addresses: dict[int, str] = {}  # noqa: RUF012
    """Where the other nodes reach each, if not by its name in `hosts`."""


class Poll(NamedTuple):
    running: list[Task]
    """Once a task is not among them, its logs and journal are whole."""
    silent: dict[int, float]
    """The nodes that cannot be reached, and for how many seconds."""


class TaskEnd(NamedTuple):
    """What the backend knows of a task that has ended, beyond what its journal says."""

    error: str
    """Why it did not start after all, or why its runtime ended it."""
    vanished: bool
    """Whether it ended because its node went away."""


class Placement(NamedTuple):
    """Where `up` would put a run, as far as can be seen now: the GPUs and images are the first node's."""

    gpus: list[Gpu]
    images: dict[str, Image]
    hosts: list[str]
    shared: bool = True
    batch_script: str | None = None
    manifest: dict[str, Any] | None = None


class Alive(NamedTuple):
    """Something of the run is alive."""

    state: State | None = None
    """Where the record's own would be wrong."""
    reason: str | None = None


class Gone(NamedTuple):
    """Nothing of the run is alive. What its supervisors wrote may still say how it ended."""

    ending: Outcome | None = None
    """As the scheduler tells it."""
    why_lost: str = "it has no outcome, and nothing of it is alive"
    is_certain: bool = True
    """If not, and nothing says how it ended, the run is unreachable and not lost."""
    sigterm_means_stop: bool = True


UNWATCHED = Alive(reason="its driver is gone, so the current stage finishes unwatched")


# The scheduler's capabilities


class SiteSetup:
    """Questions about the site, which are asked with no run at hand."""

    def count_gpus(self, config: Run, *, by_hand: bool) -> int:
        """Count the cards that `gpus = "all"` stands for."""
        raise Error('gpus: "all" cannot be known before the run is placed. Give a count, as in gpus = 8.')

    def doctor(self, plans: list[Plan]) -> Iterator[Finding]:
        """Examine the scheduler itself. `plans` are those that use it."""
        return iter(())

    def cron_settings(self, plan: Plan) -> dict[str, Any]:
        """List what the backend takes from the environment, which must be the same under cron."""
        return {}


class GpuPool:
    """Cards that containerrun claims and queues for, as nothing else hands them out."""

    def needs(self, gpus: GpuRequest) -> list[Need]:
        """Say what the run would stand in our own queue for."""
        return []

    def check_gpus_are_free(self, gpus: GpuRequest) -> None:
        """Raise GpusBusy if too few are free."""

    @contextmanager
    def reserve(self, gpus: GpuRequest, unfinished: RunDir | None) -> Iterator[None]:
        """Hold the GPUs, and give them back on an error. `unfinished` may have left things behind. Raises GpusBusy."""
        yield

    def hand_over(self) -> None:
        """Let go of what was reserved, after a fork: it goes on in the process that drives."""


class KnownHosts:
    """Machines that are known before the run starts, and that a command can reach from outside it."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self.names: list[str] = []
        """With "" for this machine."""

    def with_spares(self, findings: Findings, checkpoint: str = "") -> Plan:
        """Put spares, which must see `checkpoint`, in the place of machines that are down or have bad cards."""
        return self.plan

    def machines(self, stage: Stage) -> list[Machine]:
        """List the machines that would run the stage."""
        return [LocalMachine()]

    def files_by_host(self, run: RunDir, stage: Stage) -> Mapping[str, Files]:
        """Say where a stage's files can be read. Empty if that is here."""
        return {}

    def get_images(self, known: Mapping[str, events.ImageUsed], progress: Progress) -> dict[str, Image]:
        """Have the same images on every machine. `known` are an earlier attempt's."""
        return {}


class Allocation:
    """The time and place that a scheduler has lent the driver. This one is for a run that has no such limits."""

    restarts = 0
    replaces_nodes = False
    """Whether `requeue_after` is the cure for a bad card, so that a retry in this allocation is not."""
    explains_sigterm = False
    """Whether SIGTERM to the driver may mean something other than a request to stop."""

    def signal_due(self) -> str:
        """Name the signal that the ranks are to be sent, once, as the time limit nears."""
        return ""

    def send_signal(self, name: str, task: Task) -> None:
        return None

    def has_notice(self, task: Task) -> bool:
        """Whether the scheduler has signalled the task to leave, as at a pre-emption."""
        return False

    def limit_seconds(self) -> float:
        return math.inf

    def seconds_left(self) -> float:
        """How long a save may go on."""
        return math.inf

    def ends_within(self, seconds: float) -> bool:
        return False

    def is_over(self) -> bool:
        return False

    def is_nearly_gone(self) -> bool:
        """Whether only the time to kill the ranks and requeue is left, and none for a save."""
        return False

    def time_limit_failure(self, stage: str | None) -> Failure:
        return Failure("timeout", "the run neared its time limit", stage)

    def explain(self, outcome: Outcome, stage: str | None, *, stop_requested: bool, terminated: bool) -> Outcome:
        """Correct an outcome that is only what the allocation's end looks like from inside."""
        return outcome

    def requeue_after(self, outcome: Outcome) -> bool:
        """Have the run start again in a new allocation if that is the cure, and say whether it will."""
        return False


class JobArray(ABC):
    """Several runs as one submission to a scheduler's own queue."""

    @abstractmethod
    def check(self, plans: list[Plan], findings: Findings) -> None:
        """Check that these runs can be submitted together."""

    @abstractmethod
    def submit(self, runs: list[RunDir], parallel: int | None) -> list[events.Submitted]:
        """Submit all or none, of which at most `parallel` run at once. Each gets its own event."""


class BatchQueue:
    """A cluster's own queue, which takes a run as a job and starts its driver there."""

    queues = False
    """Whether `submit` would hand the run to that queue."""
    shares_jobs = False
    """Whether runs with `runs_per_gpu` can share a job's cards."""

    def room_for(self, plan: Plan) -> int:
        """Count the runs like this that can go together in one job, or in the user's own allocation."""
        return 1

    def submit(self, run: RunDir) -> events.Submitted | None:
        """Submit the run. With None, it is for the caller to start the driver."""
        return None

    def job_array(self) -> JobArray | None:
        """Say how several runs like this one are submitted together. None where they wait in our own queue."""
        return None

    def allocation(self, run: RunDir) -> Allocation:
        """Describe the job that this driver runs in."""
        return Allocation()

    def expect(self, history: History) -> None:
        """Note that `describe` will soon be asked, so that one question can cover this run with others."""

    def check_may_stop(self, run: RunDir, history: History) -> None:
        """Raise Unreachable if the run's job is on another cluster than the one that answers here."""

    def leftover(self, run: RunDir, history: History) -> str:
        """Name what the cluster still keeps of a run that has ended, if anything. Raises Error."""
        return ""

    def remove(self, run: RunDir, history: History) -> None:
        """Delete that. Raises Error."""


class Terminal:
    """Reaching a node for `shell`, `debug` and `exec`."""

    def on_a_node(self, words: list[str], say: Callable[[str], None]) -> int | None:
        """If `shell_node` must first be asked for, run this command of ours there, and return its exit code."""
        return None

    def shell_node(self) -> Node:
        """Find the node on which `shell` opens."""
        raise Error("this run's nodes offer no shell. Try the command as a run of its own.")

    def exec(
        self, run: RunDir, history: History, task: Task, command: tuple[str, ...], enter: Callable[[Node], int]
    ) -> int:
        """Reach the task's node, and `enter` it there."""
        raise Error(f"{run.label} cannot be entered. See its output with `logs`.")


# The executor's capabilities


class RemoteNodes:
    """Nodes that the driver reaches over a network. They may drop off it, or have a run directory of their own."""

    def begin_attempt(self) -> None:
        """Stop waiting for what an earlier attempt left on a lost node."""

    def ping(self, nodes: list[int]) -> Callable[[], bool]:
        """Ask these nodes for a sign of life. The result tells whether all have given one."""
        return lambda: True

    def machine(self, node: int) -> Machine:
        """Find a machine on which that node's files can be read."""
        return LocalMachine()

    def host(self, node: int) -> Machine:
        """Find the node's own machine, which may have disks that ours lacks."""
        return self.machine(node)

    def other_hosts(self) -> list[Machine]:
        """List the machines, node 0's first, whose workspace and programs may not be the driver's."""
        return []

    def ipv4(self, name: str) -> str:
        """Find the address at which every node reaches the named one."""
        return self.machine(0).ipv4(name, for_others=True)

    def needs_sync(self) -> list[int]:
        """List the nodes that have a run directory of their own."""
        return []

    def push(self, names: list[str]) -> None:
        """Copy these parts of the run directory to the nodes that need syncing."""

    def pull(self, node: int, names: list[str]) -> None:
        """Copy these parts of the run directory from the node, if it needs syncing."""

    def check_shards(self, scans: dict[str, Scan], findings: Findings) -> None:
        """Check that every node has the shards that were counted here."""


class GpuHealth:
    """Cards that the driver itself watches, and can leave for others."""

    def stop_watching_gpus(self, *, look: bool) -> None:
        """Stop watching, at the end of an attempt. With `look`, the cards are read once more first."""

    def give_up_gpus(self) -> bool:
        """Let other runs have the cards, and return whether there were any. A batch job cannot."""
        return False

    def relocate(self, failed_gpu: str | None) -> None:
        """Before a retry, leave that card, any other bad one, and lost hosts. Raises BadGpus with nowhere to go."""

    def signs_of_life(self, node: int) -> str:
        """Read what a silent node keeps changing while it can reach the shared files. Empty if that is unknown."""
        return ""

    def can_replace(self, node: int) -> bool:
        """Tell whether a spare is ready, and the silent node can be kept from writing a checkpoint."""
        return False


# The core


class Executor(ABC):
    """Runs one run's tasks on its nodes. It can be made from the run directory alone."""

    remote = RemoteNodes()
    health = GpuHealth()
    is_remote = False
    """Whether its nodes can drop off the network and come back."""
    lease_seconds = 0
    """If not 0, a task must stop by itself once nobody has renewed its lease for this long."""

    @abstractmethod
    def prepare(self, attempt: int) -> Site:
        """Get every node ready, with nothing left on it from an earlier attempt."""

    @abstractmethod
    def start(self, tasks: list[Task], secrets: Secrets, started: Callable[[Task], None]) -> None:
        """Start a stage's tasks, and call `started` for each."""

    @abstractmethod
    def poll(self, tasks: list[Task]) -> Poll:
        """Say which tasks still run, without waiting for the network."""

    @abstractmethod
    def stop(self, task: Task) -> None:
        """Ask a task's supervisor to stop its ranks."""

    @abstractmethod
    def kill(self, task: Task) -> None:
        """End a task whose supervisor did not finish by itself."""

    @abstractmethod
    def close(self) -> None:
        """Leave nothing of the run on any node that can be reached."""

    def attach(self, tasks: list[Task]) -> None:
        """Take over tasks that another process started. Needed only if `tasks_outlive_driver`."""
        return None

    def task_end(self, task: Task) -> TaskEnd:
        """Say what the backend knows of how a task ended."""
        return TaskEnd("", vanished=False)

    def wakers(self) -> list[int]:
        """List file descriptors that become readable when a task may have ended, so the driver looks sooner."""
        return []


class Scheduler(ABC):
    """Places one run, and answers for it afterwards. `peer` is another run's, whose answers it may share."""

    setup: ClassVar[SiteSetup] = SiteSetup()
    gpus = GpuPool()
    batch = BatchQueue()
    terminal = Terminal()
    has_time_limit = False
    tasks_outlive_driver = False
    """Whether a new driver can take them over."""
    passing_variables: ClassVar[tuple[str, ...]] = ()
    """Prefixes of the variables that describe the run's own allocation, and that a hook must not inherit."""

    def __init__(self, plan: Plan, peer: "Scheduler | None" = None) -> None:
        self.plan = plan
        self.known_hosts = KnownHosts(plan)

    @abstractmethod
    def check(self, gpus: Wanted, scans: dict[str, Scan], findings: Findings, *, lenient: bool) -> None:
        """Check that the run can be placed. If `lenient`, what cannot be reached is only marked as not checked."""

    @abstractmethod
    def dry_run(self, gpus: GpuRequest, findings: Findings) -> Placement:
        """Say where the run would be placed, and change nothing."""

    @abstractmethod
    def executor(self, run: RunDir) -> Executor:
        """Make the executor for this run's driver."""

    @abstractmethod
    def describe(self, run: RunDir, history: History) -> Alive | Gone:
        """Say whether anything is alive of a run that has no outcome. Raises Unreachable."""

    @abstractmethod
    def cancel(self, run: RunDir, history: History, state: State, *, overdue: bool) -> bool:
        """Hasten a stop that has been requested. It is called until the run ends; True gives the run up."""

    @abstractmethod
    def cleanup(self, run: RunDir, history: History) -> None:
        """Remove what the driver would have, had it lived."""


def store_task(task: Task) -> None:
    """Leave the task for a process on its node, which shares the run directory."""
    task.folder.spec.write_bytes(msgspec.json.encode(msgspec.structs.replace(task, files={}), enc_hook=str))


def read_task(folder: TaskFolder) -> Task:
    return msgspec.json.decode(folder.spec.read_bytes(), type=Task)


def made_headway(run: RunDir) -> bool:
    """Tell whether the run has got further in this allocation."""
    return any(
        (isinstance(event, events.CheckpointSaved) and event.further)
        or (isinstance(event, events.StageEnded) and event.succeeded and not event.is_build)
        for event in read_history(run).since(events.AllocationEntered)
    )


def may_requeue_after_loss(run: RunDir, restarts: int) -> bool:
    """Tell whether to requeue. A lost node costs no retry, but a run that only ever loses nodes must end."""
    return restarts < _FRUITLESS_REQUEUES or made_headway(run)


def gone_with_its_host(history: History, run: RunDir) -> Gone | None:
    """Answer for a run whose driver was on another machine, and whose ranks we have no way to look for."""
    if not history.driver or history.driver.is_local:
        return None
    down = join(["containerrun", "down", str(run.path)])
    why = f"it was started on {history.driver.host}, which has gone silent. Look there, or give it up with `{down}`."
    return Gone(why_lost=why, is_certain=False)
