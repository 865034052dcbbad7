"""Checks a run against Slurm, asks Slurm how it is, and reaches its nodes."""

import os
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from shlex import join
from typing import Any

from containerrun.backends.base import (
    UNWATCHED,
    Alive,
    Executor,
    Gone,
    Placement,
    Scheduler,
    SiteSetup,
    Terminal,
    gone_with_its_host,
)
from containerrun.backends.slurm import commands as slurm
from containerrun.backends.slurm import ownership, seats, site
from containerrun.backends.slurm.allocation import slurm_ending, slurm_words
from containerrun.backends.slurm.batch_script import (
    batch_script,
    check_request,
    interactive_flags,
    overriding_variables,
)
from containerrun.backends.slurm.executor import SlurmExecutor
from containerrun.backends.slurm.submission import SlurmBatch
from containerrun.config.schema import Run
from containerrun.errors import Error, Findings, Refusal, Unreachable
from containerrun.gpu.cards import GpuRequest, Wanted
from containerrun.machines.interactive import has_terminal, run_here
from containerrun.machines.local import LocalMachine
from containerrun.nodes.node import Node
from containerrun.nodes.probes import OK, Finding, ask
from containerrun.nodes.runtimes.base import missing_file
from containerrun.nodes.runtimes.registry import check_runtime_settings
from containerrun.nodes.task import Task, active_tasks
from containerrun.plan import suggested
from containerrun.plan.bind import late
from containerrun.plan.data.shards import Scan
from containerrun.plan.model import Plan
from containerrun.record import events, heartbeat, requests
from containerrun.record.history import History
from containerrun.record.layout import RunDir, example_run_dir
from containerrun.record.processes import this_host
from containerrun.record.states import STOPPED, Failure, State, failed
from containerrun.text import counted, some

_THROUGH_SLURM = "CONTAINERRUN_THROUGH_SLURM"


def _check_allocation(plan: Plan) -> None:
    job, leave = os.environ["SLURM_JOB_ID"], "To submit a job instead, unset SLURM_JOB_ID."
    listed = slurm.Queue().find(job) if job.isdecimal() else None
    if not listed or listed.state != "RUNNING":
        raise Error(f"slurm: SLURM_JOB_ID names job {job}, which is not running. {leave}")
    fields = slurm.describe(job)
    if (nodes := int(fields["NumNodes"].partition("-")[0])) < plan.config.nodes:
        raise Error(f"nodes: the run needs {plan.config.nodes}, but this allocation has {nodes}. {leave}")


def _check_submission(script: str, findings: Findings) -> None:
    try:
        slurm.submit(script, overriding_variables(script), test_only=True)
    except Refusal as error:
        # The trial also fails while nodes are down or busy, when the job itself would be queued.
        if not (found := re.search(r"allocation failure: (Requ\w+ node.*)", error.said)):
            raise
        findings.warn(f"slurm: the job cannot start as the cluster is now: {found[1]}.")


def _check_site(plan: Plan, findings: Findings) -> None:
    site.cluster_name()  # with the controller down, this is the only question that has to time out
    if plan.config.gpus and not site.schedules_gpus():
        findings.warn(
            "slurm: this cluster does not schedule GPUs, so the run takes free cards of whichever nodes it gets. "
            'Choose nodes that have them with slurm.partition, and keep other jobs off with options = ["--exclusive"].'
        )


def _cluster() -> str:
    version = slurm.command(["sbatch", "--version"]).strip()
    rows = [row.split() for row in slurm.command(["sinfo", "-h", "-o", "%R %a"]).splitlines()]
    if not (partitions := list(dict.fromkeys(row[0] for row in rows if row[1:] == ["up"]))):
        raise Error("no partition is up. See `sinfo`, and ask the cluster's administrators.")
    return f"{version}, {counted(len(partitions), 'partition')}: {some(partitions, 6)}"


def _ended(run: RunDir, history: History, job: str, state: str) -> Gone:
    """Say how a job ended. `state` is empty once Slurm has forgotten the job, which takes it five minutes."""
    words = slurm_words(run, history)
    ending = slurm_ending(words, job, state, history.stage)
    if not ending and not history.driver:
        requeued = any(isinstance(event, events.Requeued) for event in history.since(events.Submitted))
        if not state and (requeued or not words):  # it left the queue without starting
            ending = STOPPED
        elif not requeued:
            said = " ".join(words.split()[-40:]) or "it wrote no output"
            hint = "Check that the nodes see run_root and containerrun's Python at the same paths as this machine."
            ending = failed(Failure("start", f"Slurm job {job} could not start: {said}", hint=hint))
    why = f"Slurm job {job} ended with no outcome ({state or 'forgotten'}): see {run.slurm_log}"
    # Otherwise a SIGTERM was Slurm tidying up after a driver that died.
    was_stopped = STOPPED in (ending, history.verdict) or requests.is_asked_to_stop(run.stop_request)
    return Gone(ending, why, sigterm_means_stop=was_stopped)


def _try_submitting(plan: Plan) -> str:
    findings = Findings()
    check_runtime_settings(plan, findings)
    SlurmScheduler(plan).check(plan.config.gpus, {}, findings, lenient=False)
    findings.refuse()
    return " ".join([f"{plan.name}'s job is accepted.", *findings.warnings])


class _SlurmSetup(SiteSetup):
    def count_gpus(self, config: Run, *, by_hand: bool) -> int:
        raise Error('gpus: under Slurm "all" cannot be known before the job starts. Give a count, as in gpus = 8.')

    def doctor(self, plans: list[Plan]) -> Iterator[Finding]:
        yield (cluster := ask("Slurm", _cluster, plans))
        for plan in plans if cluster.verdict == OK else ():
            yield ask("Slurm", partial(_try_submitting, plan), [plan])

    def cron_settings(self, plan: Plan) -> dict[str, Any]:
        return {name: value for name, value in os.environ.items() if re.match("SBATCH_|SLURM_CONF$", name)}


class _SlurmTerminal(Terminal):
    def __init__(self, plan: Plan) -> None:
        self.plan = plan

    def on_a_node(self, words: list[str], say: Callable[[str], None]) -> int | None:
        if slurm.in_allocation() and "SLURMD_NODENAME" in os.environ:
            return None
        flags = ["--overlap"] if slurm.in_allocation() else interactive_flags(self.plan)
        argv = ["srun", "--nodes=1", "--ntasks=1", "--export=ALL", "--mpi=none", *flags, *["--pty"] * has_terminal()]
        say(f"Asking Slurm for a node: {join(argv)}")
        return run_here([*argv, sys.executable, "-m", "containerrun", *words], {})

    def shell_node(self) -> Node:
        if not slurm.in_allocation():
            shell = suggested.command(self.plan.file, "shell", str(self.plan.identity))
            raise Error(
                f"{self.plan.name} runs under Slurm, and a shell here would not be on one of its nodes. Get a node "
                f"with `srun --pty [OPTIONS] {shell}`, or stay here with --set slurm=false --set gpus=0."
            )
        return Node(self.plan, 0, LocalMachine())

    def exec(
        self, run: RunDir, history: History, task: Task, command: tuple[str, ...], enter: Callable[[Node], int]
    ) -> int:
        host, has_hopped = history.gpus[task.node].host, os.environ.pop(_THROUGH_SLURM, "")
        if host == this_host():
            return enter(Node(self.plan, task.node, LocalMachine()))
        if has_hopped or not (allocation := history.last(events.AllocationEntered)):
            raise Error(f"{run.label} runs on {host}. Run this command there.")
        ownership.check_cluster(allocation.job, allocation.cluster)
        argv = ["srun", f"--jobid={allocation.job}", "--overlap", "--nodes=1", "--ntasks=1", f"--nodelist={host}"]
        argv += ["--job-name=exec", "--export=ALL", "--quiet", "--cpu-bind=none", "--mpi=none", "--chdir=/"]
        argv += ["--pty"] * has_terminal()
        words = ["exec", str(run.path), "--node", str(task.node), "--", *command]
        return run_here([*argv, sys.executable, "-m", "containerrun", *words], {_THROUGH_SLURM: "1"})


class SlurmScheduler(Scheduler):
    setup = _SlurmSetup()
    has_time_limit = True
    passing_variables = ("SLURM_JOB",)

    def __init__(self, plan: Plan, peer: Scheduler | None = None) -> None:
        super().__init__(plan, peer)
        self._queue: slurm.Queue = peer._queue if isinstance(peer, SlurmScheduler) else slurm.Queue()
        self.batch, self.terminal = SlurmBatch(self._queue), _SlurmTerminal(plan)
        self._signs: object = None
        self._has_cancelled = False

    def check(self, gpus: Wanted, scans: dict[str, Scan], findings: Findings, *, lenient: bool) -> None:
        plan, example = self.plan, example_run_dir(self.plan)
        for image in {stage.image for stage in plan.stages if stage.names_image_file}:
            if image and not os.path.exists(image):
                findings.add(missing_file(image))
        with findings.asking_cluster(lenient=lenient):
            script = batch_script(plan, str(example.path), str(example.slurm_log))
            if self.batch.queues:
                check_request(plan, findings)
                _check_site(plan, findings)
                _check_submission(script, findings)
            else:
                _check_allocation(plan)

    def dry_run(self, gpus: GpuRequest, findings: Findings) -> Placement:
        findings.unchecked.append("the nodes' GPUs and images, which are found inside the job.")
        run = RunDir(f"{self.plan.config.run_root}/{late('run_id')}")
        script = batch_script(self.plan, str(run.path), str(run.slurm_log)) if self.batch.queues else None
        return Placement([], {}, [], batch_script=script)

    def executor(self, run: RunDir) -> Executor:
        return SlurmExecutor(run)

    def describe(self, run: RunDir, history: History) -> Alive | Gone:
        if not history.slurm_job:
            return self._in_users_job(run, history)
        try:
            return self._in_our_job(run, history, history.slurm_job)
        except ownership.OutOfSight:
            raise
        except Unreachable:
            if heartbeat.age(run) < heartbeat.SILENT_SECONDS:
                return Alive()
            raise

    def _in_our_job(self, run: RunDir, history: History, job: str) -> Alive | Gone:
        signs = (history.driver, history.driver and heartbeat.age(run) < 12)
        if self._signs not in (None, signs):
            self._queue.hurry()
        self._signs, listed = signs, ownership.find_job(self._queue, run, history)
        if (seat := seats.seat_of(history)) and not history.driver and requests.is_asked_to_stop(run.stop_request):
            return Gone(STOPPED)  # the job goes on for the others
        if seat and seats.is_gone(seat):
            return _ended(run, history, job, "")
        if listed and listed.state in slurm.WAITING:
            return Alive(State.QUEUED, listed.reason if listed.reason != "None" else None)
        if listed and listed.state in ("SUSPENDED", "STOPPED"):
            return Alive(reason=f"Slurm has suspended job {job}")
        if listed and listed.state not in slurm.ENDED:
            return Alive()
        return _ended(run, history, job, listed.state if listed else "")

    def _in_users_job(self, run: RunDir, history: History) -> Alive | Gone:
        """Describe a run with no driver, in an allocation that we did not submit."""
        if start := history.last(events.AllocationEntered):
            ownership.check_cluster(start.job, start.cluster)
            if os.environ.get("SLURM_JOB_ID") == start.job and slurm.restarts() > start.restarts:
                return _ended(run, history, start.job, "PREEMPTED")  # we are in the job's next start
            state = listed.state if (listed := self._queue.find(start.job)) else ""
            if state in ("", *slurm.ENDED, *slurm.WAITING):
                return _ended(run, history, start.job, "PREEMPTED" if state in slurm.WAITING else state)
        executor, tasks = self.executor(run), active_tasks(run, history)
        executor.attach(tasks)
        return gone_with_its_host(history, run) or (UNWATCHED if executor.poll(tasks).running else Gone())

    def cancel(self, run: RunDir, history: History, state: State, *, overdue: bool) -> bool:
        if not history.slurm_job:
            return state == State.UNREACHABLE and overdue and not (history.driver and history.driver.is_alive)
        if seats.seat_of(history):
            if overdue and not requests.is_asked(run.stop_request, seats.ABANDONED):
                requests.post(run.stop_request, seats.ABANDONED)
        elif not self._has_cancelled and (state == State.QUEUED or overdue):
            try:
                if ownership.find_job(self._queue, run, history):
                    slurm.command(["scancel", history.slurm_job])
                self._has_cancelled = True
            except Unreachable as error:
                if overdue:
                    raise error.reworded(f"{run.label} has been asked to stop, but is not cancelled: {error}") from None
            self._queue.hurry()
        return False

    def cleanup(self, run: RunDir, history: History) -> None:
        executor = self.executor(run)
        for task in active_tasks(run, history):  # a container outlives a job that was killed
            executor.stop(task)
