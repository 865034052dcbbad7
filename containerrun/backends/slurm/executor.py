"""Runs tasks on the nodes of a Slurm allocation, with one srun for each stage."""

import os
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import IO

import msgspec

from containerrun.backends.base import Executor, Poll, Site, TaskEnd, store_task
from containerrun.backends.slurm import commands as slurm
from containerrun.backends.slurm import job_cards, lease, site
from containerrun.backends.slurm.step import Step
from containerrun.errors import Error
from containerrun.gpu.cards import Gpu
from containerrun.log import passed_over
from containerrun.nodes.runtimes.base import Image, check_same_images
from containerrun.nodes.task import Task
from containerrun.plan.secrets import carrying
from containerrun.record import event_log, events, heartbeat, release, requests
from containerrun.record.history import read_history
from containerrun.record.journal import read_journal
from containerrun.record.layout import RunDir, TaskFolder, size_of
from containerrun.secrets.references import Secrets

REPORT_MARK = b"containerrun-report "
_SILENCE_SECONDS = 8
# They describe the user's own tasks. Ours is one a node, with all that the job has there.
_TASK_SHAPES = re.compile(
    r"(SLURM|SRUN)_((CPUS|TRES|GPUS)_PER_TASK|GPUS|GPU_BIND|NTASKS.*|NPROCS|CPU_BIND.*|DISTRIBUTION|LABELIO|EXACT)"
)


class Report(msgspec.Struct):
    """What one node found while preparing."""

    node: int
    host: str
    gpus: list[Gpu] = []
    images: dict[str, Image] = {}
    master_addr: str = ""
    ports: list[int] = []
    """One for the build and one for each stage, as stages may run at the same time."""
    error: str = ""


def allocated_nodes() -> list[str]:
    return slurm.command(["scontrol", "show", "hostnames", os.environ.get("SLURM_JOB_NODELIST", "")]).split()


def _outlast_earlier_attempt(run: RunDir, folders: list[TaskFolder]) -> None:
    """Wait for an earlier job's containers, perhaps on nodes that we no longer have. A live supervisor ticks."""
    deadline = time.monotonic() + max(stage.grace for stage in run.plan.stages) + 30
    silences = {folder: heartbeat.Silence() for folder in folders}
    while silences and time.monotonic() < deadline:
        for folder, silence in list(silences.items()):
            silence.look(tick := heartbeat.read(folder.lease.with_suffix(".seen")))
            if not tick.exists or read_journal(folder).done or silence.seconds > _SILENCE_SECONDS:
                del silences[folder]
        time.sleep(0.1 * bool(silences))
    for folder in folders:
        lease.end(folder, "")


def _check_images(run: RunDir, reports: list[Report]) -> None:
    known, first = read_history(run).images, reports[0]
    # Each node builds a Dockerfile for itself, and no two builds are alike.
    pulled = {stage.image_name for stage in run.plan.stages if not stage.dockerfile}
    images = {name: image for name, image in first.images.items() if name in pulled}
    for report in reports:
        check_same_images(first.host, images, report.host, report.images)
    for name in images:
        if name in known and first.images[name].id not in known[name].ids.values():
            event_log.append(run, events.Warned(f"the image {name} has changed since the last attempt"))


class SlurmExecutor(Executor):
    lease_seconds = 15

    def __init__(self, run: RunDir) -> None:
        self._run, self.plan = run, run.plan
        self.hosts: list[str] = []
        self._steps: dict[Task, Step] = {}
        self._holder: Step | None = None
        self._attached: set[Task] = set()
        self._leases: dict[Task, heartbeat.Silence] = {}

    @cached_property
    def _unbound(self) -> list[str]:
        """Give the flag that keeps our task, with all its ranks, from being pinned. Where none can be, srun warns."""
        with passed_over(Error):
            return ["--cpu-bind=none"] * site.binds_cpus()
        return ["--cpu-bind=none"]

    def _srun(
        self, nodes: int, name: str, task: list[str], output: IO[bytes] | None = None, *, tasks: Sequence[Task] = ()
    ) -> Step:
        # No --kill-on-bad-exit: the supervisors stop the ranks, and srun would hide the true exit code behind 143.
        argv = ["srun", f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1", f"--job-name={name}"]
        hosts = self.hosts[tasks[0].node if tasks else 0 :][:nodes]
        argv += [f"--nodelist={','.join(hosts)}", "--overlap", "--kill-on-bad-exit=0", "--wait=0"]
        argv += [
            "--export=ALL",
            f"--input={'all' if task[0] == 'hold' else 'none'}",
            "--mpi=none",
            "--quiet",
            "--chdir=/",
            *self._unbound,
        ]
        if "SLURM_GPUS" in os.environ:  # a total for the job, which srun would split unevenly among the tasks
            argv.append(f"--gpus-per-node={self.plan.config.gpus}" if self.plan.config.gpus else "--gres=none")
        argv += [*release.module_argv(self._run, "containerrun.backends.slurm.node_agent"), *task]
        env = {key: value for key, value in carrying(self.plan).items() if not _TASK_SHAPES.fullmatch(key)}
        return Step(self._run, argv, env, output, lambda: any(size_of(task.folder.journal) for task in tasks))

    def _release_cards(self) -> None:
        if self._holder:
            self._holder.release()
        self._holder = None

    def _ask_nodes(self, run: RunDir, attempt: int, count: int) -> list[Report]:
        # Unless Slurm has given the cards to this run alone, the agents stay, to keep their claims.
        are_ours = slurm.is_this_job(read_history(run).slurm_job) and "SLURM_JOB_GPUS" in os.environ
        mode = "hold" if self.plan.config.gpus and not are_ours else "prepare"
        self._release_cards()
        output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - it lives as long as the step
        step = self._holder = self._srun(count, mode, [mode, str(run.path), str(attempt), self.hosts[0]], output)
        while True:
            has_ended, said = step.poll() is not None, step.said()
            lines = (said if has_ended else said.rpartition(b"\n")[0]).splitlines()
            answers = sum(line.startswith(REPORT_MARK) for line in lines)
            has_lost_a_task = re.search(rb"srun: error: .*: tasks? \d", said)  # the others would hold on for ever
            if has_ended or (mode == "hold" and (answers >= count or has_lost_a_task)):
                break
            time.sleep(0.05)
            if requests.is_asked_to_stop(run.stop_request):  # a pull can take an hour
                step.terminate()
                raise Error("stopped while the nodes were getting ready")
        marked = [line.removeprefix(REPORT_MARK) for line in lines if line.startswith(REPORT_MARK)]
        reports = sorted((msgspec.json.decode(line, type=Report) for line in marked), key=lambda report: report.node)
        for report in reports:
            if report.error:
                raise Error(f"on {report.host}: {report.error}")
        if len(reports) < count:
            words = os.fsdecode(b" ".join([line for line in lines if line and not line.startswith(REPORT_MARK)][-4:]))
            fix = f" Each node must see {release.python()}." * ("execve" in words or "No module" in words)
            raise Error(f"srun could not start containerrun on every node: {words.rstrip('.')}.{fix}")
        return reports

    def prepare(self, attempt: int) -> Site:
        run = self._run
        self._steps.clear()
        self._leases.clear()
        self.hosts, count = allocated_nodes(), self.plan.config.nodes
        if len(self.hosts) < count:
            raise Error(f"nodes: the run needs {count}, but the allocation has {len(self.hosts)}. Lower it.")
        earlier = [TaskFolder(spec.parent) for spec in run.private.glob("attempt*/*/node*/job.json")]
        earlier = [folder for folder in earlier if not lease.has_ended(folder)]
        for folder in earlier:
            requests.ask_to_stop(folder.stop)
        if count > 1 and any(
            stage.runtime_kind.uses_image_files and "://" in stage.image for stage in self.plan.stages
        ):
            self._ask_nodes(run, attempt, 1)  # one pull serves every node
        reports = self._ask_nodes(run, attempt, count)
        _outlast_earlier_attempt(run, [folder for folder in earlier if not lease.has_ended(folder)])
        _check_images(run, reports)
        # On its own machine a name often resolves to loopback, so another node's answer is the better one.
        addresses = [report.master_addr for report in reversed(reports) if report.master_addr]
        address = next((found for found in addresses if not found.startswith("127.")), self.hosts[0])
        has_cards = any(report.gpus for report in reports) or job_cards.partition_has_cards()
        return Site(
            address if count > 1 else "127.0.0.1",
            shared=True,
            gpus={report.node: report.gpus for report in reports},
            images={report.node: report.images for report in reports},
            hosts={report.node: report.host for report in reports},
            has_cards={report.node: has_cards for report in reports},
            ports=iter(reports[0].ports),
        )

    def start(self, tasks: list[Task], secrets: Secrets, started: Callable[[Task], None]) -> None:
        for task in tasks:
            store_task(task)
            lease.offer(task.folder)
        first = tasks[0]
        step = self._srun(
            len(tasks), first.stage.lstrip("."), ["run", first.run_dir, str(first.attempt), first.stage], tasks=tasks
        )
        for task in tasks:
            self._steps[task] = step
            started(task)

    def attach(self, tasks: list[Task]) -> None:
        self._attached |= set(tasks)

    def poll(self, tasks: list[Task]) -> Poll:
        return Poll(list(filter(self._is_running, tasks)), self._silent_nodes())

    def _is_running(self, task: Task) -> bool:
        if task in self._attached:  # its srun is not our child, so only its lease can tell
            return lease.is_held(task.folder)
        step = self._steps.get(task)
        if step is None or step.poll() is not None or lease.has_ended(task.folder):
            self._leases.pop(task, None)
            return False
        if (renewal := heartbeat.read(task.folder.lease)).text != lease.WAITING:
            self._leases.setdefault(task, heartbeat.Silence()).look(renewal)
        return True

    def _silent_nodes(self) -> dict[int, float]:
        return {task.node: quiet.seconds for task, quiet in self._leases.items() if quiet.seconds > _SILENCE_SECONDS}

    def task_end(self, task: Task) -> TaskEnd:
        return TaskEnd(lease.problem(task.folder), vanished=not lease.has_ended(task.folder))

    def stop(self, task: Task) -> None:
        with passed_over(OSError):
            requests.ask_to_stop(task.folder.stop)

    def kill(self, task: Task) -> None:
        # A task that ended has been cleared by its own task. Otherwise srun ends the step, and the lease runs out.
        if task in self._steps and self._is_running(task):
            self._steps[task].terminate()

    def close(self) -> None:
        self._release_cards()
        for step in set(self._steps.values()):
            try:
                step.wait(2)
            except subprocess.TimeoutExpired:
                step.terminate()
