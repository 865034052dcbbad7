"""Finds the checkpoints that a stage's settings point at, whoever wrote them."""

import fnmatch
import glob
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from types import MappingProxyType
from typing import BinaryIO

from containerrun.checkpoints.reported import ReportedSaves, seen_saves, unreported_checkpoints
from containerrun.checkpoints.step_names import StepNames
from containerrun.config.schema import Stage
from containerrun.plan.beside import evaluations_of
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.model import Plan, trainer_of
from containerrun.plan.paths import behind_links
from containerrun.record.layout import RunDir
from containerrun.trainers.base import Checkpoint, Setup
from containerrun.trainers.files import File, Files, LocalFiles, inside, local_files
from containerrun.trainers.observed import HOOKED, Observed, observed
from containerrun.trainers.registry import TRAINERS


class NodeFiles:
    """Shows the files of several nodes as one. Where they differ, the first node's count."""

    def __init__(self, by_host: Mapping[str, Files]) -> None:
        self.by_host = by_host

    def glob(self, pattern: str) -> list[File]:
        found = (file for files in reversed(list(self.by_host.values())) for file in files.glob(pattern))
        return list({file.path: file for file in found}.values())

    def open(self, path: str) -> BinaryIO:
        *others, last = self.by_host.values()
        return next((files for files in others if files.glob(glob.escape(path))), last).open(path)


def setup_of(plan: Plan, stage: Stage, facts: Facts, files: Files) -> Setup:
    binding = Binding(plan, stage, facts)
    scope = binding.scope(rank=0, local_rank=0, node_rank=0)
    argv = binding.trainer_argv(scope, 0, 0)
    assumed = scope.text(plan.assumed_for(stage).checkpoint_folder, "trainer")
    folder = trainer_of(stage).checkpoint_folder(argv) or assumed
    on_host = binding.view.outside(folder) if folder else None
    return Setup(
        argv,
        plan.world_size(stage),
        on_host,
        files,
        binding.view.outside,
        tuple(stage.skip_checks),
        str(RunDir(facts.run_dir).python / stage.name),
    )


class Listing:
    def __init__(self, plan: Plan, stage: Stage, facts: Facts, by_host: Mapping[str, Files] | None = None) -> None:
        self._stage, self.trainer = stage, trainer_of(stage)
        self.files = NodeFiles(by_host or {"": LocalFiles()})
        self.setup = setup_of(plan, stage, facts, self.files)
        workspace = glob.escape(str(RunDir(facts.run_dir).code) if plan.config.snapshot else plan.config.workspace)
        scope = Binding(plan, None, facts).scope(run_dir=glob.escape(facts.run_dir), workspace=workspace)
        pattern = scope.text(stage.checkpoint_glob, "checkpoint_glob")
        self.pattern = pattern and os.path.join(workspace, os.path.expanduser(pattern)).rstrip("/")
        fixed = re.sub(r"\[(.)\]", r"\1", os.path.dirname(re.split(r"(?<!\[)[*?]|\[(?!.\])", self.pattern)[0]))
        if fixed and plan.config.snapshot:
            shared = behind_links(fixed, str(RunDir(facts.run_dir).code), plan.config.workspace)
            self.pattern, fixed = self.pattern.replace(glob.escape(fixed), glob.escape(shared), 1), shared
        self.folder = fixed or self.setup.folder or ""
        """All of them are below it. Empty for a stage that has none."""
        self.series: dict[str, str] = {}
        """By path, as of the last look."""
        self.left_out: set[str] = set()
        """The paths that are not to be looked at."""
        self._proven: dict[File, Checkpoint] = {}
        self._run, self._is_evaluated = RunDir(facts.run_dir), bool(evaluations_of(plan.stages, stage))
        self._run.plan = plan
        self._reported = ReportedSaves(self._run, stage.name, self.setup)
        self._likely_trainer = plan.assumed_for(stage).likely_trainer
        self._may_change_hosts = plan.is_remote and bool(plan.config.spare_hosts)

    def _inspect(self, file: File) -> Checkpoint | None:
        if file in self._proven:
            return self._proven[file]
        required = self._stage.checkpoint_requires if file.is_folder else []
        if not all(self._in(file, pattern) for pattern in required):
            return None
        found = self.trainer.inspect(file, self.setup)
        if found and found.proven and not file.is_folder and len(found.files) == 1:
            self._proven[file] = found
        if found and file.is_folder and not (found.proven or required or self._in(file, "*")):
            return None
        return found._replace(proven=True) if found and required else found

    def _in(self, folder: File, pattern: str) -> dict[str, File]:
        return inside(self.files, folder.path, pattern)

    def candidates(self) -> list[File]:
        folder, name = os.path.split(self.pattern)
        is_one_folder = folder == glob.escape(self.folder) and name != "**"
        if self.left_out and is_one_folder and not any(self.files.by_host):
            with suppress(OSError):  # `glob` would take ten times as long over the names that are left out
                paths = {f"{self.folder}/{n}" for n in os.listdir(self.folder) if n[0] != "." or name[0] == "."}
                return local_files(fnmatch.filter(sorted(paths - self.left_out), self.pattern))
        found = self.files.glob(self.pattern) if self.pattern else self.trainer.candidates(self.setup)
        return [file for file in found if file.path not in self.left_out]

    def _last_of(self, seen: Mapping[str, float]) -> list[File]:
        return self.files.glob(glob.escape(max(seen, key=seen.__getitem__))) if seen else []

    def observed(self, seen: Mapping[str, float]) -> Observed | None:
        """Tells which trainer the ranks use. A spare host lacks their list, so there the last checkpoint tells."""
        if (used := observed(self.setup)) or not self._may_change_hosts:
            return used
        last = [Checkpoint(file.path, None, file.modified, ()) for file in self._last_of(seen)]
        names = (name for name in HOOKED for found in last if TRAINERS[name].has_whole_state(found, self.setup))
        return next((Observed(name, is_repeated=False) for name in names), None)

    def whole(self, seen: Mapping[str, float] = MappingProxyType({}), *, is_live: bool = False) -> list[Checkpoint]:
        """Lists the checkpoints that are not known to be torn.

        `seen` has the times of earlier ones, which show a series even when only its last is kept.
        """
        if not (self.pattern or self.trainer.finds_checkpoints) and (used := self.observed(seen)):
            self.trainer = TRAINERS[used.trainer]
        if self.pattern or self.trainer.finds_checkpoints:
            candidates = self.candidates()
        elif (reported := self._reported.whole()) or not self._is_evaluated:
            return reported
        else:  # an `on_checkpoint` stage says that there are some
            begun = [save.path for save in seen_saves(self._run, self._stage, self.files)]
            candidates = [file for path in unreported_checkpoints(begun) for file in self.files.glob(glob.escape(path))]
        if self._may_change_hosts and self.trainer.name in HOOKED:
            candidates += self._last_of(seen)
        self._proven = {file: self._proven[file] for file in candidates if file in self._proven}
        found = list(
            {checkpoint.path: checkpoint for checkpoint in map(self._inspect, candidates) if checkpoint}.values()
        )
        written = {checkpoint.path: checkpoint.modified for checkpoint in found}
        written |= {path: seen[path] for path in seen.keys() - self.left_out}
        if is_live:  # a new time is then a new writing
            written |= {checkpoint.path: checkpoint.modified for checkpoint in found}
        below = {path: path.removeprefix(self.folder) for path in written}
        names = StepNames(below.values(), {below[path]: time for path, time in written.items()})
        self.series = {path: names.series[name] for path, name in below.items() if name in names.series}
        return [
            checkpoint._replace(step=names.steps.get(below[checkpoint.path])) if checkpoint.step is None else checkpoint
            for checkpoint in found
        ]

    def given(self, path: str) -> Checkpoint:
        """Returns the checkpoint that `--from-checkpoint PATH` means."""
        trainer, name = TRAINERS.get(self._likely_trainer, self.trainer), os.path.basename(path)
        found = trainer.given_checkpoint(path, self.setup)
        return found._replace(step=StepNames([name]).steps.get(name)) if found.step is None else found
