"""Where a run's jobs go: what the driver asks of this machine, of hosts over ssh, and of Slurm alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

from containerrun.gpu.cards import Gpu
from containerrun.nodes.machines.base import Machine
from containerrun.nodes.runtimes.base import Image
from containerrun.nodes.task import Task
from containerrun.record.layout import RunDir

A = TypeVar("A")
B = TypeVar("B")


class Site(NamedTuple):
    """What an attempt finds when its nodes are ready. `shared` says that every node sees our run directory."""

    master_addr: str
    shared: bool
    gpus: dict[int, list[Gpu]]
    images: dict[int, dict[str, Image]]
    hosts: dict[int, str]


def in_parallel(function: Callable[[A], B], items: Iterable[A]) -> list[B]:
    """Every call ends before the first error is raised, and no thread is left for a fork to lose."""
    if len(items := list(items)) < 2:
        return list(map(function, items))
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(min(64, len(items))) as pool:
        futures = [pool.submit(function, item) for item in items]
    return [future.result() for future in futures]


class Executor(ABC):
    @abstractmethod
    def prepare(self, run: RunDir, attempt: int) -> Site:
        """Get every node ready, with nothing left on it from an earlier attempt."""

    @abstractmethod
    def machine(self, node: int) -> Machine:
        """A machine on which that node's files can be read."""

    @abstractmethod
    def free_port(self) -> int:
        """A port on node 0 for the ranks to meet at."""

    @abstractmethod
    def start(self, tasks: list[Task], secrets: dict[str, str], started: Callable[[Task], None]) -> None: ...

    @abstractmethod
    def is_running(self, task: Task) -> bool:
        """Without waiting for the network. Once it is false, the task's logs and journal are whole."""

    @abstractmethod
    def stop(self, task: Task) -> None: ...

    @abstractmethod
    def kill(self, task: Task) -> None:
        """End a task whose supervisor did not finish by itself."""

    @abstractmethod
    def close(self, run: RunDir) -> None:
        """Leave nothing of the run on any node that can be reached."""

    def ipv4(self, name: str) -> str:
        """The address at which every node reaches the named one."""
        return self.machine(0).ipv4(name, for_others=True)

    def silent_nodes(self) -> dict[int, float]:
        """The nodes that cannot be reached, and for how many seconds."""
        return {}

    def wakers(self) -> list[int]:
        """File descriptors that become readable when a task may have ended."""
        return []

    def needs_sync(self) -> list[int]:
        """The nodes that have a run directory of their own."""
        return []

    def push(self, run: RunDir, names: list[str]) -> None:
        """Copy these parts of the run directory to the nodes that need syncing."""
        return None

    def pull(self, run: RunDir, node: int, names: list[str]) -> None:
        """Copy these parts of the run directory from the node, if it needs syncing."""
        return None

    def vanished(self, task: Task) -> bool:
        """Whether the task ended because its node went away."""
        return False

    def start_error(self, task: Task) -> str:
        """Why a task that seemed to start did not."""
        return ""
