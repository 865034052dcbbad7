"""Reports, retries or ends an attempt whose foreground stage hangs.

The reference's limits.md gives the rules. What other threads, loggers and background stages print is not movement. GPU
use is, but only for a lone rank on cards of its own, since a card that waits in a collective is busy too. llm.c's CPU
use does not count.
"""

from concurrent.futures import Future
from datetime import datetime, timedelta
from threading import Thread

import msgspec

from containerrun.diagnosis.activity import Stalled, stalled_file
from containerrun.diagnosis.hangs import ending
from containerrun.diagnosis.hangs.culprit import take_stacks, with_culprit
from containerrun.diagnosis.hangs.stacks import Stacks
from containerrun.diagnosis.hangs.stall import Evidence, Judge, Look, Stall, is_saving
from containerrun.driver.checks import Check, Turn
from containerrun.driver.retries import retries_used
from containerrun.driver.stage import StageRun
from containerrun.errors import Error
from containerrun.finish import notify
from containerrun.log import passed_over
from containerrun.nodes.activity_watch import Limits, NodeLook, last_sample
from containerrun.nodes.task import Task
from containerrun.parallel import in_parallel
from containerrun.record import event_log, events
from containerrun.record.history import read_history
from containerrun.record.journal import StopDeadline
from containerrun.record.layout import write_whole
from containerrun.record.states import Failure, Outcome, failed
from containerrun.text import duration, printable

_AWAITED = "ranks had waited"
_TEARDOWN_MARGIN = 30


class StallCheck(Check):
    def __init__(self) -> None:
        self._watch: _StageWatch | None = None

    def look(self, turn: Turn) -> Outcome | None:
        stages = [stage for stage in turn.stages if not stage.stage.is_beside]
        foreground = [stage for stage in stages if not stage.stage.background] or stages
        if not foreground or not Limits.of(foreground[-1].stage).longest:
            return None
        if not self._watch or self._watch.stage is not foreground[-1]:
            self._watch = _StageWatch(foreground[-1])
        if turn.unreachable:  # unreachable is not stalled
            self._watch.stage.activity.note_movement()
            return None
        return failed(failure) if (failure := self._watch.failure()) else None


class _StageWatch:
    """Applies one stage's limits, for as long as that stage is in the foreground."""

    def __init__(self, stage: StageRun) -> None:
        self.stage, self._activity, self._limits = stage, stage.activity, Limits.of(stage.stage)
        self._judge = Judge(self._activity, self._limits)
        self._look: Future[Look] | None = None
        self._next_look = 0.0
        self._stalled: Stalled | None = None
        self._told: set[str] = set()
        self._deadline: StopDeadline | None = None
        self._activity.note_movement()

    def _sample(self, task: Task) -> NodeLook | None:
        try:
            return last_sample(self.stage.machine(task.node), task.folder)
        except Error:
            return NodeLook()  # no answer is not stillness

    def _take_look(self, future: Future[Look]) -> None:
        """Look at the nodes. This has a thread, since it may last seconds and the monitor must go on."""
        try:
            at, tasks = self._activity.now, list(self.stage.alive)
            samples = dict(zip((task.node for task in tasks), in_parallel(self._sample, tasks), strict=True))
            seen = [sample for sample in samples.values() if sample]
            has_peers = len(self.stage.offsets) > 1 or any(sample.has_group for sample in seen)
            still = min([at - self._activity.progress_at, *(sample.still for sample in seen)])
            wants_stacks = has_peers and still >= self._judge.interval
            future.set_result(Look(at, samples, take_stacks(self.stage, final=False) if wants_stacks else None))
        except Exception as error:
            future.set_exception(error)

    def _finished_look(self) -> Look | None:
        activity, interval, look = self._activity, self._judge.interval, self._look
        # One of several nodes may be idle while steps are taken, and must hear that it is watched.
        is_wanted = activity.now - activity.progress_at >= interval or len(self.stage.tasks) > 1
        if not look and is_wanted and activity.now >= self._next_look:
            self._look = Future()
            Thread(target=self._take_look, args=[self._look], daemon=True).start()
        if not (look and look.done()):
            return None
        self._look = None
        return look.result()

    def failure(self) -> Failure | None:
        stage = self.stage
        if stage.had_to_end:
            self._deadline = self._deadline or StopDeadline(stage.stage.grace + _TEARDOWN_MARGIN)
            if self._deadline.has_passed(stage.journals.values()):
                stage.kill_the_rest()
            return None
        if self._activity.still_seconds < self._judge.interval:
            self._report(None)
        if not (look := self._finished_look()):
            return None
        finding = self._judge.find(look)
        self._next_look = look.at + min(self._judge.interval, self._judge.seconds_left)
        if finding and finding.evidence == Evidence.ONLY_COMPUTES:
            self._tell_once("it has long shown nothing but CPU or GPU use, and may be spinning. See `stacks`.")
            finding = None
        if not finding or finding.evidence == Evidence.AWAITED:
            return self._on_waiting(finding, look)
        if finding.evidence == Evidence.CERTAIN:
            return ending.cannot_go_on(stage.run, stage.name, finding.why, stage.offsets)
        return self._end(ending.nothing_moved(stage.run, stage.name))

    def _end(self, failure: Failure, stacks: Stacks | None = None) -> Failure | None:
        stage = self.stage
        self._report(None)
        stacks = stacks or take_stacks(stage, final=True)
        # A save of several files may have hung between two of them.
        has_succeeded = not any(map(is_saving, stacks.ranks)) and stage.end_if_finished()
        return None if has_succeeded else with_culprit(stage, failure, stacks)

    def _on_waiting(self, finding: Stall | None, look: Look) -> Failure | None:
        if not (finding and self._ends_early(finding)):
            self._report(finding)
            return None
        fix = "give stall_timeout a duration" if self._limits.is_auto else "have the rank print a line now and then"
        what = f"{_AWAITED} for {duration(round(finding.seconds))}, and nothing moved"
        # Only a last look gets the stack of a rank that is suspended, or finds one that has left.
        stacks = look.stacks if finding.culprit and finding.culprit.main.frames else None
        return self._end(ending.stall_failure(self.stage.run, self.stage.name, what, fix), stacks)

    def _ends_early(self, finding: Stall) -> bool:
        stage, plan, history = self.stage, self.stage.run.plan, read_history(self.stage.run)
        where = finding.culprit.where if finding.culprit else None
        earlier = [event.failure for event in history.of_kind(events.AttemptEnded) if event.failure]
        has_come_back = any(
            _AWAITED in one.message and (one.stage, one.where) == (stage.name, where) for one in earlier
        )
        # Nodes that were started by hand cannot see all the ranks, nor start again.
        if has_come_back or not self._activity.has_stepped or plan.is_spread_by_hand:
            return False
        if self._limits.is_auto:
            return True
        if stage.checkpoints and retries_used(history) < stage.stage.retries:
            with passed_over(Error):
                has_checkpoint = bool(stage.resumed_from or stage.checkpoints.own())
                return has_checkpoint and stage.checkpoints.can_resume() and not stage.is_finished
        return False

    def _report(self, finding: Stall | None) -> None:
        """Show in the status that the stage has stalled, or that it has gone on."""
        if bool(finding) == bool(self._stalled):
            return
        file = stalled_file(self.stage.run, self.stage.tasks[0].attempt, self.stage.name)
        self._stalled = stalled = finding and _as_stalled(finding)
        with passed_over(OSError):
            write_whole(file, msgspec.json.encode(stalled) if stalled else b"")
        if stalled:
            self._tell_once(f"{stalled.text}. It is ended once nothing has moved for {duration(self._limits.longest)}.")

    def _tell_once(self, message: str) -> None:
        if message not in self._told:
            self._told.add(message)
            event_log.append(self.stage.run, events.Warned(message))
            notify.tell_of_stall(self.stage.run, message)


def _as_stalled(finding: Stall) -> Stalled:
    since = (datetime.now().astimezone() - timedelta(seconds=finding.seconds)).isoformat(timespec="milliseconds")
    culprit = finding.culprit
    return (
        Stalled(culprit.rank, culprit.where and printable(culprit.where), since)
        if culprit
        else Stalled(None, None, since)
    )
