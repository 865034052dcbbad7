"""A stage's checkpoints: which there are, and which one an attempt should continue from."""

import glob
import os
import re
from collections import Counter

from containerrun.backends.local import LocalMachine
from containerrun.backends.machine import Machine
from containerrun.config.schema import Stage
from containerrun.errors import Error
from containerrun.launchers.base import Checkpoint, File, step_in_name
from containerrun.plan.bind import Binding
from containerrun.plan.model import Plan, can_resume, launcher_of
from containerrun.plan.paths import is_within
from containerrun.record import events
from containerrun.record.history import History
from containerrun.record.layout import RunDir

_UNFINISHED = (".tmp", ".temp", ".part", ".partial", ".incomplete")


class Checkpoints:
    """`machines` has, for each node, a machine on which its files can be read."""

    def __init__(self, run: RunDir, plan: Plan, stage: Stage, history: History, machines: list[Machine] | None) -> None:
        self._run, self._plan, self._stage, self._history = run, plan, stage, history
        self._machines = list({machine.host: machine for machine in machines or [LocalMachine()]}.values())
        self._launcher, self._world_size = launcher_of(stage), plan.config.nodes * stage.ranks_per_node
        facts = run.facts(max(1, history.attempt), stage.name)
        binding = Binding(plan, stage, facts)
        folder = self._launcher.checkpoint_folder(binding.trainer_argv(binding.scope(rank=0), 0, 0))
        self._folder = folder and binding.view.outside(folder)
        escaped = {
            name: glob.escape(path) for name, path in (("run_dir", facts.run_dir), ("workspace", plan.config.workspace))
        }
        pattern = Binding(plan, None, facts).scope(**escaped).text(stage.checkpoint_glob, "checkpoint_glob")
        self._pattern = pattern and os.path.join(escaped["workspace"], os.path.expanduser(pattern)).rstrip("/")
        mine = [event for event in history.events if event.get("stage") == stage.name]
        starts = [event for event in mine if event["event"] == "stage_started"]
        # What was there before the stage first started is some other run's.
        self.foreign = {tuple(found) for found in starts[0]["foreign_checkpoints"]} if starts else None
        self._recorded = [event for event in mine if event["event"] == "checkpoint"]
        rejected = (event for event in mine if event["event"] == "checkpoint_rejected")
        self._rejections = Counter((event["path"], event["modified"]) for event in rejected)

    @property
    def folders(self) -> list[str]:
        """Where they are written, if not loose in the workspace: a trainer that is saving there is not stalled."""
        folder = self._folder or os.path.dirname(re.split(r"[*?]|\[(?!.\])", self._pattern)[0])
        folder = re.sub(r"\[(.)\]", r"\1", folder) if not self._folder else folder
        return [folder] if folder and not is_within(self._plan.config.workspace, folder) else []

    @property
    def are_local(self) -> bool:
        return not any(machine.host for machine in self._machines)

    def _glob(self, pattern: str) -> list[File]:
        return list({file.path: file for machine in self._machines[::-1] for file in machine.glob(pattern)}.values())

    def _all(self) -> list[Checkpoint]:
        if not self._pattern:
            return self._launcher.checkpoints(self._folder, self._world_size, self._glob) if self._folder else []
        files = [file for file in self._glob(self._pattern) if file.size and not file.path.endswith(_UNFINISHED)]
        found = [Checkpoint(file.path, step_in_name(file.path), file.modified, (file.path,)) for file in files]
        return sorted(found, key=lambda one: (one.modified, one.step or 0))

    def own(self) -> list[Checkpoint]:
        """This run's complete checkpoints, oldest first."""
        found = self._all()
        if self.foreign is None:
            self.foreign = {(one.path, one.modified) for one in found}
        return [one for one in found if (one.path, one.modified) not in self.foreign]

    def _best(self, found: list[Checkpoint]) -> Checkpoint:
        return min(reversed(found), key=lambda one: self._rejections[one.path, one.modified])

    def superseded(self) -> list[Checkpoint]:
        """Those that a finished run can do without. One with no step in its name, such as best.pt, is not."""
        if not (found := self.own()):
            return []
        kept = {None, found[-1].step, self._best(found).step, *(event["step"] for event in self._recorded[-1:])}
        needed = [os.path.realpath(file) for one in found if one.step in kept for file in one.files]

        def is_needed(one: Checkpoint) -> bool:
            # A kept one may be a link to it, or inside it.
            paths = [os.path.realpath(file) for file in one.files]
            return any(is_within(a, b) or is_within(b, a) for a in paths for b in needed)

        return [one for one in found if not is_needed(one)]

    def choose(self) -> Checkpoint | None:
        """The newest that has not failed to load. When all have, they are tried again in turn: none is given up."""
        plan, found = self._plan, self.own()
        if plan.from_checkpoint and self._stage == first_to_resume(plan):
            # With a glob, the run has no copy of the checkpoint that it started from.
            is_fall_back = self._pattern and self._glob(glob.escape(plan.from_checkpoint))
            if not found or is_fall_back:
                found.insert(0, self._launcher.foreign_checkpoint(plan.from_checkpoint, self._world_size, self._glob))
        if not found or not can_resume(self._stage):
            return None
        chosen = self._best(found)
        for machine in self._machines:
            if not all(machine.glob(glob.escape(path)) for path in {chosen.path, chosen.files[-1]}):
                raise Error(
                    f"cannot resume: {machine.host or 'a node'} cannot see the checkpoint {chosen.path}. "
                    "Copy it to the same path there, or keep run_root on a shared file system."
                )
        return chosen

    def select(self, checkpoint: Checkpoint) -> None:
        if self._folder and (script := self._launcher.selection_script(self._folder, checkpoint)):
            for machine in self._machines:
                machine.sh(script, timeout=3600)
        # What is there before the attempt starts must not pass for its headway, or it would never fall back.
        self.record_newest()

    def record_newest(self) -> bool:
        """Add the newest checkpoint to the record, if it is not there. Returns whether it was new."""
        if not (found := self.own()):
            return False
        newest = found[-1]
        if any((event["path"], event["modified"]) == (newest.path, newest.modified) for event in self._recorded):
            return False
        # Writing an old step again is no headway, or a crash just after it would be retried for ever.
        further = all(newest.step is None or (event["step"] or -1) < newest.step for event in self._recorded)
        fields = {"stage": self._stage.name, "path": newest.path, "step": newest.step, "modified": newest.modified}
        events.append(self._run, "checkpoint", **fields, further=further)
        self._recorded.append(fields)
        return True


def first_to_resume(plan: Plan) -> Stage | None:
    """The stage that `--from-checkpoint` is for."""
    return next(filter(can_resume, plan.stages), None)
