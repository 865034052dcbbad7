"""What every launcher provides. The base class is the `per-rank` launcher."""

import re
from collections.abc import Callable
from typing import NamedTuple, Protocol

from containerrun.errors import Findings
from containerrun.trainers.token_files import Shard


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


class File(NamedTuple):
    path: str
    size: int
    modified: float


class Checkpoint(NamedTuple):
    """`files` is everything that belongs to it, `path` included."""

    path: str
    step: int | None
    modified: float
    files: tuple[str, ...]


Glob = Callable[[str], list[File]]


class Inputs(Protocol):
    """What a launcher's checks may ask. Paths and patterns are as the rank sees them."""

    findings: Findings
    gpus_per_node: int
    build_words: list[str] | None
    files_are_ready: bool

    def host_path(self, path: str, what: str, may_be_in_image: bool = False) -> str | None: ...
    def shards(self, pattern: str, what: str) -> list[Shard]: ...
    def length_when_filled(self, path: str) -> int: ...


def step_in_name(path: str) -> int | None:
    name = path.rstrip("/").rpartition("/")[2]
    found = re.findall(r"(?i)(?:step|iter)[a-z]*[-_=]?(\d{1,18})", name) or re.findall(r"\d{1,18}", name)
    return int(found[-1]) if found else None


class Launcher:
    starts_ranks = True
    """One process a rank, with torchrun's variables; otherwise one process a node."""
    every_node = True
    finds_checkpoints = False
    stall_timeout = 0.0

    def rank_argv(self, words: list[str], launcher_args: list[str], topology: Topology, rank: str) -> list[str]:
        return words

    def node_argv(self, launcher_args: list[str], topology: Topology) -> list[str]:
        """A program that starts the node's ranks for us, less the worker's own words; or nothing."""
        return []

    def args_problem(self, launcher_args: list[str], nodes: int) -> str | None:
        return None

    def check(self, argv: list[str], inputs: Inputs) -> None:
        """Add what would go wrong with rank 0's final argv to the findings."""

    def build_problem(self, log: str, world_size: int) -> str | None:
        """Why a build that exited 0 must not be used."""
        return None

    def checkpoint_folder(self, argv: list[str]) -> str | None:
        return None

    def checkpoints(self, folder: str, world_size: int, glob: Glob) -> list[Checkpoint]:
        """The complete checkpoints in the folder, oldest first."""
        return []

    def foreign_checkpoint(self, path: str, world_size: int, glob: Glob) -> Checkpoint:
        """The checkpoint that `--from-checkpoint PATH` means."""
        return Checkpoint(path, step_in_name(path), 0.0, (path,))

    def selection_script(self, folder: str, checkpoint: Checkpoint) -> str:
        """Shell lines that make the trainer resume from this checkpoint and no other."""
        return ""


class PerNode(Launcher):
    starts_ranks = False


class Once(PerNode):
    every_node = False
