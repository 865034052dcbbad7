"""Makes a plan from runs.toml and a request, with every key read and checked against the others."""

import os
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from containerrun.config import kinds, sent
from containerrun.config.merge import Table, stage_list, stage_tables
from containerrun.config.placeholders import Scope
from containerrun.config.reader import Reader
from containerrun.config.schema import CLUSTERS, Run, Stage
from containerrun.errors import Error, Findings
from containerrun.plan import beside, consistency, placing
from containerrun.plan.as_in_shell import as_in_shell
from containerrun.plan.assume import with_assumptions
from containerrun.plan.bind import LATE_NAMES, address_names, from_data, late, step_arithmetic
from containerrun.plan.data.selection import SeenShard, Selection, check_only_new, select
from containerrun.plan.data.shards import SPLITS, Progress, Scan, read_data, tidy_pattern
from containerrun.plan.model import Plan, Request, main_stage, span_of, trainer_of
from containerrun.plan.paths import host_path, is_within
from containerrun.plan.remote_workspace import remote_mounts, remote_workspace
from containerrun.plan.secrets import check_places, lift

CountGpus = Callable[[Run], int]


def _counted(gpus: list[int | str] | int | str) -> int | str:
    return len(gpus) if isinstance(gpus, list) else gpus


class Draft:
    """Reads one run. Keys may use each other's values, so each is worked out when first needed.

    `count_gpus` says how many GPUs "all" means.
    """

    def __init__(self, request: Request, findings: Findings, count_gpus: CountGpus, progress: Progress) -> None:
        request, table, self._environment = lift(request, findings)
        self.request, self.findings = request, findings
        self._count_gpus, self._progress = count_gpus, progress
        identity = request.identity
        self._table = request.migrate(table)
        self._table.pop("sweep", None)  # it lists other runs, and is no setting of this one
        for what, name in (("the run's name", identity.name), ("--tag", identity.tag)):
            with findings.collect(f"{what}: "):
                name is None or kinds.name(name)
        self.selection: Selection | None = None
        self._tokens_were_read = False
        self._make_readers()

    def _make_readers(self) -> None:
        identity = self.request.identity
        params = self._table.get("params", {})
        builtins: dict[str, Any] = {}
        self.scope = Scope(params if isinstance(params, dict) else {}, builtins, self._environment)
        self._reader = Reader(Run, self._table, self.scope)
        self.__dict__.pop("_stage_readers", None)
        self.__dict__.pop("_shares", None)
        run = self._reader.lazy()
        of_stages = [f"stages.{table.get('name')}.checkpoint" for table in stage_list(self._table)]
        services = [table.get("name", "") for table in stage_list(self._table) if table.get("service")]
        of_stages += [name for service in services for name in address_names(service)]
        builtins |= {
            "name": identity.name,
            "tag": identity.tag or "",
            "workspace": lambda: self.workspace,
            "nodes": lambda: self._nodes,
            "world_size": self._world_size,
            "total_batch_size": from_data(run, "total_batch_size", "total_batch_size"),
            "epochs": from_data(run, "epochs", "epochs"),
            "train_tokens": from_data(run, "train", "train_tokens", lambda _: self._tokens_for_a_key()),
            **step_arithmetic(lambda: self.scope),
            **{f"{split}_pattern": from_data(run, split, f"{split}_pattern") for split in SPLITS},
            **{name: late(name) for name in (*LATE_NAMES, "previous_checkpoint", "after.checkpoint", *of_stages)},
        }

    @cached_property
    def _stage_readers(self) -> list[Reader[Stage]]:
        table = self._table
        with suppress(Error):  # the key that cannot be read is reported with the others
            if self.request.rules.detects_placement:
                stages = [reader.lazy() for reader in self._readers_of(table)]
                table = placing.with_launchers(table, stages, self._reader.lazy(), self.workspace, self._nodes)
        return self._readers_of(table)

    def _readers_of(self, run: Table) -> list[Reader[Stage]]:
        return [
            Reader(Stage, table, self.scope, f"stages.{table.get('name', n)}." if self._pipeline else "", run)
            for n, table in enumerate(stage_tables(run, self.scope), 1)
        ]

    def _tokens_for_a_key(self) -> int | str:
        self._tokens_were_read = True
        return self.train_tokens or late("train_tokens")

    @property
    def _pipeline(self) -> bool:
        return bool(stage_list(self._table))

    @cached_property
    def workspace(self) -> str:
        file = self.request.identity.file
        return host_path(os.path.dirname(file), sent.workspace_of(file, self._reader.workspace))

    @property
    def _nodes(self) -> int:
        return int(self._reader.nodes or len(self._reader.hosts) or 1)

    @cached_property
    def _all_gpus(self) -> int:
        return self._count_gpus(self._reader.lazy())

    def gpu_count(self, gpus: list[int | str] | int | str) -> int:
        if isinstance(gpus, str):
            return self._all_gpus if (own := self._reader.gpus) in (0, "all") else self.gpu_count(own)
        return gpus if isinstance(gpus, int) else len(gpus)

    @cached_property
    def _shares(self) -> dict[str, beside.Share]:
        stages = [reader.lazy() for reader in self._stage_readers]
        with suppress(Error):  # the key that cannot be read is reported with the others
            return beside.share_out(stages, stage_list(self._table), self._reader.gpus, self._nodes, self.gpu_count)
        return {}

    def _ranks(self, stage: Stage) -> int:
        return stage.ranks_per_node or self.gpu_count(self._shares.get(stage.name, stage).gpus) or 1

    def _world_size(self) -> int:
        main = main_stage([reader.lazy() for reader in self._stage_readers])
        placed = [Stage(name=name, own_node=share.own_node) for name, share in self._shares.items()]
        return len(span_of(placed, Stage(name=main.name), self._nodes)) * self._ranks(main)

    @cached_property
    def scans(self) -> dict[str, Scan]:
        """The run's shards; nothing where a stage has yet to make them."""
        data = self._reader.data
        if not data or data.after or not os.path.isdir(self.workspace):
            return {}
        return read_data(self.workspace, self._tidy(data.whole(self.findings)), self.findings, self._progress)

    @property
    def train_tokens(self) -> int | None:
        train = self.scans.get("train")
        return train.tokens if train and train.sound and train.shards else None

    def select_shards(self, plan: Plan, seen: list[SeenShard]) -> Plan:
        """Leave out of `scans` the training shards that are seen or must wait. Returns the plan for the rest."""
        check_only_new(plan, self.findings)
        self.selection = select(plan, self.scans, seen, self.findings)
        before, self.scans = self.train_tokens, self.selection.scans
        if not self._tokens_were_read or self.train_tokens in (before, None):
            return plan
        self._make_readers()  # a key such as `timeout` was worked out from all of the shards
        return replace(self.plan(), previous_checkpoint=plan.previous_checkpoint)

    def _tidy(self, data: Any) -> Any:
        return replace(data, **{split: tidy_pattern(self.workspace, getattr(data, split)) for split in SPLITS})

    def _path(self, path: str) -> str:
        return host_path(self.workspace, path) if path else ""

    @property
    def _in_pods(self) -> bool:
        return any(kind.makes_containers for name, kind in CLUSTERS.items() if name in self._table)

    def _for_pods(self, config: Run) -> Run:
        mount, files = config.workspace_mount, config.cluster_files
        hides_files = is_within(mount, files) or is_within(files, mount)
        return replace(config, gpus=_counted(config.gpus), workspace_mount=self.workspace if hides_files else mount)

    def _stage(self, reader: Reader[Stage]) -> Stage:
        stage = reader.whole(self.findings)
        stall = trainer_of(stage).stall_timeout or None if stage.stall_timeout is None else stage.stall_timeout
        if share := self._shares.get(stage.name):
            stage = replace(stage, **share._asdict())
        if self._in_pods:
            stage = replace(stage, runtime="pod", gpus=_counted(stage.gpus))
        return replace(
            stage,
            ranks_per_node=self._ranks(stage),
            image=self._path(stage.image) if stage.names_image_file else stage.image,
            dockerfile=self._path(stage.dockerfile),
            stall_timeout=0.0 if stage.service else stall,  # it waits for requests
        )

    def _run_root(self, config: Run) -> str:
        folder = remote_workspace(self.request.identity.file, config) or self.workspace
        root = host_path(folder, config.run_root or f"log_{self.request.identity.name}_runs")
        # A link out of the workspace would dangle in a container.
        real = os.path.realpath(root)
        escapes = is_within(root, self.workspace) and not is_within(real, os.path.realpath(self.workspace))
        return real if escapes else root

    def plan_for_hooks(self) -> Plan:
        """Returns as much of a plan as a hook needs, to tell someone that the run was refused."""
        config = self._reader.whole(Findings())
        config = replace(config, workspace=self.workspace, env_file=self._path(config.env_file), stages=[Stage()])
        return Plan(uid="", **self.request.identity._asdict(), config=config, environment=self._environment)

    def plan(self) -> Plan:
        """Returns the plan, before any data is counted. Raises if a key cannot be read: later checks would mislead."""
        request, findings = self.request, self.findings
        before = len(findings.problems)
        with findings.collect():
            config = self._reader.whole(findings)
            stages = [self._stage(reader) for reader in self._stage_readers]
            config = replace(
                config,
                workspace=self.workspace,
                workspace_mount=os.path.normpath(config.workspace_mount),
                run_root=self._run_root(config),
                env_file=self._path(config.env_file),
                requires=[self._path(path) for path in config.requires],
                nodes=self._nodes,
                gpus=config.gpus or beside.gpus_needed(stages, self.gpu_count),
                data=config.data and self._tidy(config.data),
                stages=stages,
            )
            config = self._for_pods(config) if self._in_pods else config
            config = replace(config, mounts=config.mounts + remote_mounts(request.identity.file, config))
            if request.rules.words_as_typed and len(findings.problems) == before:
                config = as_in_shell(config, stage_tables(self._table, self.scope), self._table, self.scope)
        if len(findings.problems) > before:
            findings.refuse()
        if self._pipeline and any("name" not in table for table in stage_list(self._table)):
            raise Error('stages: every stage needs a name, such as name = "train".')
        plan = Plan(
            rules=request.rules,
            uid=os.urandom(8).hex(),
            file=request.identity.file,
            name=request.identity.name,
            tag=request.identity.tag,
            overrides=list(request.overrides),
            args=list(request.args),
            node_rank=request.node_rank,
            from_checkpoint=request.from_checkpoint,
            overwrite=request.overwrite,
            after=request.after,
            config=config,
            table={key: value for key, value in self._table.items() if key != "extends"},
            pipeline=self._pipeline,
            environment=self._environment,
        )
        plan = with_assumptions(plan, self.gpu_count)
        check_places(config)
        consistency.check(plan, findings, self.gpu_count)
        return plan


def quick_draft(request: Request, findings: Findings) -> Draft:
    """Read a run without asking any machine or showing progress. `gpus = "all"` counts as one."""
    return Draft(request, findings, lambda _: 1, lambda _: None)
