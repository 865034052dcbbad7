"""Follows the Slurm job that the driver runs in: its time limit, and the ways in which Slurm ends it.

Ranks that can be asked save before the limit. With `requeue` or `signal`, the ranks are also stopped ahead of it: by
`grace` and 20 seconds, or a quarter of the limit if that is less. `signal` comes two minutes before that, unless it
gives its own time. A save that is under way has until 10 seconds before the limit.

The job requeues itself at its limit only if it has got further. A requeue after a limit or a pre-emption uses no
retry.
"""

import math
import os
import re
import time

from msgspec.structs import replace

from containerrun.backends.base import Allocation, made_headway, may_requeue_after_loss
from containerrun.backends.slurm import commands as slurm
from containerrun.backends.slurm import seats
from containerrun.backends.slurm.batch_script import overriding_variables
from containerrun.backends.slurm.step import wait_for_controller
from containerrun.checkpoints.asking import Listeners
from containerrun.diagnosis import hints
from containerrun.diagnosis.blame import because
from containerrun.errors import Error, Refusal, Unreachable
from containerrun.log import passed_over
from containerrun.logs.files import read_range
from containerrun.nodes.task import Task
from containerrun.record import event_log, events, requests
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir, size_of, text_of
from containerrun.record.processes import ProcessId
from containerrun.record.states import STOPPED, Failure, Outcome, State, failed
from containerrun.trainers.in_rank.asked import STOP
from containerrun.trainers.in_rank.shield import NOTICE, SHIELDED

REQUEUED = Outcome(State.REQUEUED)
_SIGNAL_LEAD_SECONDS = 120
_NEAR_END_SECONDS, _STALE_SECONDS = 5, 600


def slurm_words(run: RunDir, history: History) -> str:
    """What the job has printed since it was last submitted or started. Earlier jobs wrote to the same file."""
    starts = (event for event in history.events if isinstance(event, events.Submitted | events.AllocationEntered))
    start = max((event.slurm_log_size for event in starts), default=0)
    own = os.fsdecode(read_range(run.slurm_log, max(start, size_of(run.slurm_log) - (1 << 16)), 1 << 16))
    return own + text_of(seat.with_name(seats.LOG)) if (seat := seats.seat_of(history)) else own


def slurm_ending(log: str, job: str, state: str, stage: str | None) -> Outcome | None:
    """How Slurm ended the job: by its state or, where that no longer or does not yet say, by its last words."""
    job_id = r"\d+" if "_" in job else job  # in its log, an array's task goes by an id of its own
    words = "".join(re.findall(rf"\*\*\* JOB {job_id} ON .*", log)[-1:]) if state not in slurm.ENDED else ""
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
    return failed(failure)


def _nodes_left(history: History) -> int:
    """How many nodes the run has left since it last got further."""
    return sum(isinstance(event, events.Requeued) and bool(event.excluded) for event in history.since_headway())


def _host_names(nodes: str) -> list[str]:
    return slurm.command(["scontrol", "show", "hostnames", nodes]).split() if nodes not in ("", "(null)") else []


def _exclusion(run: RunDir, fields: dict[str, str], rank: int) -> tuple[str, str]:
    """Slurm's name for the node, and all that the job is to stay off. Raises Error if it has nowhere to go."""
    node = _host_names(os.environ["SLURM_JOB_NODELIST"])[rank]
    if fields.get("Requeue") == "0":
        raise Error("this site does not requeue jobs unless asked. Set slurm.requeue = true.")
    if node in _host_names(fields.get("ReqNodeList", "")):
        raise Error(f"slurm.options ask for {node} by name. Leave the choice of nodes to Slurm.")
    excluded, script = ",".join([*_host_names(fields.get("ExcNodeList", "")), node]), text_of(run.batch_script)
    try:
        slurm.command(["sbatch", "--test-only", f"--exclude={excluded}"], script, overriding_variables(script))
    except Refusal as error:
        # Other refusals pass: nodes that are down, or a site that takes no submissions from its nodes.
        if re.search("node configuration is not available|Node count specification invalid", error.said):
            raise Error(f"without {excluded}, the partition has too few nodes that fit it.") from None
    return node, excluded


def _exclude(run: RunDir, job: str, nodes: str) -> None:
    """Keep the requeued job off these nodes.

    Slurm takes this only of a job that waits. A requeued one waits until we have gone, and some seconds more.
    """
    for tries_left in reversed(range(3)):  # the SIGTERM that ends the job may hit scontrol too
        try:
            slurm.command(["scontrol", "update", f"JobId={job}", f"ExcNodeList={nodes}"])
            return
        except Error as error:
            if not tries_left:
                event_log.append(run, events.Warned(f"the job may get {nodes} again: {error}"))
            time.sleep(0.2)


class SlurmAllocation(Allocation):
    explains_sigterm = True

    def __init__(self, run: RunDir) -> None:
        settings = run.plan.config.slurm
        assert settings
        job, submitted = os.environ["SLURM_JOB_ID"], read_history(run).slurm_job
        ours = slurm.is_this_job(submitted)  # we may requeue only a job that we submitted
        self._run, self._job = run, submitted if submitted and ours else job
        self._ours, self.restarts = ours, slurm.restarts()
        self._may_requeue, self._is_shared = ours and settings.requeue is not False, seats.seat_of(read_history(run))
        self.replaces_nodes = self._may_requeue and not self._is_shared
        cluster = os.environ.get("SLURM_CLUSTER_NAME", "")
        event_log.append(run, events.AllocationEntered(job, self.restarts, size_of(run.slurm_log), cluster))
        self._requeue_at_limit = ours and bool(settings.requeue)
        self._signal, _, self._lead = settings.signal.partition("@")
        self._signal_at = self._stop_at = self._kill_at = self._saved_by = self._limit = math.inf
        self._ask_again_at = self._read_at = -math.inf
        self._signal_is_past = self._signalled = False
        if self._signal or self._requeue_at_limit:
            self._read_limit()

    def _describe(self) -> dict[str, str]:
        with passed_over(Error):
            return slurm.describe(self._job)
        return {}

    def _read_limit(self) -> None:
        """Work out when to signal, stop and kill the ranks. Slurm's own --signal may come a minute early."""
        self._read_at = time.monotonic()
        if not (fields := self._describe()):
            self._ask_again_at = time.monotonic() + 30
            return
        self._ask_again_at = math.inf
        limit, used = slurm.limit_and_used(fields)
        end = math.inf if limit is None or used is None else time.monotonic() + limit - used
        to_stop = min(max(stage.grace for stage in self._run.plan.stages) + 20, (limit or 0) / 4)
        if self._signal:
            lead = min(float(self._lead or _SIGNAL_LEAD_SECONDS + to_stop), (limit or 0) * (0.9 if self._lead else 0.5))
            self._signal_at, to_stop = end - lead, min(to_stop, lead / 2)
        self._limit, self._saved_by = limit or math.inf, end - min(10, to_stop / 3)
        if self._signal or self._requeue_at_limit:  # otherwise ranks that cannot be asked have all of the time
            self._stop_at, self._kill_at = end - to_stop, self._saved_by

    def limit_seconds(self) -> float:
        if time.monotonic() >= self._ask_again_at:
            self._read_limit()
        return self._limit

    def seconds_left(self) -> float:
        return self._saved_by - time.monotonic()

    def ends_within(self, seconds: float) -> bool:
        # The limit may have been changed since. Near the end that is worth a question, but not one at every turn.
        if time.monotonic() - self._read_at > (_NEAR_END_SECONDS if self.seconds_left() <= seconds else _STALE_SECONDS):
            self._read_limit()
        return self.seconds_left() <= seconds

    def has_notice(self, task: Task) -> bool:
        return requests.is_asked(task.folder.stop, NOTICE)

    def signal_due(self) -> str:
        if not (self._signal or self._requeue_at_limit):
            return ""
        if time.monotonic() >= self._ask_again_at and self._stop_at == math.inf:
            self._read_limit()  # the controller was down when the job began
        if self._signal_is_past or time.monotonic() < min(self._signal_at, self._stop_at):
            return ""
        self._read_limit()  # it may have been extended
        self._signal_is_past = time.monotonic() >= self._signal_at - 2
        return self._signal if self._signal_is_past else ""

    def send_signal(self, name: str, task: Task) -> None:
        if (handled := text_of(task.folder.path / SHIELDED)) and f"SIG{name}" not in handled.split():
            return  # they would only die of it, and are asked to save instead
        self._signalled = True
        event_log.append(self._run, events.Note(f"near the time limit: sending SIG{name} to the ranks"))
        requests.ask_to_signal(task.folder.stop, name)

    def is_over(self) -> bool:
        return time.monotonic() >= self._stop_at

    def is_nearly_gone(self) -> bool:
        return time.monotonic() >= self._kill_at

    def time_limit_failure(self, stage: str | None) -> Failure:
        message = f"Slurm job {self._job} neared its time limit"
        message += f", and the ranks ended after SIG{self._signal} with no last step in their log" * self._signalled
        failure = because(Failure("timeout", message, stage), hints.TIME_LIMIT)
        stuck = "A job requeues itself only after a new checkpoint or stage. Raise slurm.time, or save more often."
        return replace(failure, hint=stuck) if self._requeue_at_limit else failure

    def explain(self, outcome: Outcome, stage: str | None, *, stop_requested: bool, terminated: bool) -> Outcome:
        history = read_history(self._run)
        if history.driver != ProcessId.of(os.getpid()):
            raise SystemExit(1)  # we were cut off, and the record now belongs to the job's next start
        if stop_requested and outcome.failure and outcome.failure.kind == "start":
            outcome = STOPPED
        # In the user's own job, Slurm's SIGTERM also reaches `up`, which takes it for a request to stop.
        if outcome.state == State.SUCCEEDED or (stop_requested and self._ours):
            return outcome
        fields = self._describe()
        state = fields.get("JobState", "")
        if int(fields.get("Restarts", 0)) > self.restarts or state in slurm.WAITING:
            if self._ours:
                return REQUEUED
            state = "PREEMPTED"
        elif fields.get("PreemptTime", "None")[:1].isdigit():
            state = "PREEMPTED"
        else:  # while the job is completing, only its reason says how it ended
            state = {"TimeLimit": "TIMEOUT", "NodeDown": "NODE_FAIL"}.get(fields.get("Reason", ""), state)
        if terminated or state not in ("RUNNING", ""):
            return slurm_ending(slurm_words(self._run, history), self._job, state, stage) or STOPPED
        if self._signalled and outcome.failure and outcome.failure.kind in ("exit", "signal"):
            return failed(self.time_limit_failure(stage))
        return outcome

    def _goes_on_by_retries(self, failure: Failure) -> bool:
        """Tell whether ranks with `retries` have acted on the request to save. With no key, a limit may be a budget."""
        run = self._run
        stage = run.plan.stage_or_main(failure.stage)
        if not (self._may_requeue and stage.retries):
            return False
        return STOP in Listeners(run, read_history(run).attempt, stage.name).look().latest

    def _is_cured_by_requeue(self, failure: Failure) -> bool:
        if failure.cause == hints.TIME_LIMIT:
            return (self._requeue_at_limit or self._goes_on_by_retries(failure)) and made_headway(self._run)
        if failure.kind == "node_lost":
            return self._may_requeue and may_requeue_after_loss(self._run, self.restarts)
        return failure.kind == "preempted" and self._may_requeue

    def requeue_after(self, outcome: Outcome) -> bool:
        """Have the job start again if that is the cure, and say whether it will."""
        if outcome == REQUEUED:
            is_preempted = "DUE TO PREEMPTION" in slurm_words(self._run, read_history(self._run))
            reason = f"Slurm {'pre-empted and ' * is_preempted}requeued the job"
            event_log.append(self._run, events.Requeued(job=self._job, reason=reason))
            return True
        if not (failure := outcome.failure):
            return False
        is_bad_card = failure.cause == hints.GPU_FAULT and self.replaces_nodes
        if not (is_bad_card or self._is_cured_by_requeue(failure)):
            return False
        fields = self._describe()
        # Only during its notice is a pre-empted job still running. Later, the site has chosen to cancel it.
        states = ("RUNNING",) if failure.kind == "preempted" else ("RUNNING", "COMPLETING")
        if fields.get("JobState", "RUNNING") not in states:
            return False
        if is_bad_card:
            return self._leave_node(failure)
        return fields.get("Requeue") != "0" and self._requeue(events.Requeued(job=self._job, reason=failure.message))

    def _requeue(self, event: events.Requeued) -> bool:
        event_log.append(self._run, event)  # first, as the requeue ends this process
        if self._is_shared:
            return True  # the job sees to it, once its other runs have left too
        while True:
            try:
                slurm.command(["scontrol", "requeue", self._job])
                return True
            except Unreachable as error:
                event_log.append(self._run, events.Warned(str(error)))
                while not slurm.answers():
                    if requests.is_asked_to_stop(self._run.stop_request):
                        return True
                    time.sleep(1)
                # If it was we who were cut off, Slurm has requeued the job by itself.
                fields = self._describe()
                if int(fields.get("Restarts", 0)) > self.restarts or fields.get("JobState") != "RUNNING":
                    return True
            except Error as error:
                event_log.append(self._run, events.Warned(str(error)))
                return int(self._describe().get("Restarts", 0)) > self.restarts

    def _leave_node(self, failure: Failure) -> bool:
        """Requeue the job without the node that has a bad card. That is a retry, and is counted as one."""
        run = self._run
        stage = run.plan.stage_or_main(failure.stage)
        if failure.node is None or _nodes_left(read_history(run)) >= stage.retries:
            return False
        if not wait_for_controller(run):
            return False
        try:
            node, excluded = _exclusion(run, slurm.describe(self._job), failure.node)
        except Error as error:
            event_log.append(run, events.Warned(f"the job is not requeued without the bad card's node: {error}"))
            return False
        if not self._requeue(events.Requeued(self._job, f"{failure.message}; leaving out {node}", node)):
            return False
        _exclude(run, self._job, excluded)
        return True
