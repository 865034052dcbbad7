"""What every launcher provides. The base class is the `per-rank` launcher."""

from typing import NamedTuple


class Topology(NamedTuple):
    """One node's place in a stage. `sync_dir` is empty where the nodes share no file system."""

    nodes: int
    node_rank: int
    ranks_per_node: int
    master_addr: str
    master_port: str
    sync_dir: str
    resuming: bool

    @property
    def world_size(self) -> int:
        return self.nodes * self.ranks_per_node


class Launcher:
    starts_ranks = True
    """One process a rank, with torchrun's variables; otherwise one process a node."""
    every_node = True
    trains = True
    """Whether it has ranks, ours or its own, and so is no chore of a pipeline."""

    def rank_argv(self, words: list[str], launcher_args: list[str], topology: Topology, rank: str) -> list[str]:
        return words

    def node_argv(self, launcher_args: list[str], topology: Topology) -> list[str]:
        """Returns the command that starts the node's ranks for us, if any, without the worker's words."""
        return []

    def torchrun_variables(self, launcher_args: list[str], topology: Topology) -> dict[str, str]:
        """Returns what torchrun would give all the node's ranks. Empty unless we can start them in its place."""
        return {}

    def args_problem(self, launcher_args: list[str], nodes: int) -> str | None:
        return None

    def script(self, argv: list[str]) -> str | None:
        """The Python script in a rank's argv, where the launcher requires one."""
        return None


class Own(Launcher):
    """The command starts the node's ranks itself."""

    starts_ranks = False


class PerNode(Own):
    trains = False


class Once(PerNode):
    every_node = False
