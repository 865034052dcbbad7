"""Defines what we ask of a trainer. The base class is the generic trainer, for a run that names none."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from msgspec import Struct

from containerrun.errors import Findings
from containerrun.logs.lines import LineReader
from containerrun.trainers.files import File, Files
from containerrun.trainers.token_files import Shard
from containerrun.trainers.wholeness import is_whole, last_saved


class Command(NamedTuple):
    """Describes what a stage starts, as far as it is known when planning."""

    words: list[str]
    """`command` and ARGS, filled in but for late names such as `${run_dir}`. For a `shell` stage, only ARGS."""
    shell: str
    source: str
    """The text of the script or module that it runs; empty if that is not on this machine."""
    workspace: str
    """On the host."""
    env: dict[str, str]
    launcher: str
    nodes: int
    ranks_per_node: int
    gpus_per_node: int
    from_checkpoint: str = ""
    stage: str = ""
    """Its name, in a pipeline."""


class Assumed(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Holds a trainer's defaults for what the user's keys do not set. They are frozen in the plan.

    The values are templates, as in runs.toml, and paths are as the rank sees them.
    """

    args: list[str] = []
    """Words for every attempt. They follow `command`, and come before `resume_args` and ARGS."""
    resume_args: list[str] = []
    env: dict[str, str] = {}
    checkpoint_folder: str = ""
    """For a command that does not itself say where it saves."""
    notes: list[str] = []
    resumes: bool = True
    """False for a command that cannot resume, though others of its trainer can."""
    reads_checkpoint_variable: bool = False
    """Whether the script names $CR_CHECKPOINT."""
    gpu_id_format: str = ""
    """Only in a run that was started while UUIDs were the default."""
    likely_trainer: str = ""
    """With no `trainer` key, the one that the script seems to use. Only the ranks can show that it does."""


class Checkpoint(NamedTuple):
    path: str
    step: int | None
    """Only a step that is certain."""
    modified: float
    files: tuple[str, ...]
    """All that belongs to it, with any file that marks it as complete last."""
    proven: bool = False
    """Whether it is known to be whole, and not merely not known to be torn."""


class Setup(NamedTuple):
    """Holds what a trainer needs to know of a stage in order to find and choose its checkpoints."""

    argv: list[str]
    """Rank 0's, when it does not resume."""
    world_size: int
    folder: str | None
    """The host path of `checkpoint_folder`."""
    files: Files
    host_path: Callable[[str], str | None]
    """For a path as the rank sees it; None if no mount covers it."""
    skip_checks: tuple[str, ...] = ()
    python_folder: str = ""
    """The host path of the folder that the hooks are put in."""


class Inputs(Protocol):
    """Answers a trainer's pre-flight checks. Paths and patterns are as the rank sees them."""

    findings: Findings
    gpus_per_node: int
    world_size: int
    build_words: list[str] | None
    files_are_ready: bool
    folders_are_ready: bool
    """Whether what this machine lacks now is also missing when the ranks start: no prelude, and no other hosts."""
    image: str
    master_addr: str
    """The key, which is resolved to an address if the trainer needs one."""
    skip_checks: list[str]

    def refuse(self, check: str, message: str) -> None:
        """Refuse the run, unless `skip_checks` names the check. Only for what is sure to fail or be misread."""

    def host_path(self, path: str, what: str, may_be_in_image: bool = False) -> str | None: ...
    def shards(self, pattern: str, what: str) -> list[Shard]: ...
    def length_when_filled(self, path: str) -> int: ...


class Trainer:
    name = "generic"
    finds_checkpoints = False
    """Whether it finds and resumes from checkpoints with no other key."""
    picks_free_names = False
    """Whether it leaves alone the checkpoints that it finds in its folder."""
    another_folder = ""
    """How to have it save elsewhere, where that is not simply a path."""
    resume_flag = ""
    """For a trainer that the hook gives its checkpoint, the flag that does so where the hook does not run."""
    stall_timeout = 0.0
    check_names: tuple[str, ...] = ()
    """What `skip_checks` may name."""
    line_reader: type[LineReader] = LineReader

    def recognises(self, command: Command) -> bool:
        """Whether `plan` should suggest this trainer."""
        return False

    def assume(self, command: Command) -> Assumed:
        return Assumed()

    def check(self, argv: list[str], inputs: Inputs) -> None:
        """Add what would go wrong with rank 0's final argv to the findings."""

    def least_shard_tokens(self, argv: list[str]) -> int:
        """Returns the fewest tokens that a shard must have for the program to use it."""
        return 0

    def needs_master_ipv4(self, argv: list[str]) -> bool:
        """Whether the program takes node 0 only as an IPv4 address, and not by name."""
        return False

    def build_problem(self, log: str, world_size: int) -> str | None:
        """Returns why a build that exited 0 must not be used, or None."""
        return None

    def checkpoint_folder(self, argv: list[str]) -> str | None:
        """Returns the folder that this argv saves to, as the rank sees it. With None, the assumed folder is used."""
        return None

    def candidates(self, setup: Setup) -> list[File]:
        """Lists the files that may be checkpoints, by the paths to resume from. `checkpoint_glob` replaces this."""
        return []

    def inspect(self, file: File, setup: Setup) -> Checkpoint | None:
        """Returns the file as a checkpoint, or None if it is incomplete. A proven one is cached by size and time."""
        if (whole := is_whole(file, setup.files)) is False:
            return None
        return Checkpoint(file.path, None, last_saved(file, setup.files), (file.path,), bool(whole))

    def given_checkpoint(self, path: str, setup: Setup) -> Checkpoint:
        """Returns the checkpoint that `--from-checkpoint PATH` means. Raises Error if the run cannot use it."""
        return Checkpoint(path, None, 0.0, (path,))

    def refusal(self, checkpoint: Checkpoint, setup: Setup) -> str | None:
        """Returns why the program is sure to reject this whole checkpoint, or None if it is worth trying."""
        return None

    def has_whole_state(self, checkpoint: Checkpoint, setup: Setup) -> bool:
        """Whether it is one of this trainer's, with the optimizer's state. No other is passed on unasked."""
        return False

    def selection_script(self, checkpoint: Checkpoint, setup: Setup) -> str:
        """Returns shell lines, run on each node before a resume, that make the program take this checkpoint."""
        return ""

    def selection_words(self, checkpoint: Checkpoint, setup: Setup) -> dict[int, list[str]]:
        """Returns, by rank, the last words of the command line that `selection_script` needs."""
        return {}

    def after_checkpoint_script(self, checkpoint: Checkpoint, setup: Setup) -> str:
        """Returns shell lines to run after each new checkpoint, such as to copy one that will be overwritten."""
        return ""
