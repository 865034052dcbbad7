"""Keeps a node that does not answer, and may be alive, from writing a checkpoint that a later attempt would take.

The fence is a line in the stage's requests. The supervisor kills its ranks within a second of seeing it. A Python rank
does not get that second: it lists each save, and then looks for the line. We write the line, and then read the list.
So a save is either seen here, or never begins.
"""

import glob
import os
from pathlib import Path
from shlex import quote

from containerrun.backends.direct.node_set import NodeSet
from containerrun.checkpoints.reported import seen_saves
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.machines.local import LocalMachine
from containerrun.nodes.activity_watch import activity_folder
from containerrun.nodes.node import Node
from containerrun.plan.bind import Binding
from containerrun.plan.model import trainer_of
from containerrun.plan.paths import is_within
from containerrun.record import events
from containerrun.record.history import read_history
from containerrun.record.journal import read_journal
from containerrun.record.layout import RunDir, TaskFolder
from containerrun.trainers.in_rank.fence import fence_line
from containerrun.trainers.in_rank.model_files import UNFINISHED_FOLDER, looks_like_model
from containerrun.trainers.in_rank.saves import read_list
from containerrun.trainers.wholeness import is_whole

_LAST_SAVES = 32


class Fence:
    def __init__(self, run: RunDir, nodes: NodeSet, node: Node, silent: set[int]) -> None:
        self._run, self._history = run, read_history(run)
        self._tasks: dict[str, TaskFolder] = {}
        """By stage, the node's last task, unless that is known to have ended."""
        for stage in run.plan.stages:
            folders = (run.task(attempt, stage.name, node.rank) for attempt in range(self._history.attempt, 0, -1))
            if (last := next((one for one in folders if one.path.exists()), None)) and not read_journal(last).done:
                self._tasks[stage.name] = last
        others = [other.sync_machine for other in nodes if other is not node and other.rank not in silent]
        self._witness = LocalMachine() if node.shares_run_dir else next(filter(self._sees_it, others), None)
        """A machine that has the same run directory as the node."""

    def _sees_it(self, machine: Machine | None) -> bool:
        with passed_over(Error):
            return bool(machine) and all(self._read(machine, task.journal) for task in self._tasks.values())
        return False

    @staticmethod
    def _read(machine: Machine | None, file: Path) -> str:
        return machine.sh(f"cat {quote(str(file))} 2>/dev/null; true") if machine else ""

    def signs_of_life(self) -> str:
        """Read what the node rewrites every few seconds while it can reach the files. Empty if that is unknown."""
        with passed_over(Error):
            return "".join(self._read(self._witness, activity_folder(task) / "seen") for task in self._tasks.values())
        return ""

    def _cannot_save(self, witness: Machine, name: str, task: TaskFolder) -> bool:
        """Tell whether, with the fence up, this task can finish no checkpoint. Raises Error."""
        run, stage = self._run, self._run.plan.stage(name)
        # llm.c's checkpoint counts only once all ranks have met after it.
        if "done" in self._read(witness, task.journal).split("\n") or trainer_of(stage).name == "llmc":
            return True
        saved = [event for event in self._history.of_kind(events.CheckpointSaved) if event.stage == name]
        if saved:
            newest = os.path.realpath(saved[-1].path)
            if not any(is_within(save.path.rstrip("/"), newest) for save in seen_saves(run, stage, witness)):
                return False  # what saves is not Python, or goes by the hook
        view = Binding(run.plan, stage, run.facts(1, name)).view
        begun = {view.outside(path) for path, _ in read_list(self._read(witness, task.saves))[-_LAST_SAVES:]}
        folders = {os.path.dirname(path) for path in begun if path}
        if any(witness.glob(f"{glob.escape(folder)}/{UNFINISHED_FOLDER}*") for folder in folders):
            return False  # the file that it will replace is still whole
        for file in (file for path in filter(None, begun) for file in witness.glob(glob.escape(path.rstrip("/")))):
            is_later = looks_like_model(file.path) and (not saved or file.modified > saved[-1].modified + 1)
            if (whole := is_whole(file, witness)) is False or (whole is None and is_later):
                return False
        return True

    def would_hold(self) -> bool:
        if not (witness := self._witness):
            return not self._tasks
        with passed_over(Error):
            return all(self._cannot_save(witness, name, task) for name, task in self._tasks.items())
        return False

    def put_up(self) -> bool:
        """Return whether it holds."""
        with passed_over(Error):
            for task in self._tasks.values():
                if self._witness:
                    requests = task.stop.with_name("requests")
                    self._witness.sh(f"echo {quote(fence_line(str(task.path)))} >>{quote(str(requests))}")
            return self.would_hold()
        return False
