"""Holds a stage, or the build, while its tasks run: it starts them, follows them and records how they ended."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

from containerrun import log
from containerrun.backends.base import Executor, Poll
from containerrun.checkpoints.choosing import Checkpoints, Choice
from containerrun.checkpoints.rules import version
from containerrun.config.schema import Stage
from containerrun.diagnosis import blame, hints
from containerrun.diagnosis.activity import StageActivity
from containerrun.diagnosis.hangs import ending
from containerrun.diagnosis.progress import MetricsKeeper, Snapshot, Tracker
from containerrun.diagnosis.training import training_failure
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.nodes.task import Task, active_tasks
from containerrun.nodes.task_files import write_task
from containerrun.record import event_log, events, requests
from containerrun.record.history import History
from containerrun.record.journal import LAUNCHER, Journal, read_journal
from containerrun.record.layout import RunDir, size_of, write_whole
from containerrun.record.states import Failure, Outcome, State, failed
from containerrun.record.steps import StepLog
from containerrun.secrets.references import Secrets
from containerrun.status.lost import unread_tracker
from containerrun.trainers.base import Checkpoint

_SURELY_LOADED_SECONDS = 600


class StageRun:
    def __init__(self, run: RunDir, executor: Executor, stage: Stage, tasks: list[Task]) -> None:
        self.run, self.executor, self.stage, self.name, self.tasks = run, executor, stage, stage.name, tasks
        self.offsets = {rank: size_of(run.rank_log(stage.name, rank)) for rank in run.plan.ranks_of(stage)}
        self.tracker: Tracker | None = None
        self.checkpoints: Checkpoints | None = None
        self.resumed_from: Checkpoint | None = None
        self.started_at = self.attempt_started_at = time.monotonic()
        """The attempt's start is earlier than this driver's only if the stage was adopted."""
        self.had_to_end = ""
        """Why it was stopped though it has succeeded: it hung after its last step was saved."""
        self.alive: list[Task] = []
        self.stopped: list[Task] = []
        self.journals: dict[int, Journal] = {task.node: Journal() for task in tasks}
        self._folders = {task.node: task.folder for task in tasks}
        self._metrics = MetricsKeeper(run, stage.name, tasks[0].attempt)
        self._steps = StepLog(run, tasks[0].attempt, stage.name)
        self._secrets: Secrets | None = None
        self._saved: Snapshot | None = None
        self._next_save = self._next_checkpoint_look = 0.0
        self._copier: ThreadPoolExecutor | None = None
        self._checkpointed = self._doubts_cleared = self._hurried = self._told_of_waiting = self._gave_up = False

    def follow(self, checkpoints: Checkpoints, choice: Choice, earlier: Snapshot | None) -> None:
        self.checkpoints, self.resumed_from, self._doubts_cleared = (
            checkpoints,
            choice.checkpoint,
            choice.doubts_cleared,
        )
        self.tracker = Tracker(self.run, self.name, self.tasks[0].attempt, self.offsets, earlier)

    def start(self, secrets: Secrets) -> None:
        self._secrets = secrets
        for task in self.tasks:
            write_task(task)
        foreign, gone = self.checkpoints.foreign_changes() if self.checkpoints else ([], None)
        event_log.append(
            self.run,
            events.StageStarted(
                stage=self.name,
                offsets=self.offsets,
                checkpoint=self.resumed_from.path if self.resumed_from else None,
                foreign_checkpoints=foreign,
                no_longer_foreign=gone,
                doubts_cleared=self._doubts_cleared,
                own_disks=self.checkpoints.own_disks if self.checkpoints else [],
                checkpoint_step=self.resumed_from.step if self.resumed_from else None,
                evaluates=self.stage.on_checkpoint,
            ),
        )
        self.executor.start(self.tasks, secrets, self._started)

    def _started(self, task: Task) -> None:
        self.alive.append(task)
        event_log.append(
            self.run, events.TaskStarted(stage=self.name, node=task.node, process=task.process, endpoint=task.endpoint)
        )

    @property
    def activity(self) -> StageActivity:
        return self.tracker.activity if self.tracker else StageActivity([])

    def machine(self, node: int) -> Machine:
        return self.executor.remote.machine(node)

    def refresh(self, poll: Poll) -> None:
        looked_at, self.alive = self.alive, [task for task in self.alive if task in poll.running]
        self.journals |= {task.node: read_journal(self._folders[task.node]) for task in looked_at}
        if not self.stopped and not self._gave_up and ending.has_stalled(self.journals):
            self._gave_up = True
            self.read_logs()
            self.end_if_finished()
        awaited = [journal.awaiting for journal in self.journals.values() if journal.awaiting]
        if awaited and not self._told_of_waiting:
            self._told_of_waiting = True
            event_log.append(self.run, events.Note(f"the ranks have exited; waiting for what they left: {awaited[0]}"))

    @property
    def is_finished(self) -> bool:
        """Tell whether its last step is certain, and saved whole."""
        if not (self.tracker and self.checkpoints):
            return False
        machines = {task.folder: self.machine(task.node) for task in self.tasks}
        return ending.is_finished(self.run, self.stage, self.offsets, self.tracker, self.checkpoints, machines)

    def end_if_finished(self) -> bool:
        """Stop a stage that hangs with its work done, so that it succeeds. Return whether it is such a one."""
        if self.is_finished:
            self.had_to_end = ending.reason_for_success(self.run, self.name)
            self.stop()
        return bool(self.had_to_end)

    @property
    def in_trouble(self) -> bool:
        if self.had_to_end:
            return False
        ended = [task for task in self.tasks if task not in self.alive]
        journals = self.journals
        return any(journal.stopping for journal in journals.values()) or not all(
            journals[task.node].succeeded for task in ended
        )

    @property
    def ranks_started(self) -> bool:
        # A launcher that is started by hand has no ranks until the other nodes have been started too.
        by_hand = self.run.plan.node_rank is not None
        return all(journal.ready and (by_hand or journal.started != [LAUNCHER]) for journal in self.journals.values())

    def read_logs(self) -> None:
        """Keep the ranks' activity, the progress and the checkpoints up to date."""
        if not self.tracker:
            return
        self.tracker.look(final=not self.alive, seconds=0.2 if self.alive else 60)
        now = time.monotonic()
        lead = self.run.rank_log(self.name, self.tracker.values.get("rank", 0))
        self._metrics.look(self.tracker, self.offsets)
        self._steps.note(
            self.tracker.log_step, self.tracker.lowest_step, self.tracker.stride, lead, self.tracker.is_counted
        )
        if (
            now >= self._next_save
            and (snapshot := self.tracker.snapshot()) != self._saved
            and not self.stage.background
        ):
            self._saved, self._next_save = snapshot, now + 1
            with passed_over(OSError):
                write_whole(self.run.progress, json.dumps(snapshot))
        for warning in self.tracker.live_warnings():
            event_log.append(self.run, events.Warned(warning))
        if self.checkpoints and self.checkpoints.are_local and now >= self._next_checkpoint_look:
            spent = time.thread_time()
            self._look_for_checkpoint()
            # However many files there are, this takes a thousandth of the time.
            self._next_checkpoint_look = now + min(60, max(1, 1000 * (time.thread_time() - spent)))

    def _look_for_checkpoint(self, *, succeeded: bool = False) -> None:
        assert self.checkpoints and self.tracker
        place = self.tracker.log_step, self.tracker.log_epoch
        if not (checkpoint := self.checkpoints.record_newest(*place, succeeded=succeeded)):
            return
        self._checkpointed, listing = True, self.checkpoints.listing
        if script := listing.trainer.after_checkpoint_script(checkpoint, listing.setup):
            self._copier = self._copier or ThreadPoolExecutor(1)  # a copy may take minutes, and the watch goes on
            self._copier.submit(self._copy, script)

    def _copy(self, script: str) -> None:
        try:
            self.machine(self.tasks[0].node).sh(script, timeout=3600)
        except Error as error:
            event_log.append(self.run, events.Warned(f"cannot keep a safe copy of the checkpoint: {error}"))

    @property
    def training_failure(self) -> Failure | None:
        step = self.resumed_from.step if self.resumed_from else None
        return training_failure(self.run, self.stage, self.tracker, step) if self.tracker else None

    @property
    def was_cut_short(self) -> bool:
        """Tell whether the ranks exited 0 only because the time limit's signal came before their last step."""
        progress = self.tracker.values if self.tracker else {}
        finished = progress.get("total") is not None and progress.get("step") == progress["total"]
        return any(journal.signalled for journal in self.journals.values()) and not finished

    def stop(self) -> None:
        self.stopped = list(self.alive)
        for task in self.stopped:
            log.info("stopping %s", task.name)
            self.executor.stop(task)

    def hurry(self) -> None:
        for task in () if self._hurried else self.alive:
            requests.ask_to_hurry(task.folder.stop)
            self.executor.stop(task)
        self._hurried = True

    def kill_the_rest(self) -> None:
        for task in self.tasks:
            if task in self.alive or not self.journals[task.node].done:
                log.info("killing what is left of %s", task.name)
                self.executor.kill(task)
        self.alive = []

    def blame(self, unreachable: dict[int, float]) -> Outcome | None:
        """Find out why the stage failed. Call this once its tasks have been stopped."""
        run, executor, stage = self.run, self.executor, self.stage.public_name
        for task in self.tasks:
            if problem := executor.task_end(task).error:
                kind = "signal" if self.journals[task.node].started else "start"
                return failed(blame.with_hint(Failure(kind, problem, stage, task.node)))
        if hung := ending.given_up(run, self.name, self.journals, self.offsets):
            return failed(ending.with_last_stacks(self, hung))
        lost = [
            task.node
            for task in self.tasks
            if not self.journals[task.node].done and (task.node in unreachable or executor.task_end(task).vanished)
        ]
        # A supervisor that had yet to start its ranks may have been ended by our own SIGTERM.
        gone = {task.node for task in self.tasks if task not in self.stopped or self.journals[task.node].started} - {
            *lost
        }
        outcome = blame.blame(run, self.name, self.tasks[0].attempt, self.journals, self.offsets, gone, self._secrets)
        failure = outcome and outcome.failure
        if lost and (not outcome or (failure and (failure.cause == hints.PEER_LOST or failure.rank is None))):
            return failed(node_lost(run, lost[0], stage))
        return outcome

    def _puts_checkpoint_in_doubt(self, failure: Failure | None) -> bool:
        if not (failure and failure.stage == self.name and failure.kind in ("exit", "signal", "stall")):
            return False
        if failure.cause not in (None, *hints.CHECKPOINT_CAUSES) or failure.signal in ("SIGKILL", "SIGTERM"):
            return False
        if self._checkpointed or (self.tracker and self.tracker.advanced):
            return False
        # Where no step lines are recognised, only time can show that the checkpoint loaded.
        is_blind = not (self.tracker and self.tracker.snapshot()) and failure.kind != "stall"
        return not (is_blind and time.monotonic() - self.started_at > _SURELY_LOADED_SECONDS)

    def end(self, outcome: Outcome, *, can_look: bool = True) -> None:
        """Record how it ended, and whether the checkpoint that it started from is in doubt.

        Without `can_look`, a node is unreachable, and its files cannot be listed.
        """
        run, succeeded, listed = self.run, outcome.state == State.SUCCEEDED, None
        self._steps.flush()
        if self.checkpoints and self.tracker and can_look:
            with passed_over(Error):
                self._look_for_checkpoint(succeeded=succeeded)
                if self._copier:
                    self._copier.shutdown()
                listed = self.checkpoints.unrecorded()
        if succeeded and (left := [name for journal in self.journals.values() for name in journal.containers]):
            message = f"the ranks left a container running, which was stopped: {', '.join(left)}."
            event_log.append(run, events.Warned(f"{message} If it had work to do, start it without -d."))
        if self.resumed_from and self._puts_checkpoint_in_doubt(outcome.failure):
            path, modified = version(self.resumed_from)
            event_log.append(run, events.CheckpointRejected(stage=self.name, path=path, modified=modified))
        for warning in self.tracker.closing_warnings() if self.tracker and succeeded else ():
            event_log.append(run, events.Warned(warning))
        if self.tracker:
            self._metrics.finish(self.tracker, self.offsets, succeeded=succeeded)
        progress = self.tracker.snapshot() if self.tracker and not self.stage.background else None
        event_log.append(
            run, events.StageEnded(self.name, succeeded, progress=progress, checkpoints=listed, reason=self.had_to_end)
        )


def node_lost(run: RunDir, node: int, stage: str | None) -> Failure:
    hint = "Check the machine and its network, then resume: whatever is left on it is removed first."
    return Failure("node_lost", f"{run.plan.node_name(node)} was lost", stage, node, hint=hint)


def _monotonic(event: events.Event) -> float:
    return time.monotonic() - max(0, time.time() - event.seconds)


class AdoptedStage(StageRun):
    """Takes over a stage that an earlier driver started."""

    def __init__(self, run: RunDir, executor: Executor, stage: Stage, history: History) -> None:
        tasks = [task for task in active_tasks(run, history) if task.stage == stage.name]
        super().__init__(run, executor, stage, tasks)
        start = history.stages[stage.name]
        self.offsets, self.started_at = dict(start.offsets), _monotonic(start)
        self.attempt_started_at = _monotonic(history.attempts[-1].started)
        if stage.is_build:
            return
        self.tracker = unread_tracker(run, history, stage.name)
        reader = executor.remote.host if start.own_disks else executor.remote.machine
        machines = {machine.host: machine for machine in (reader(task.node) for task in tasks)}
        self.checkpoints = Checkpoints(run, history, stage, machines)
        with passed_over(Error):
            own = self.checkpoints.own() if start.checkpoint else []
            self.resumed_from = next((checkpoint for checkpoint in own if checkpoint.path == start.checkpoint), None)
        later = history.events[history.events.index(start) :]
        self._checkpointed = any(
            isinstance(event, events.CheckpointSaved) and event.stage == stage.name for event in later
        )

    def start(self, secrets: Secrets) -> None:
        self._secrets, self.alive = secrets, list(self.tasks)
        self.executor.attach(self.tasks)
