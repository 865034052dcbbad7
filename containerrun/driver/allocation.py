"""The Slurm job that the driver runs in: its time limit, and the ways in which Slurm ends it."""

import math
import os
import re
import time
from contextlib import suppress

from containerrun.backends import slurm
from containerrun.driver.control import Control
from containerrun.driver.running import Running
from containerrun.errors import Error
from containerrun.record import events, hints
from containerrun.record.diagnosis import because
from containerrun.record.history import STOPPED, Failure, Outcome, read_history
from containerrun.record.layout import BUILD, RunDir, write_whole
from containerrun.record.logs import read_end

REQUEUED = Outcome("requeued")
_SIGNAL_LEAD_SECONDS = 120
_FRUITLESS_REQUEUES = 3


def slurm_ending(run: RunDir, job: str, state: str, stage: str | None) -> Outcome | None:
    """How Slurm ended the job: by its state or, where that no longer or does not yet say, by its last words."""
    log = os.fsdecode(read_end(run.slurm_log, 1 << 16))
    words = "".join(re.findall(rf"\*\*\* JOB {job} ON .*", log)[-1:]) if state not in slurm.ENDED else ""
    if state in ("TIMEOUT", "DEADLINE") or "TIME LIMIT" in words:
        failure = because(Failure("timeout", f"Slurm job {job} reached its time limit", stage), hints.TIME_LIMIT)
    elif state == "PREEMPTED" or "PREEMPTION" in words:
        failure = because(Failure("preempted", f"Slurm job {job} was pre-empted", stage), hints.PREEMPTION)
    elif state in ("NODE_FAIL", "BOOT_FAIL") or "NODE FAILURE" in words:
        failure = Failure("node_lost", f"a node of Slurm job {job} failed", stage)
    elif state == "OUT_OF_MEMORY":
        failure = because(Failure("oom", f"Slurm job {job} ran out of memory", stage), hints.HOST_MEMORY)
    else:
        return STOPPED if state == "CANCELLED" or ("CANCELLED" in words and "DUE TO" not in words) else None
    return Outcome("failed", failure)


class Allocation:
    """`ours` says that we submitted the job, and so may requeue it."""

    def __init__(self, run: RunDir, *, ours: bool) -> None:
        settings = run.plan.config.slurm
        assert settings
        self._run, self._job = run, os.environ["SLURM_JOB_ID"]
        self.restarts = int(os.environ.get("SLURM_RESTART_COUNT", 0))
        self._may_requeue = ours and settings.requeue is not False
        self._requeue_at_limit = ours and bool(settings.requeue)
        self._signal, _, self._lead = settings.signal.partition("@")
        self._first_event = len(read_history(run).events)
        self._signal_at = self._stop_at = math.inf
        self._signalled = False
        self._read_limit()

    def _describe(self) -> dict[str, str]:
        with suppress(Error):
            return slurm.describe(self._job)
        return {}

    def _read_limit(self) -> None:
        """We keep the time ourselves: Slurm's own --signal may come a minute early."""
        if not (self._signal or self._requeue_at_limit) or not (fields := self._describe()):
            return
        limit, used = (slurm.seconds_of(fields.get(name, "")) for name in ("TimeLimit", "RunTime"))
        end = math.inf if limit is None or used is None else time.monotonic() + limit - used
        to_stop = min(max(stage.grace for stage in self._run.plan.stages) + 20, (limit or 0) / 4)
        if self._signal:
            lead = min(float(self._lead or _SIGNAL_LEAD_SECONDS + to_stop), (limit or 0) * (0.9 if self._lead else 0.5))
            self._signal_at, to_stop = end - lead, min(to_stop, lead / 2)
        self._stop_at = end - to_stop

    def must_stop(self, stages: list[Running]) -> bool:
        if not self._signalled and time.monotonic() >= min(self._signal_at, self._stop_at):
            self._read_limit()  # it may have been extended
            if time.monotonic() >= self._signal_at - 2:
                self._signalled = True
                events.append(self._run, "note", message=f"near the time limit: sending SIG{self._signal} to the ranks")
                for one in stages:
                    if not one.stage.background:
                        write_whole(one.jobs[0].folder.signal, self._signal + "\n")
        return time.monotonic() >= self._stop_at

    def was_cut_short(self, one: Running) -> bool:
        """Ranks that exit 0 after our signal have saved and left, unless they had reached their last step."""
        progress = (one.tracker and one.tracker.values) or {}
        finished = progress.get("total") is not None and progress.get("step") == progress["total"]
        return any(journal.signalled for journal in one.journals.values()) and not finished

    def time_is_up(self, stage: str | None) -> Failure:
        return because(Failure("timeout", f"Slurm job {self._job} neared its time limit", stage), hints.TIME_LIMIT)

    def explain(self, outcome: Outcome, control: Control, stage: str | None) -> Outcome:
        """The outcome, unless it is only what Slurm's ending of the job looks like from inside."""
        if outcome.state == "succeeded" or control.stop_requested:
            return outcome
        fields = self._describe()
        state = fields.get("JobState", "")
        if int(fields.get("Restarts", 0)) > self.restarts or state in slurm.WAITING:
            return REQUEUED
        if fields.get("Reason") == "TimeLimit" or fields.get("PreemptTime", "None")[:1].isdigit():
            state = "TIMEOUT" if fields["Reason"] == "TimeLimit" else "PREEMPTED"
        if control.terminated or state not in ("RUNNING", ""):
            return slurm_ending(self._run, self._job, state, stage) or STOPPED
        if self._signalled and outcome.failure and outcome.failure.kind in ("exit", "signal"):
            return Outcome("failed", self.time_is_up(stage))
        return outcome

    def _made_headway(self) -> bool:
        return any(
            event.get("further") or (event["event"] == "stage_ended" and event["succeeded"] and event["stage"] != BUILD)
            for event in read_history(self._run).events[self._first_event :]
        )

    def requeue_after(self, outcome: Outcome) -> bool:
        """Have the job start again if that is the cure, and say whether it will."""
        failure = outcome.failure
        if outcome == REQUEUED:
            reason = "Slurm requeued the job"
        elif failure and failure.cause == hints.TIME_LIMIT and self._requeue_at_limit and self._made_headway():
            reason = failure.message
        elif failure and failure.kind in ("node_lost", "preempted") and self._may_requeue:
            if not self._made_headway() and self.restarts >= _FRUITLESS_REQUEUES:
                return False
            reason = failure.message
        else:
            return False
        # Recorded first: the requeue ends this process.
        events.append(self._run, "requeued", job=self._job, reason=reason)
        try:
            if outcome != REQUEUED and self._describe().get("JobState") in slurm.ENDED:
                return False
            if outcome != REQUEUED:
                slurm.command(["scontrol", "requeue", self._job])
        except Error as error:
            events.append(self._run, "warning", message=str(error))
            return int(self._describe().get("Restarts", 0)) > self.restarts
        return True
