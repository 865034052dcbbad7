"""Runs an `on_checkpoint` stage for a trainer's checkpoints, one at a time, and records what it has measured."""

import glob
import math
import time
from collections.abc import Iterator
from pathlib import Path
from shlex import quote

from containerrun.backends.base import Executor
from containerrun.config.schema import Stage
from containerrun.diagnosis.progress import Tracker
from containerrun.driver.service import BesideRun
from containerrun.driver.stage import StageRun
from containerrun.errors import Error, Unreachable
from containerrun.log import passed_over
from containerrun.logs.files import read_range
from containerrun.logs.results import results_in
from containerrun.machines.base import Machine
from containerrun.machines.local import LocalMachine
from containerrun.nodes.task import Task
from containerrun.plan.beside import trainer_for
from containerrun.record import event_log, events
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir, size_of
from containerrun.record.states import Outcome, State

_SETTLE_SECONDS, _LOOK_SECONDS, _REMOTE_LOOK_SECONDS = 1.0, 0.3, 2.0
_RESULT_BYTES = 1 << 16
_REMOVED = "the trainer has removed it"
_OVERWRITTEN = "the trainer has saved over it meanwhile. To have each one evaluated, put the step in its name"


def reading_file(task: Task) -> Path:
    """Name the file that tells the trainer's hook which checkpoint it must not remove."""
    return task.folder.path.parent / "reading"


def _on_both(executor: Executor, task: Task, script: str) -> None:
    """Run a script here, and on the node if that is another machine: it may have a run directory of its own."""
    LocalMachine().sh(script)
    if (machine := executor.remote.host(task.node)).host:
        machine.sh(script)


def clear_last_round(executor: Executor, task: Task) -> None:
    """Empty the task's folder. The files that are awaited keep their names, which NFS would remember as missing."""
    reports = RunDir(task.run_dir).reports(task.attempt, task.stage, 0).name.replace("0", "*")
    script = f"""cd {quote(str(task.folder.path))} 2>/dev/null || exit 0
        rm -rf ../stop supervisor.log.pid activity stacks
        for file in journal supervisor.log ../requests ../{reports}; do [ ! -e "$file" ] || : >"$file"; done"""
    _on_both(executor, task, script)


def _tell_of_skip(run: RunDir, stage: Stage, path: str, why: str) -> None:
    kind = events.Warned if why in (_REMOVED, _OVERWRITTEN) else events.Note
    event_log.append(run, kind(f"stage {stage.name} skipped {path}: {why}"))


def _exists(executor: Executor, node: int, path: str) -> bool:
    machines = dict.fromkeys([executor.remote.machine(node), executor.remote.host(node)])
    return any(machine.glob(glob.escape(path)) for machine in machines)


class EvaluationRun(BesideRun):
    """One checkpoint's evaluation. Whatever becomes of it, the attempt goes on."""

    def __init__(
        self, run: RunDir, executor: Executor, stage: Stage, tasks: list[Task], taken: events.Evaluating
    ) -> None:
        super().__init__(run, executor, stage, tasks)
        self.taken, self.succeeded = taken, False

    @property
    def in_trouble(self) -> bool:
        return False

    def _metrics_given(self) -> dict[str, float | None]:
        run, rank = self.run, min(self.offsets)
        log = run.rank_log(self.name, rank)
        start = max(self.offsets[rank], size_of(log) - _RESULT_BYTES)
        lines = read_range(log, start, _RESULT_BYTES)
        found = results_in(lines)
        tracker = Tracker(run, self.name, self.tasks[0].attempt, self.offsets)
        tracker.look(final=True, seconds=10)
        values = tracker.values
        found |= values.get("metrics", {})
        # The loss of a line that counts steps is one batch's.
        if (loss := values.get("val_loss", found.get("val_loss", values.get("loss")))) is not None:
            found["val_loss"] = loss
        return {name: value if math.isfinite(value) else None for name, value in found.items()}

    def _was_overwritten(self) -> bool:
        """Tell whether it may have read a later step's weights. That version is evaluated in its turn."""
        taken, saved = self.taken, read_history(self.run).of_kind(events.CheckpointSaved)
        last = next((one for one in reversed(saved) if one.path == taken.checkpoint), None)
        # A result that is put in a folder changes its time.
        return bool(last and last.modified != taken.modified and not (taken.is_folder and _step_of(last) == taken.step))

    def _report_failure(self) -> None:
        run, task, path = self.run, self.tasks[0], self.taken.checkpoint
        if self._was_overwritten():
            return _tell_of_skip(run, self.stage, path, _OVERWRITTEN)
        if not _exists(self.executor, task.node, path):
            return _tell_of_skip(run, self.stage, path, _REMOVED)
        failure = (outcome := self.blame({})) and outcome.failure
        why = failure.message if failure else "it was stopped"
        log = run.rank_log(self.name, (failure and failure.rank) or 0)
        return event_log.append(run, events.Warned(f"stage {self.name} failed on {path}: {why}. See {log}"))

    def end(self, outcome: Outcome, *, can_look: bool = True) -> None:
        task = self.tasks[0]
        self.succeeded = self.journals[task.node].succeeded and not self._was_overwritten()
        if self.succeeded:
            metrics = self._metrics_given()
            event_log.append(self.run, events.Evaluated(self.name, self.taken.step, metrics, self.taken.checkpoint))
        with passed_over(Error):
            if outcome.state == State.SUCCEEDED and not self.succeeded:
                self.kill_the_rest()
                self._report_failure()
            if can_look:
                _on_both(self.executor, task, f": >{quote(str(reading_file(task)))}")
        super().end(outcome)


def _is_being_written(machine: Machine, path: str) -> bool:
    """Tell whether a process has it, or a file in it, open for writing."""
    script = rf"""name=$(readlink -f {quote(path)} | sed 's/[][*?\\]/\\&/g'); [ -n "$name" ] || exit 0
        find /proc/[0-9]*/fd -maxdepth 1 \( -lname "$name" -o -lname "$name/*" \) -perm -200 2>/dev/null; true"""
    return bool(machine.sh(script).strip())


class Evaluations:
    """Decides which checkpoint an `on_checkpoint` stage takes next."""

    def __init__(self, run: RunDir, executor: Executor, stage: Stage) -> None:
        self._run, self._executor, self.stage = run, executor, stage
        self.trainer = trainer_for(run.plan.stages, stage).name
        self.round: EvaluationRun | None = None
        self._next_look = self._next_remote_look = 0.0
        self._last: tuple[str, float] | None = None
        """The checkpoint up to which all have been taken or skipped."""
        self._folders: set[tuple[str, int | None]] = set()
        """Those that have been evaluated. A result that is put in one changes its time."""
        taken = None
        for event in read_history(run).of_kind(events.StageEvent):
            if isinstance(event, events.Evaluating) and event.stage == stage.name:
                taken = event
            elif isinstance(event, events.Evaluated) and event.stage == stage.name and taken:
                self._note_success(taken)

    def _note_success(self, taken: events.Evaluating) -> None:
        self._last = taken.checkpoint, taken.modified
        self._folders |= {(taken.checkpoint, taken.step)} if taken.is_folder and taken.step is not None else set()

    def follow(self, running: EvaluationRun) -> None:
        self.round, self._last = running, (running.taken.checkpoint, running.taken.modified)

    def _waiting(self) -> list[events.CheckpointSaved]:
        """List the checkpoints since the last that was taken, newest first."""
        saved = [one for one in read_history(self._run).of_kind(events.CheckpointSaved) if one.stage == self.trainer]
        versions = [(one.path, one.modified) for one in saved]
        latest: dict[str, events.CheckpointSaved] = {}
        for one in reversed(saved[versions.index(self._last) if self._last in versions else 0 :]):
            latest.setdefault(one.path, one)
        return [
            one
            for one in latest.values()
            if (one.path, one.modified) != self._last and (one.path, _step_of(one)) not in self._folders
        ]

    @property
    def has_caught_up(self) -> bool:
        return not (self.round or self._waiting())

    def _look_on_other_hosts(self, trainer: StageRun) -> None:
        """Record a checkpoint on a host's own disk now. Otherwise those are listed only when the stage ends."""
        checkpoints, tracker = trainer.checkpoints, trainer.tracker
        if checkpoints and tracker and not checkpoints.are_local and time.monotonic() >= self._next_remote_look:
            began = time.monotonic()
            with passed_over(Error):
                checkpoints.record_newest(tracker.log_step, tracker.log_epoch)
            self._next_remote_look = time.monotonic() + max(_REMOTE_LOOK_SECONDS, 10 * (time.monotonic() - began))

    def _settled(self, trainer: StageRun | None) -> Iterator[events.CheckpointSaved]:
        """Yield those that are no longer being written, which not every format shows. The newest comes first."""
        host = self._executor.remote.host(self._run.plan.nodes[0])
        for number, saved in enumerate(self._waiting()):
            is_new = trainer and not number and time.time() - saved.seconds < _SETTLE_SECONDS
            if not (is_new or (trainer and _is_being_written(host, saved.path))):
                yield saved

    def choose(self, running: list[StageRun]) -> events.Evaluating | None:
        """Return the checkpoint to evaluate now, if any, and say which are skipped."""
        trainer = next((stage for stage in running if stage.name == self.trainer), None)
        if trainer:
            self._look_on_other_hosts(trainer)
        if self.round and self.round not in running:
            if self.round.succeeded:
                self._note_success(self.round.taken)
            self.round, self._next_look = None, 0
        if self.round or time.monotonic() < self._next_look or any(one.name in self.stage.wait_for for one in running):
            return None
        self._next_look = time.monotonic() + _LOOK_SECONDS
        try:
            return self._take(saved) if (saved := next(self._settled(trainer), None)) else None
        except Unreachable:
            return None  # the monitor decides whether the node is lost

    def _take(self, saved: events.CheckpointSaved) -> events.Evaluating | None:
        executor, node, waiting = self._executor, self._run.plan.nodes[0], self._waiting()
        older = waiting[waiting.index(saved) + 1 :][::-1]
        are_there = [_exists(executor, node, one.path) for one in older]
        found = executor.remote.host(node).glob(glob.escape(saved.path))
        for one, is_there in zip(older, are_there, strict=True):
            _tell_of_skip(
                self._run, self.stage, one.path, "it is behind, and takes the newest" if is_there else _REMOVED
            )
        self._last = saved.path, saved.modified
        if not found:
            _tell_of_skip(self._run, self.stage, saved.path, _REMOVED)
            return None
        return events.Evaluating(self.stage.name, saved.path, _step_of(saved), saved.modified, found[0].is_folder)


def _step_of(saved: events.CheckpointSaved) -> int | None:
    return saved.log_step if saved.step is None else saved.step
