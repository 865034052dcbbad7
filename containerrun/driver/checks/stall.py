"""Ends an attempt whose foreground stage has stalled. With no `stall_timeout`, a long silence earns a warning."""

from concurrent.futures import Future
from threading import Thread

from containerrun import log
from containerrun.diagnosis.hangs.culprit import take_stacks, with_culprit
from containerrun.diagnosis.hangs.stacks import Stacks
from containerrun.diagnosis.hangs.stall import AutoStall, FileWatch
from containerrun.driver.checks import Check, Turn
from containerrun.driver.stage import StageRun
from containerrun.finish import notify
from containerrun.record import event_log, events
from containerrun.record.states import Failure, Outcome, failed
from containerrun.text import duration

_WARNING_SECONDS = 1800


class StallCheck(Check):
    def __init__(self) -> None:
        self._watch: _StageWatch | None = None
        self._printed: dict[StageRun, float] = {}

    def look(self, turn: Turn) -> Outcome | None:
        foreground = [stage for stage in turn.stages if not stage.stage.background] or turn.stages
        if not foreground:
            return None
        if not self._watch or self._watch.stage is not foreground[-1]:
            self._watch = _StageWatch(foreground[-1])
        printed = {stage: stage.activity.printed_at for stage in turn.stages}
        # A background stage that prints ends the silence too. Unreachable is not stalled.
        if turn.unreachable or any(at > self._printed.get(stage, 0) for stage, at in printed.items()):
            self._watch.end_silence()
        self._printed = printed
        return failed(failure) if (failure := self._watch.failure()) else None


def _look_in_background(stage: StageRun) -> Future[Stacks]:
    """Take the stacks in a thread, since that lasts seconds and the monitor must go on."""
    future: Future[Stacks] = Future()

    def look() -> None:
        try:
            future.set_result(take_stacks(stage, final=False))
        except Exception as error:
            future.set_exception(error)

    Thread(target=look, daemon=True).start()
    return future


class _StageWatch:
    """Applies one stage's `stall_timeout`, for as long as that stage is in the foreground."""

    def __init__(self, stage: StageRun) -> None:
        self.stage, self._activity = stage, stage.activity
        self._files, self._auto = FileWatch(stage.run, self._activity), AutoStall(self._activity)
        self._look: Future[Stacks] | None = None
        self._warned = False
        self.end_silence()

    def end_silence(self) -> None:
        self._files.forget()
        self._auto.forget()
        self._activity.note_movement()
        self._look = None

    def _files_are_still_for(self, seconds: float) -> bool:
        stage = self.stage
        machines = [stage.machine(task.node) for task in stage.tasks]
        folders = stage.checkpoints.watched_folders if stage.checkpoints else []
        return self._files.is_still_for(seconds, machines, folders)

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            event_log.append(self.stage.run, events.Warned(message))
            notify.tell_of_silence(self.stage.run, message)

    def _auto_finds_a_hang(self) -> bool:
        seconds, auto, look = self._activity.still_seconds, self._auto, self._look
        if not look and auto.wants_a_look():
            self._look = _look_in_background(self.stage)
        if not (look and look.done()):
            return False
        self._look = None
        if auto.is_hang(look.result(), files_changed=not self._files_are_still_for(0)):
            return True
        log.info("silent for %.0fs, which is not yet a hang", seconds)
        if seconds > 2 * _WARNING_SECONDS:
            self._warn(f"nothing was printed for {duration(seconds)}. `containerrun stacks` shows why.")
        return False

    def failure(self) -> Failure | None:
        limit = self.stage.stage.stall_timeout
        if isinstance(limit, str):
            return self._stalled(round(self._activity.still_seconds)) if self._auto_finds_a_hang() else None
        if limit:
            return self._stalled(limit) if self._files_are_still_for(limit) else None
        if limit is None and not self._warned and self._files_are_still_for(_WARNING_SECONDS):
            message = f"nothing was printed or written for {duration(_WARNING_SECONDS)}"
            self._warn(f"{message}. Set stall_timeout to end a run that hangs.")
        return None

    def _stalled(self, seconds: float) -> Failure:
        stage = self.stage
        is_auto = isinstance(stage.stage.stall_timeout, str)
        what = "printed, and no rank was getting on," if is_auto else "printed or written"
        fix = "give stall_timeout a longer duration" if is_auto else "raise stall_timeout"
        hint = f"It may hang in a collective call, or wait for data. If such pauses are normal, {fix}."
        shown = stage.run.rank_log(stage.name, min(stage.offsets)).relative_to(stage.run.path)
        message = f"the run stalled: nothing was {what} for {duration(seconds)}"
        failure = Failure("stall", message, stage.name, hint=hint, log=str(shown))
        return with_culprit(stage, failure, take_stacks(stage, final=True))
