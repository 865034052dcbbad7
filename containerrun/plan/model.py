"""The plan: everything that a run will do, frozen when it starts and stored as plan.json."""

import hashlib
import re
from collections.abc import Callable
from itertools import takewhile
from typing import Any, NamedTuple

from msgspec import Struct

from containerrun.config.schema import BUILD, Run, Stage
from containerrun.launchers.base import Launcher
from containerrun.trainers.base import Assumed, Trainer
from containerrun.trainers.registry import LAUNCHERS, TRAINERS

FORMAT = 3
"""Of the run directories that we write. record/formats.py reads the earlier ones."""
JSON_FORMAT = 1
"""Of what `status --json` and `plan --json` print."""


def digest(data: str | bytes, length: int = 16) -> str:
    return hashlib.sha256(data.encode(errors="surrogateescape") if isinstance(data, str) else data).hexdigest()[:length]


class Identity(NamedTuple):
    """A run's file, name and tag. One run of an identity is live at a time, and identities share nothing."""

    file: str
    name: str
    tag: str | None

    def __str__(self) -> str:
        return f"{self.name}:{self.tag}" if self.tag else self.name

    @property
    def key(self) -> str:
        return digest(f"{self.file}\0{self}")


class Rules(Struct, frozen=True, omit_defaults=True):
    """Behaviour that no key turns off. record/formats.py does, for stored runs that were started without it."""

    detects_placement: bool = True
    """`gpus` and `launcher` are worked out where they are not set, and a rank is kept to its cards."""
    keeps_to_its_code: bool = True
    """Paths into the workspace lead to the frozen copy, and a run without one stops at changed code."""
    pins_named_shards: bool = True
    words_as_typed: bool = True
    """Numbers keep their spelling, and a command's words mean what they do in a shell."""
    chooses_python: bool = True
    tries_entrypoint: bool = True
    refuses_mistakes: bool = True
    """Pre-flight refuses settings that reach no command, and containers that would outlive the run."""
    promotes_without_model: bool = True
    stores_no_secrets: bool = True


class Request(NamedTuple):
    """What the user asked of `up`, `plan`, `sweep` or `rerun`."""

    identity: Identity
    overrides: tuple[str, ...] = ()
    args: tuple[str, ...] = ()
    node_rank: int | None = None
    from_checkpoint: str = ""
    document: dict[str, Any] | None = None
    """runs.toml as it was when the command was typed. With None, the file is read."""
    allow_changes: bool = False
    new_code: bool = False
    from_stage: str = ""
    overwrite: bool = False
    resume: bool = False
    rerun_of: str = ""
    """The directory of the run whose plan, code and images a rerun takes."""
    after: str = ""
    """The directory of the run that must succeed first."""
    rules: Rules = Rules()
    migrate: Callable[[dict[str, Any]], dict[str, Any]] = dict
    """For going on with a run of an earlier format: gives its keys the meaning that they had then."""


class Plan(Struct, frozen=True, kw_only=True):
    """A run's frozen settings. Paths are absolute, each stage has all its keys, and there is always a stage."""

    format: int = FORMAT
    rules: Rules = Rules()
    uid: str
    file: str
    name: str
    tag: str | None = None
    overrides: list[str] = []
    args: list[str] = []
    node_rank: int | None = None
    config: Run
    table: dict[str, Any] = {}
    """The run's keys as they were typed, with its overrides, from which `rerun --set` starts."""
    pipeline: bool = False
    environment: dict[str, str] = {}
    """The variables that placeholders read."""
    given_secrets: dict[str, str] = {}
    """By name, the key that each secret came by: pass_env, env_file or notify."""
    train_tokens: int | None = None
    pinned_suffixes: dict[str, str] = {}
    """By split: what the pattern of pinned shards ends with, where their folder holds other files too."""
    previous_checkpoint: str = ""
    from_checkpoint: str = ""
    overwrite: bool = False
    """Whether it may save over checkpoints that are not its own."""
    values: dict[str, Any] = {}
    settings: dict[str, Any] = {}
    """The config by dotted key, as `--if-changed` and `--resume` compare it."""
    fingerprint: dict[str, str] = {}
    git_commit: str = ""
    rerun_of: str = ""
    after: str = ""
    """The directory of the run that must succeed first."""
    after_checkpoint: str | None = None
    """That run's, once it has. It is filled in from the events, and stored empty."""
    left_out_of_diff: dict[str, str] = {}
    """Changed files that git.diff lacks, and why."""
    assumed: dict[str, Assumed] = {}
    """By stage."""
    stage_checkpoints: dict[str, str] = {}
    """The last checkpoint of each finished stage. It is filled in from the events, and stored empty."""
    services: dict[str, tuple[str, int]] = {}
    """The same for the host and port of each service that has started."""

    @property
    def identity(self) -> Identity:
        return Identity(self.file, self.name, self.tag)

    @property
    def stages(self) -> list[Stage]:
        return self.config.stages

    @property
    def uses_previous_checkpoint(self) -> bool:
        return "previous_checkpoint" in repr(self.config).lower()

    @property
    def uses_after_checkpoint(self) -> bool:
        return bool(re.search(r"\$\{[^}]*\bafter\.checkpoint\b|\$\{?CR_AFTER_CHECKPOINT", repr(self.config)))

    @property
    def is_spread_by_hand(self) -> bool:
        """Whether it is one of several nodes, each of which the user starts with --node-rank."""
        return self.node_rank is not None and self.config.nodes > 1

    def stage(self, name: str) -> Stage:
        return self.build_stage if name == BUILD else next(stage for stage in self.stages if stage.name == name)

    def stage_or_main(self, name: str | None) -> Stage:
        return self.stage(name) if name else self.main_stage

    @property
    def build_stage(self) -> Stage:
        """The build as a stage: one process on the first node, with the main stage's image and environment."""
        main = self.main_stage
        kept = ("runtime", "image", "dockerfile", "gpus", "ranks_per_node", "env", "prelude", "grace")
        settings = {name: getattr(main, name) for name in kept}
        return Stage(name=BUILD, launcher="once", stall_timeout=0.0, fail_on_nan=False, **settings)

    @property
    def all_stages(self) -> list[Stage]:
        """The stages in order, after the build if there is one."""
        return [self.build_stage, *self.stages] if self.config.build else self.stages

    @property
    def is_remote(self) -> bool:
        """Whether it runs on other machines, whose files and programs may not be ours."""
        return bool(self.config.hosts)

    def same_hosts(self, other: Run) -> dict[str, list[str]]:
        """Returns the keys that keep `other` on this plan's hosts, with the rest of its machines as spares."""
        hosts = self.config.hosts
        return {"hosts": hosts, "spare_hosts": [host for host in other.spare_hosts + other.hosts if host not in hosts]}

    @property
    def is_batch_job(self) -> bool:
        """Whether a scheduler hands out its cards, and may hide the others."""
        return bool(self.config.cluster)

    @property
    def hosts(self) -> list[str]:
        """By node. Empty unless it is remote."""
        return self.config.hosts

    def node_name(self, node: int) -> str:
        return f"node {node} ({self.config.hosts[node]})" if self.config.hosts else f"node {node}"

    def assumed_for(self, stage: Stage) -> Assumed:
        return self.assumed.get(stage.name) or Assumed()

    @property
    def main_stage(self) -> Stage:
        return main_stage(self.stages)

    def world_size(self, stage: Stage) -> int:
        return len(self.span_of(stage)) * stage.ranks_per_node

    def span_of(self, stage: Stage) -> range:
        return span_of(self.stages, stage, self.config.nodes)

    def nodes_of(self, stage: Stage) -> list[int]:
        """The nodes on which this run starts the stage."""
        if stage.is_build:
            return self.nodes[:1]
        nodes = self.span_of(stage)[: None if launcher_of(stage).every_node else 1]
        return [node for node in nodes if self.node_rank in (None, node)]

    @property
    def nodes(self) -> list[int]:
        return list(range(self.config.nodes)) if self.node_rank is None else [self.node_rank]

    def ranks_of(self, stage: Stage, node: int | None = None) -> list[int]:
        """Returns a stage's global ranks. A stage with one process a node numbers them by node."""
        if stage.is_build:
            return [0]
        each = stage.ranks_per_node if launcher_of(stage).starts_ranks else 1
        first = self.span_of(stage).start
        nodes = [n - first for n in self.nodes_of(stage) if node in (None, n)]
        return [n * each + local for n in nodes for local in range(each)]


def span_of(stages: list[Stage], stage: Stage, nodes: int) -> range:
    """Returns the nodes that form a stage's job. Each service with a node of its own takes the last that is left."""
    if stage.on_checkpoint:
        return range(1)
    earlier = takewhile(lambda other: other.name != stage.name, () if stage.is_build else stages)
    left = max(1, nodes - sum(other.own_node for other in earlier))
    return range(left - 1 if stage.own_node else 0, left)


def launcher_of(stage: Stage) -> Launcher:
    return LAUNCHERS[stage.launcher]


def trainer_of(stage: Stage) -> Trainer:
    implied = "llmc" if stage.launcher == "llmc" else "generic"
    return TRAINERS[stage.trainer or implied]


def gives_stacks(stage: Stage) -> bool:
    """Whether its Python ranks are prepared to give their stacks."""
    return trainer_of(stage).name != "llmc" and not stage.is_build if stage.stacks is None else stage.stacks


def main_stage(stages: list[Stage]) -> Stage:
    """Returns the last stage that starts ranks, which gets ARGS and whose surroundings `shell` opens."""
    foreground = [stage for stage in stages if not stage.background] or stages
    return next((stage for stage in reversed(foreground) if launcher_of(stage).trains), foreground[-1])
