"""Builds each process's argv and environment from a plan and the facts of its start, for `plan` and `up` alike."""

import glob
import json
import os
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from containerrun.config.placeholders import Late, Pattern, Scope, as_number, as_text
from containerrun.config.schema import Run, Stage
from containerrun.config.words import exec_line
from containerrun.errors import Error
from containerrun.launchers.base import Topology
from containerrun.plan.data.shards import PINNED, SPLITS, is_pinned, pinned_pattern
from containerrun.plan.model import Plan, launcher_of
from containerrun.plan.paths import CODE, Mount, View, frozen_view, in_the_copy, is_within, parse_mount
from containerrun.trainers.in_rank.pinned import PINNED_VARIABLE

_HANDLES_FILES = re.compile(r"\b(rm|mv|cp|ln|rsync|tar|chmod|touch)\s")
BASH = ["bash", "-eo", "pipefail", "-c"]
PER_PROCESS = ("rank", "local_rank", "node_rank")


def late(name: str) -> Late:
    return Late(f"${{{name}}}")


class Facts(NamedTuple):
    """What is known only once a run has started. Paths are host paths; the defaults are what `plan` shows."""

    run_id: str = late("run_id")
    run_dir: str = late("run_dir")
    build_dir: str = late("build_dir")
    sync_dir: str = late("sync_dir")
    attempt: int | str = late("attempt")
    master_addr: str = late("master_addr")
    master_port: int | str = late("master_port")
    checkpoint: str = late("checkpoint")
    checkpoint_step: int | str = late("checkpoint_step")


LATE_NAMES = (*Facts._fields, *PER_PROCESS)


class Process(NamedTuple):
    rank: int
    argv: list[str]
    env: dict[str, str]


def view_of(config: Run, stage: Stage | None) -> View:
    """Returns the file system as the stage's ranks see it or, with no stage, as the host does."""
    if not (stage and stage.runtime_kind.is_container):
        return View(config.workspace)
    mounts = [Mount(config.workspace, config.workspace_mount)]
    if not is_within(os.path.realpath(config.run_root), os.path.realpath(config.workspace)):
        mounts.append(Mount(config.run_root, config.run_root))
    taken = {mount.target for mount in mounts}
    extra = [parse_mount(config.workspace, text) for text in config.mounts]
    extra += [Mount(files, files)] if (files := config.cluster_files) else []
    return View(config.workspace, mounts + [mount for mount in extra if mount.target not in taken])


def step_arithmetic(scope: Callable[[], Scope]) -> dict[str, Callable[[], Any]]:
    """Defines `steps_per_epoch` and `max_steps`. They read the scope, so a param may override one of their parts."""

    def derived(name: str, left: str, right: str, operation: Callable[[int, int], int]) -> Any:
        a, b = as_number(scope()[left]), as_number(scope()[right])
        if isinstance(a, Late) or isinstance(b, Late):
            return late(name)
        try:
            return operation(int(a), int(b))
        except (ArithmeticError, TypeError, ValueError):
            raise Error(f"{name} cannot be worked out from {left} = {a!r} and {right} = {b!r}.") from None

    return {
        "steps_per_epoch": lambda: derived("steps_per_epoch", "train_tokens", "total_batch_size", int.__floordiv__),
        "max_steps": lambda: derived("max_steps", "steps_per_epoch", "epochs", int.__mul__),
    }


def from_data(config: Run, key: str, name: str, value: Callable[[Any], Any] = lambda found: found) -> Callable[[], Any]:
    """Defines a built-in name that has a value only if [data] has the key."""

    def get() -> Any:
        if not (config.data and (found := getattr(config.data, key))):
            raise Error(f"{name} needs data.{key}. Set it under [runs.NAME.data].")
        return value(found)

    return get


class Binding:
    """Fills in a stage's placeholders, paths and variables with the given facts. With no stage, it is for the host."""

    def __init__(self, plan: Plan, stage: Stage | None, facts: Facts) -> None:
        config = plan.config
        self.plan, self.stage = plan, stage or plan.main_stage
        self.view = view_of(config, stage)
        self.selection_words: dict[int, list[str]] = {}
        # Until there is a run directory, the workspace stands in for its copy. Hooks run in the workspace.
        self.is_frozen = config.snapshot and stage is not None and not isinstance(facts.run_dir, Late)
        if self.is_frozen:
            code = os.path.join(facts.run_dir, CODE)
            self.view = frozen_view(self.view, code, config, is_contained=plan.rules.keeps_to_its_code)
        self.facts = facts._replace(
            master_addr=config.master_addr or facts.master_addr, master_port=config.master_port or facts.master_port
        )

    def _path(self, path: str) -> str:
        return path if isinstance(path, Late) or not path else self.view.inside(path)

    def _pattern(self, split: str, pattern: str) -> str:
        assert self.plan.config.data
        if is_pinned(self.plan.config.data):
            links = f"{PINNED}/{split}/{pinned_pattern(pattern, self.plan.pinned_suffixes.get(split, ''))}"
            if isinstance(self.facts.run_dir, Late):
                return Late(f"{self.facts.run_dir}/{links}")
            folder = self._path(self.facts.run_dir).removeprefix(self.view.workspace + "/")
            return f"{glob.escape(folder)}/{links}"
        if pattern.startswith(("/", "../")):
            return self.view.inside(os.path.normpath(os.path.join(self.plan.config.workspace, pattern)))
        return pattern

    def _patterns_to_pin(self) -> dict[str, str]:
        """Returns [data]'s patterns by split, for a main stage that may find its shards without `${train_pattern}`."""
        data, is_main = self.plan.config.data, self.stage.name == self.plan.main_stage.name
        if not (data and is_pinned(data) and is_main and self.plan.rules.pins_named_shards):
            return {}
        has_started = not isinstance(self.facts.run_dir, Late)
        return {split: pattern for split in SPLITS if has_started and (pattern := getattr(data, split))}

    def pinning_variables(self) -> dict[str, str]:
        places = []
        for pattern in self._patterns_to_pin().values():
            top = os.path.dirname(re.split(r"[*?[]", pattern)[0])
            seen_as = self.view.inside(top) if top.startswith("/") else os.path.join(self.view.workspace, top)
            places.append([seen_as, pattern[len(top) :].lstrip("/")])
        return {PINNED_VARIABLE: json.dumps([f"{self._path(self.facts.run_dir)}/{PINNED}", *places])} if places else {}

    def _with_pinned_shards(self, text: str) -> str:
        """Points a typed-out pattern of [data] at the run's pinned shards, except in a command that moves files."""
        for split, pattern in self._patterns_to_pin().items():
            links = self._pattern(split, pattern)
            # It takes the place of text that is quoted in some way, so it must need no more quoting than that.
            if glob.has_magic(pattern) and re.fullmatch(r"[\w./@%+=-]*", os.path.dirname(links)):
                typed = re.compile(rf"""(?<![^\s"'=(,])(\./)?{re.escape(pattern)}(?![^\s"';&|),])""")
                new, lines = links.replace("\\", r"\\"), text.split("\n")
                text = "\n".join(line if _HANDLES_FILES.search(line) else typed.sub(new, line) for line in lines)
        return text

    def _pinned_word(self, word: str) -> str:
        if (text := self._with_pinned_shards(word)) == word:
            return word
        if not isinstance(word, Pattern):
            return text
        pattern = Pattern(text)
        pattern.shell = text if re.fullmatch(r"[\w./@%+=*?\[\]-]*", text) else word.shell
        return pattern

    def _stage_checkpoints(self) -> dict[str, str]:
        known = self.plan.stage_checkpoints
        names = {stage.name: f"stages.{stage.name}.checkpoint" for stage in self.plan.stages if self.plan.pipeline}
        return {name: self._path(known[stage]) if stage in known else late(name) for stage, name in names.items()}

    def _addresses(self) -> dict[str, str | int]:
        found: dict[str, str | int] = {}
        for stage in (stage for stage in self.plan.stages if stage.service):
            names = address_names(stage.name)
            found |= zip(names, self.plan.services.get(stage.name) or map(late, names), strict=True)
        return found

    def scope(self, **overrides: Any) -> Scope:
        plan, config, after = self.plan, self.plan.config, self.plan.after_checkpoint
        tokens = late("train_tokens") if plan.train_tokens is None else plan.train_tokens
        builtins: dict[str, Any] = {
            "name": plan.name,
            "tag": plan.tag or "",
            "workspace": self.view.workspace,
            "nodes": len(plan.span_of(self.stage)),
            "world_size": plan.world_size(self.stage),
            "total_batch_size": from_data(config, "total_batch_size", "total_batch_size"),
            "epochs": from_data(config, "epochs", "epochs"),
            "train_tokens": from_data(config, "train", "train_tokens", lambda _: tokens),
            **step_arithmetic(lambda: scope),
            "train_pattern": from_data(config, SPLITS[0], "train_pattern", lambda p: self._pattern(SPLITS[0], p)),
            "val_pattern": from_data(config, SPLITS[1], "val_pattern", lambda p: self._pattern(SPLITS[1], p)),
            "previous_checkpoint": self._path(plan.previous_checkpoint),
            "after.checkpoint": late("after.checkpoint") if after is None else self._path(after),
            **self.facts._asdict(),
            **{
                name: self._path(getattr(self.facts, name))
                for name in ("run_dir", "build_dir", "sync_dir", "checkpoint")
            },
            **{name: late(name) for name in PER_PROCESS},
            **self._stage_checkpoints(),
            **self._addresses(),
            **overrides,
        }
        scope: Scope = Scope(config.params, builtins, plan.environment)
        return scope

    def key(self, name: str) -> str:
        return f"stages.{self.stage.name}.{name}" if self.plan.pipeline else name

    def words(self, scope: Scope, name: str) -> list[str]:
        return scope.words(getattr(self.stage, name), self.key(name))

    def topology(self, node: int) -> Topology:
        facts = self.facts
        port = facts.master_port if isinstance(facts.master_port, str) else str(facts.master_port)
        resuming = bool(facts.checkpoint) and not isinstance(facts.checkpoint, Late)
        span, ranks, sync_dir = self.plan.span_of(self.stage), self.stage.ranks_per_node, self._path(facts.sync_dir)
        return Topology(len(span), node - span.start, ranks, facts.master_addr, port, sync_dir, resuming)

    def environment(self, scope: Scope, node: int) -> dict[str, str]:
        """Returns what every process on the node gets: the values as CR_ variables, the topology, and `env`."""
        topology = self.topology(node)
        env = {variable_name(name): as_text(value) for name, value in known_values(scope).items()}
        env |= {"NODE_RANK": str(topology.node_rank), "NNODES": str(topology.nodes)}
        env |= {"MASTER_ADDR": topology.master_addr, "MASTER_PORT": topology.master_port}
        own = self.plan.assumed_for(self.stage).env | self.stage.env
        return env | {name: scope.text(value, self.key(f"env.{name}")) for name, value in own.items()}

    def _in_the_copy(self, words: list[str]) -> list[str]:
        if not (self.is_frozen and self.plan.rules.keeps_to_its_code):
            return words
        code = os.path.join(self.facts.run_dir, CODE)
        places = self.plan.config.workspace, code, self.view.workspace
        return [word if isinstance(word, Pattern) else in_the_copy(word, *places) for word in words]

    def with_prelude(self, argv: list[str]) -> list[str]:
        if not self.stage.prelude.strip():
            return argv
        if argv[: len(BASH)] == BASH:
            return [*BASH, f"{self.stage.prelude}\n{argv[len(BASH)]}", *argv[len(BASH) + 1 :]]
        return [*BASH, f"{self.stage.prelude}\n{exec_line(argv)}", self.stage.name, *argv]

    def trainer_argv(self, scope: Scope, node: int, rank: int) -> list[str]:
        """Returns a rank's command line, without the prelude."""
        stage, topology = self.stage, self.topology(node)
        extra = list(self.plan.args) if stage.name == self.plan.main_stage.name else []
        assumed = self.plan.assumed_for(stage)
        own = self.words(scope, "resume_args")
        # The trainer's come last, or `-- --init_from=gpt2` would undo every retry.
        theirs = [] if own else [scope.text(word, "trainer") for word in assumed.resume_args]
        extra = own + extra + theirs if topology.resuming else extra
        extra = [scope.text(word, "trainer") for word in assumed.args] + extra + self.selection_words.get(rank, [])
        if stage.shell:
            return [*BASH, self._with_pinned_shards(stage.shell), stage.name, *map(self._pinned_word, extra)]
        words = list(map(self._pinned_word, self.words(scope, "command") + extra))
        return launcher_of(stage).rank_argv(words, self.words(scope, "launcher_args"), topology, str(rank))

    def launcher(self, node: int) -> Process | None:
        """Returns the node's torchrun or accelerate process, if any. The supervisor adds the worker's words."""
        scope = self.scope(node_rank=node)
        argv = launcher_of(self.stage).node_argv(self.words(scope, "launcher_args"), self.topology(node))
        if not argv:
            return None
        env = {name: value for name, value in self.environment(scope, node).items() if not isinstance(value, Late)}
        return Process(-1, self._in_the_copy(self.with_prelude(argv)), env)

    def torchrun_variables(self, node: int) -> dict[str, str]:
        """Returns the ranks' variables, if we start them in the place of the node's launcher."""
        if self.plan.is_spread_by_hand:
            return {}  # torchrun holds the ranks back until the last node has been started
        words = self.words(self.scope(node_rank=node), "launcher_args")
        return launcher_of(self.stage).torchrun_variables(words, self.topology(node))

    def processes(self, node: int) -> list[Process]:
        topology, launched = self.topology(node), self.launcher(node) is not None
        processes = []
        for local, rank in enumerate(self.plan.ranks_of(self.stage, node)):
            scope = self.scope(rank=rank, local_rank=local, node_rank=node)
            argv, env = self.trainer_argv(scope, node, rank), self.environment(scope, node)
            if launched:
                # The launcher has the last word on the rendezvous, and has run the prelude.
                env = {name: value for name, value in env.items() if name not in ("MASTER_ADDR", "MASTER_PORT")}
                env = {name: value for name, value in env.items() if name.startswith("CR_") or self._per_rank(name)}
            elif launcher_of(self.stage).starts_ranks:
                places = {"RANK": rank, "LOCAL_RANK": local, "GROUP_RANK": topology.node_rank}
                places |= {"WORLD_SIZE": topology.world_size, "LOCAL_WORLD_SIZE": topology.ranks_per_node}
                env = {name: str(value) for name, value in places.items()} | env
            processes.append(Process(rank, self._in_the_copy(argv if launched else self.with_prelude(argv)), env))
        return processes

    def _per_rank(self, variable: str) -> bool:
        return "${" in (self.plan.assumed_for(self.stage).env | self.stage.env).get(variable, "")


def address_names(service: str) -> list[str]:
    return [f"stages.{service}.host", f"stages.{service}.port"]


def stage_names(plan: Plan) -> list[str]:
    """Lists the placeholders that other stages give a value."""
    addresses = [name for stage in plan.stages if stage.service for name in address_names(stage.name)]
    return [f"stages.{stage.name}.checkpoint" for stage in plan.stages] + addresses


def variable_name(name: str) -> str:
    return "CR_" + re.sub(r"[^A-Z0-9]", "_", name.upper())


def known_values(scope: Scope, keep_late: bool = False) -> dict[str, Any]:
    """Returns every name that has a value. The built-ins of [data] have none in a run without it."""
    values = {}
    for name in scope.names():
        try:
            value = scope[name]
        except Error:
            if name in scope.params:
                raise
            continue
        if keep_late or not isinstance(value, Late):
            values[name] = value
    return values
