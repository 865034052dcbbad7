"""Checks of a plan against the files on this machine."""

import glob
import os
import re

from containerrun.config.placeholders import Late
from containerrun.config.schema import Data, Stage
from containerrun.errors import Findings
from containerrun.plan.bind import PER_PROCESS, Binding, Facts, known_values, stage_names
from containerrun.plan.data.shards import PINNED, SPLITS, Progress, Scan, scan
from containerrun.plan.model import Plan, launcher_of, trainer_of
from containerrun.plan.paths import is_within, parse_mount
from containerrun.plan.scripts import shell_texts
from containerrun.trainers.token_files import Shard

_START = r"(?:^|[;&|(]|\b(?:exec|then|do)\b)\s*(?:\w+=\S*\s+)*"
_RUN = r"(?:docker|podman)\s+(?:container\s+)?run\b"
_UNMARKED = re.compile(rf"(?m){_START}(?:sudo\s+(?:-\S+\s+)*\S*|\S*/){_RUN}|{_START}nvidia-docker\s+run\b")
_DETACHED = re.compile(rf"{_RUN}(?:\s+-\S+(?:\s+[^\s-]\S*)??)*?\s+(?:-[it]*d[it]*|--detach)\s[^;&|\n]*\s*\Z")


class StageInputs:
    """Answers the questions of a trainer's pre-flight checks."""

    def __init__(
        self, binding: Binding, example: Facts, scans: dict[str, Scan], findings: Findings, progress: Progress
    ):
        plan, stage = binding.plan, binding.stage
        self.findings, self._binding, self._example = findings, binding, example
        self._scans, self._progress = scans, progress
        gpus = stage.gpus if stage.gpus != "all" else stage.ranks_per_node
        self.gpus_per_node = gpus if isinstance(gpus, int) else len(gpus)
        # An earlier stage may make what a later one reads.
        self.files_are_ready = stage == plan.stages[0]
        self.folders_are_ready = self.files_are_ready and not (plan.config.hosts or stage.prelude.strip())
        self.image = stage.image if stage.runtime_kind.is_container else ""
        self.world_size = plan.world_size(stage)
        self.master_addr, self.skip_checks = plan.config.master_addr, stage.skip_checks
        self.build_words: list[str] | None = None
        if build := plan.config.build:
            scope = binding.scope()
            words = [f"PRECISION={scope.text(value, 'env')}" for key, value in stage.env.items() if key == "PRECISION"]
            self.build_words = (
                words + [scope.text(word, "build.command") for word in build.command] + build.shell.split()
            )

    def refuse(self, check: str, message: str) -> None:
        if check not in self.skip_checks:
            self.findings.add(f'{message} To let this through: skip_checks = ["{check}"]')

    def host_path(self, path: str, what: str, may_be_in_image: bool = False) -> str | None:
        view = self._binding.view
        if (found := view.outside(path)) or (may_be_in_image and path.startswith("/")):
            return found
        meant = view.meant(path)
        if view.outside(inside := view.inside(meant)):
            self.findings.add(f"{what}: the container sees {path} as {inside}. Write it relative to the workspace.")
            return None
        real = os.path.realpath(meant)
        folder = real if os.path.isdir(real) else os.path.dirname(real)
        # A link that points elsewhere needs its target mounted; a plain path needs itself.
        target = folder if not path.startswith("/") or is_within(path, view.workspace) else None
        target = target or (
            meant if os.path.isdir(real) else os.path.dirname(meant) if not os.path.islink(meant) else folder
        )
        mode = "" if what.endswith("-o") else ":ro"
        self.findings.add(f'{what}: the container cannot see {folder}. Add: mounts = ["{folder}:{target}{mode}"]')
        return None

    def shards(self, pattern: str, what: str) -> list[Shard]:
        config, scope = self._binding.plan.config, self._binding.scope()
        for split in SPLITS:
            if config.data and getattr(config.data, split) and pattern == scope.builtins[f"{split}_pattern"]():
                return self._scans[split].shards if split in self._scans else []
        if isinstance(pattern, Late) or PINNED in pattern or not self.files_are_ready:
            return []
        folder, name = os.path.split(pattern)
        if not glob.has_magic(folder) and (folder := self.host_path(folder or ".", what) or ""):
            pattern = os.path.join(glob.escape(folder), name)
        elif not folder:
            return []
        return scan(config.workspace, pattern, Data(), what, self.findings, self._progress).shards

    def length_when_filled(self, path: str) -> int:
        for name in ("run_dir", "sync_dir", "build_dir"):
            path = path.replace(f"${{{name}}}", self._binding.view.inside(getattr(self._example, name)))
        return len(os.fsencode(path))

    def check_visible(self, argv: list[str]) -> None:
        plan, view = self._binding.plan, self._binding.view
        if not view.mounts:
            return
        workspace = plan.config.workspace
        inputs = [(f"data.{split}", place) for split, found in self._scans.items() for place in found.places]
        inputs += [("requires", path) for path in plan.config.requires]
        inputs += [("--from-checkpoint", plan.from_checkpoint)]
        inputs += [("previous_checkpoint", plan.previous_checkpoint)] * plan.uses_previous_checkpoint
        inputs += [("--after", plan.after)] * plan.uses_after_checkpoint
        for what, path in inputs:
            if path and os.path.exists(path := os.path.normpath(os.path.join(workspace, path))):
                self.host_path(view.inside(path), what)
        for word in (word.partition("=")[2] if word.startswith("--") else word for word in argv[1:]):
            if not word or len(word) > 4096 or not os.path.exists(path := os.path.join(workspace, word)):
                continue
            if not word.startswith("/") and not word.startswith(".."):
                self.host_path(word, "command")
            elif not view.outside(word) and any(is_within(path, mine) for mine in (workspace, os.path.expanduser("~"))):
                self.findings.warn(f"command: no mount covers {word}, so the container will not see the host's copy.")


def _check_data_comes_first(binding: Binding, findings: Findings) -> None:
    plan, stage, data = binding.plan, binding.stage, binding.plan.config.data
    names = [other.name for other in plan.stages]
    if not data or data.after not in names or names.index(stage.name) > names.index(data.after):
        return
    # With every other late name given a value, what stays unfilled can only be the data's.
    started = Binding(plan, stage, Facts("id", "/run", "/build", "/sync", 1, "host", 1, "", 0))
    scope = started.scope(**dict.fromkeys([*PER_PROCESS, *stage_names(plan)], 0))
    for template in [*stage.command, *stage.launcher_args]:
        if isinstance(word := scope.fill(template, ""), Late):
            findings.add(
                f"{binding.key('command')}: {word} is known only after stage {data.after}. Use it in a later one."
            )


def _check_script(script: str | None, inputs: StageInputs) -> None:
    if script in ("", "torchrun", "accelerate"):
        inputs.findings.add("command: give the script or `-m module`. Flags for the launcher go in launcher_args.")
    elif script and inputs.files_are_ready and not script.startswith("-") and not isinstance(script, Late):
        path = inputs.host_path(script, "command", may_be_in_image=True)
        if path and not os.path.exists(path):
            inputs.findings.add(f"command: the script {path} does not exist. Paths are relative to the workspace.")


def _check_own_containers(binding: Binding, findings: Findings) -> None:
    """Refuses a `docker run` that would outlive the run or end it at once. A plain one is stopped with the run."""
    if binding.stage.runtime_kind.is_container or not binding.plan.rules.refuses_mistakes:
        return
    texts, key = shell_texts(binding), binding.key("shell" if binding.stage.shell else "command")
    keys = 'set image = "IMAGE", with the program as `command`, and `gpus`, `mounts` and `env` for the flags'
    if found := next(filter(None, map(_UNMARKED.search, texts)), None):
        line = found[0].strip(";&|( \t\n")
        findings.add(f"{key}: the container of `{line}` would outlive the run. Write plain `docker run`, or {keys}.")
    elif binding.stage.name == binding.plan.stages[-1].name and any(
        map(_DETACHED.search, texts[1 : 3 if len(texts[1].strip().splitlines()) == 1 else 2])
    ):
        findings.add(f"{key}: it ends with `docker run -d`, so the run would end as it began. Remove -d, or {keys}.")


def check_stage(
    plan: Plan, stage: Stage, example: Facts, scans: dict[str, Scan], findings: Findings, progress: Progress
) -> None:
    """Checks a stage's command and the files that it reads. `example` has paths as long as the real ones will be."""
    binding = Binding(plan, stage, Facts())
    scope = binding.scope(rank=0, local_rank=0, node_rank=0)
    filled = Findings()
    templates = [(f"params.{name}", value) for name, value in plan.config.params.items()]
    templates += [
        (binding.key(name), getattr(stage, name)) for name in ("command", "launcher_args", "resume_args", "env")
    ]
    templates += [(binding.key("checkpoint_glob"), stage.checkpoint_glob)]
    templates += [("build.command", plan.config.build.command if plan.config.build else [])]
    for key, template in templates:
        for part in template if isinstance(template, list) else [template]:
            with filled.collect():
                scope.fill(part, key)
    for problem in filled.problems:
        findings.add(problem)
    if filled.problems:
        return
    _check_data_comes_first(binding, findings)
    argv = binding.trainer_argv(scope, 0, 0)
    inputs = StageInputs(binding, example, scans, findings, progress)
    inputs.check_visible(argv)
    _check_script(launcher_of(stage).script(argv), inputs)
    trainer_of(stage).check(argv, inputs)
    _check_own_containers(binding, findings)


def check_steps(plan: Plan, findings: Findings) -> None:
    values = known_values(Binding(plan, None, Facts()).scope())
    if values.get("steps_per_epoch") == 0:
        findings.add(
            f"data.total_batch_size: it is {values['total_batch_size']}, but the shards hold only "
            f"{values['train_tokens']} tokens, so the run has zero steps. Add data, or lower it."
        )


def check_files(plan: Plan, findings: Findings) -> None:
    config = plan.config
    if not os.path.isdir(config.workspace):
        findings.add(f"workspace: {config.workspace} is not a folder. Create it, or point `workspace` at your code.")
        return
    for path in config.requires:
        if not os.path.exists(path) and not glob.glob(path):
            findings.add(f"requires: {path} does not exist. Create it, or remove it from `requires`.")
    if plan.from_checkpoint and not config.hosts and not os.path.exists(plan.from_checkpoint):
        findings.add(f"--from-checkpoint: {plan.from_checkpoint} does not exist. Check the path.")
    for stage in plan.stages:
        if stage.runtime_kind.builds_dockerfiles and stage.dockerfile and not os.path.isfile(stage.dockerfile):
            findings.add(f"dockerfile: {stage.dockerfile} is not a file. Paths are relative to the workspace.")
        if stage.runtime_kind.is_container and not (config.hosts or config.cluster):
            for source in (parse_mount(config.workspace, text).source for text in config.mounts):
                if not os.path.exists(source):
                    findings.add(f"mounts: {source} does not exist. Create it, or remove the mount.")
