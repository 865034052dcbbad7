"""Whether a stage has stalled, under a fixed `stall_timeout` or under "auto"."""

import time
from concurrent.futures import Future
from threading import Thread

from containerrun import log
from containerrun.analysis.hangs import AutoStall
from containerrun.analysis.stacks import Stacks
from containerrun.driver.culprit import take_stacks, with_culprit
from containerrun.driver.silence import WARNING_SECONDS, StallDetector
from containerrun.driver.stage import StageRun
from containerrun.finalize import notify
from containerrun.record import event_log, events
from containerrun.record.states import Failure
from containerrun.text import duration


def _look_in_background(stage: StageRun) -> Future[Stacks]:
    """A look takes seconds, and the watch goes on."""
    future: Future[Stacks] = Future()

    def look() -> None:
        try:
            future.set_result(take_stacks(stage, final=False))
        except Exception as error:
            future.set_exception(error)

    Thread(target=look, daemon=True).start()
    return future


class StallWatch:
    """Of one stage, for as long as it is in the foreground."""

    def __init__(self, stage: StageRun) -> None:
        self.stage, self._files = stage, StallDetector(stage.run)
        self._auto = AutoStall(time.monotonic())
        self._look: Future[Stacks] | None = None
        self._warned = False

    def heard(self) -> None:
        self._files.heard()
        self._auto.heard(time.monotonic(), has_stepped=bool(self.stage.tracker and self.stage.tracker.advanced))
        self._look = None

    def _files_are_still_for(self, seconds: float) -> bool:
        stage = self.stage
        machines = [stage.executor.machine(task.node) for task in stage.tasks]
        return self._files.has_lasted(seconds, machines, stage.checkpoints.watched_folders if stage.checkpoints else [])

    def _warn(self, message: str) -> None:
        if not self._warned:
            self._warned = True
            event_log.append(self.stage.run, events.Warned(message))
            notify.tell_of_silence(self.stage.run, message)

    def _auto_finds_a_hang(self) -> bool:
        now, auto, look = time.monotonic(), self._auto, self._look
        if not look and auto.wants_a_look(now):
            self._look = _look_in_background(self.stage)
        if not (look and look.done()):
            return False
        self._look = None
        if auto.is_hang(now, look.result(), files_changed=not self._files_are_still_for(0)):
            return True
        log.info("silent for %.0fs, which is not yet a hang", auto.silence(now))
        if auto.silence(now) > 2 * WARNING_SECONDS:
            self._warn(f"nothing was printed for {duration(auto.silence(now))}. `containerrun stacks` shows why.")
        return False

    def failure(self) -> Failure | None:
        limit = self.stage.stage.stall_timeout
        if isinstance(limit, str):
            return self._stalled(round(self._auto.silence(time.monotonic()))) if self._auto_finds_a_hang() else None
        if limit:
            return self._stalled(limit) if self._files_are_still_for(limit) else None
        if limit is None and not self._warned and self._files_are_still_for(WARNING_SECONDS):
            message = f"nothing was printed or written for {duration(WARNING_SECONDS)}"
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
