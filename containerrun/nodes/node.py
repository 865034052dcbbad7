"""Holds one node of a run: its machine, its runtimes, and the images and GPUs that the run has there."""

import os
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shlex import join, quote

from containerrun.config.schema import Run, Stage
from containerrun.errors import Error
from containerrun.gpu import cards
from containerrun.gpu.cards import Gpu, GpuRequest, GpusBusy
from containerrun.log import passed_over
from containerrun.machines import gpu_health
from containerrun.machines.base import Machine
from containerrun.machines.local import supervised_here
from containerrun.machines.ssh import POLL_PATIENCE, SshMachine
from containerrun.nodes.runtimes.base import RUN_VARIABLE, Image, Runtime
from containerrun.nodes.runtimes.registry import runtime_class
from containerrun.nodes.task import Task, bare_task, taken_gpus
from containerrun.nodes.task_files import ranks_secrets
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan
from containerrun.record import events, requests
from containerrun.record.history import History
from containerrun.record.journal import LAUNCHER, read_journal
from containerrun.record.layout import RunDir, size_of
from containerrun.record.processes import process_mark, this_host
from containerrun.secrets.references import Secrets
from containerrun.users import user_name


def gpu_candidates(machine: Machine, config: Run, wanted: cards.Wanted) -> tuple[list[Gpu], int]:
    return gpu_health.candidates(machine, config, wanted, lambda _: None)


class Node:
    def __init__(self, plan: Plan, rank: int, machine: Machine) -> None:
        self.plan, self.rank, self.machine = plan, rank, machine
        machine.runs_per_gpu = plan.config.runs_per_gpu
        self.gpus: list[Gpu] = []
        self.images: dict[str, Image] = {}
        self.shares_run_dir = True
        self.takes_copies = True
        """Of nodes that share a run directory with each other but not with us, only one does."""
        self._runtimes: dict[str, Runtime] = {}

    @property
    def sync_machine(self) -> SshMachine | None:
        """Return the machine if it has a run directory of its own, which we must copy to and from."""
        return self.machine if isinstance(self.machine, SshMachine) and not self.shares_run_dir else None

    @contextmanager
    def named(self) -> Iterator[None]:
        """Say in an error which host it is about."""
        try:
            yield
        except Error as error:
            host = self.machine.host
            raise error if error.host or not host else error.reworded(f"on {host}: {error}").about(host) from None

    def runtime(self, name: str) -> Runtime:
        if name not in self._runtimes:
            self._runtimes[name] = runtime_class(name)(self.plan, self.machine)
        return self._runtimes[name]

    @property
    def container_stages(self) -> list[Stage]:
        """List one stage for each image that this node needs."""
        mine = [stage for stage in self.plan.stages if self.rank in self.plan.nodes_of(stage) and stage.image_name]
        return list({stage.image_name: stage for stage in mine}.values())

    def _runtimes_in_use(self) -> list[Runtime]:
        return [self.runtime(name) for name in {stage.runtime for stage in self.container_stages}]

    def get_image(self, stage: Stage, progress: Progress, pinned_id: str = "") -> Image:
        runtime, name = self.runtime(stage.runtime), stage.image_name
        image = runtime.find_image(stage, pinned_id) or (runtime.find_image(stage) if pinned_id else None)
        if not image:
            runtime.fetch_image(stage, progress)
            image = runtime.find_image(stage)
        if not image:
            raise Error(f"image: {name} is still missing after fetching it. Check its name.")
        self.images[name] = image = image._replace(skipped_entrypoint=runtime.skipped_entrypoint(stage, image.id))
        return image

    @property
    def host_name(self) -> str:
        return self.machine.host or this_host()

    def get_images(
        self, known: Mapping[str, events.ImageUsed], progress: Progress, builder: "Node | None" = None, *, exact: bool
    ) -> None:
        """Have each stage's image, and prefer the `known` ones of an earlier attempt. If `exact`, no other will do.

        A Dockerfile's image is copied from the `builder`, since two builds of it differ.
        """
        for stage in (stage for stage in self.container_stages if stage.image_name not in self.images):
            name, runtime = stage.image_name, self.runtime(stage.runtime)
            own_id = known[name].ids.get(self.host_name, "") if name in known else ""
            wanted = own_id or (known[name].id if name in known else "")
            if stage.dockerfile and builder and builder is not self:
                here = runtime.find_image(stage, wanted)
                if not here or here.content != builder.images[name].content:
                    progress(f"copying the image to {self.machine.host}")
                    runtime.copy_image(stage, builder.runtime(stage.runtime))
            if self.get_image(stage, progress, wanted).id != own_id and own_id and exact:
                raise Error(
                    f"--resume: the run's image {name} ({own_id[:19]}) is gone. Start a new run from its checkpoint."
                )

    def gpu_users(self, pool: list[Gpu], *, granted: bool = False) -> dict[str, str]:
        """Say, by UUID, who is in this run's way on each card."""
        users: dict[str, str] = {}
        for runtime in () if granted else self._runtimes_in_use():
            with passed_over(Error):
                users |= runtime.gpu_users()
        users |= supervised_here() if granted else self.machine.gpu_users(pool)
        each = self.plan.config.runs_per_gpu
        shared = self.machine.shared_gpus(pool) if each > 1 else {}
        return {uuid: user for uuid, user in users.items() if not (uuid in shared and shared[uuid].admits(each))}

    def free_gpus(self, request: GpuRequest) -> tuple[list[Gpu], int]:
        """Return the cards that could be taken now, and how many are needed. Raises GpusBusy if too few are free."""
        pool, count = gpu_candidates(self.machine, self.plan.config, request.wanted)
        users = (request.kept or {}) | self.gpu_users(pool, granted=request.granted)
        free = [gpu for gpu in pool if gpu.uuid not in users]
        if len(free) >= count:
            return free, count
        if not (request.share or (self.plan.config.allow_busy_gpus and not request.patience)):
            raise cards.too_busy(pool, count, users)
        return pool if isinstance(request.wanted, list) else free + [gpu for gpu in pool if gpu not in free], count

    @property
    def holder(self) -> str:
        if self.plan.config.runs_per_gpu > 1:
            return f"containerrun runs of user {user_name(os.getuid())}, which share it by runs_per_gpu"
        return f"containerrun {self.plan.identity} of user {user_name(os.getuid())}, from {self.plan.file}"

    def take_gpus(self, request: GpuRequest) -> None:
        request = request._replace(share=request.share or self.plan.config.allow_busy_gpus)
        deadline = time.monotonic() + request.patience
        while request.wanted and not self.gpus:
            may_wait = time.monotonic() < deadline
            try:
                free, count = self.free_gpus(request._replace(share=request.share and not may_wait))
            except GpusBusy:
                if not may_wait:
                    raise
                time.sleep(0.5)
                continue
            taken = [] if request.granted else self.machine.claim([gpu.uuid for gpu in free], count, self.holder)
            if len(taken) == count:
                self.gpus = [gpu for gpu in free if gpu.uuid in taken]
            elif request.share or request.granted:
                self.gpus = free[:count]
            else:  # another run was quicker; looking again finds other cards, or who has these
                self.machine.release()

    def prepare(self, history: History, gpus: GpuRequest, *, exact_images: bool) -> None:
        """Get the images and the GPUs of an attempt, under either backend. What the node has already, it keeps."""
        self.get_images(history.images, lambda _: None, exact=exact_images)
        if not any(
            stage.gpus and (stage.is_beside or stage.name not in history.finished) for stage in self.plan.stages
        ):
            self.give_up_gpus()
        elif history.active:
            self._keep_gpus(history.gpus.get(self.rank))
        else:
            self.take_gpus(gpus)

    def give_up_gpus(self) -> None:
        if self.gpus:
            self.gpus = []
            self.machine.release()

    def _keep_gpus(self, taken: events.GpusTaken | None) -> None:
        """Claim again the cards that a dead driver's ranks are on. If that fails, the ranks still show them as busy."""
        if not (taken and taken.uuids):
            return
        self.gpus = taken_gpus(taken)
        with passed_over(Error):
            seen = {gpu.uuid: gpu for gpu in self.machine.gpus()}
            self.gpus = [seen.get(gpu.uuid, gpu) for gpu in self.gpus]
            self.machine.release()  # a host holds a claim for a while after its connection has died
            self.machine.claim(taken.uuids, len(taken.uuids), self.holder)

    def _run_of(self, task: Task) -> RunDir:
        run = RunDir(task.run_dir)
        run.plan = self.plan
        return run

    def _send(self, machine: SshMachine, task: Task) -> None:
        run, logs = self._run_of(task), set(map(Path, task.logs))
        machine.put({Path(path): text for path, text in task.files.items()}, list(map(Path, task.folders)))
        lines = []
        if str(task.folder.meta) in task.files:  # unlike the logs, it is written anew
            run.run_meta.unlink(missing_ok=True)
            lines.append(join(["rm", "-f", str(run.run_meta)]))
        if self.plan.stage(task.stage).launcher_args:  # they may give this node other ranks
            logs |= {run.rank_log(task.stage, rank) for rank in run.logged_ranks(task.stage)}
        lines += [join(["cr_pad", str(log), str(size)]) for log in logs if (size := size_of(log))]
        if lines:
            machine.sh("\n".join(lines))

    def start(self, task: Task, secrets: Secrets) -> None:
        if machine := self.sync_machine:
            self._send(machine, task)
        runtime = self.runtime(task.runtime)
        task.process, task.endpoint = runtime.start(task, ranks_secrets(self.plan.config, secrets)), runtime.endpoint

    def find_supervisor(self, task: Task) -> None:
        """Find the process of a task whose start was cut short before we learnt of it."""
        found = (self.machine.identify(pid, task.name) for pid in self.machine.pids_with(task.name))
        task.process = next(filter(None, found), None)

    def attach(self, task: Task) -> None:
        """Connect to the container engine of a task that another process started."""
        if task.endpoint:
            self.runtime(task.runtime).endpoint = task.endpoint

    def has_started(self, task: Task) -> bool:
        self.find_supervisor(task)
        return bool(task.process or self.machine.sh(f"[ ! -s {quote(str(task.folder.journal))} ] || echo yes"))

    def _files_of(self, task: Task) -> list[Path]:
        run, started = self._run_of(task), read_journal(task.folder).started
        ranks = [int(who) for who in started if who != LAUNCHER]
        logs = [*map(Path, task.logs), *(run.rank_log(task.stage, rank) for rank in ranks)]
        logs += [run.reports(task.attempt, task.stage, rank) for rank in ranks]
        return [*dict.fromkeys(logs), task.folder.supervisor_log, task.folder.journal]

    def fetch(self, task: Task, *, whole: bool) -> bool:
        """Bring back what the task has written, if the node needs syncing. Returns whether there is more."""
        while machine := self.sync_machine:
            more = machine.fetch(files := self._files_of(task)) or files != self._files_of(task)
            if not (whole and more):
                return more
        return False

    def is_running(self, task: Task) -> bool:
        """Say whether the task runs, and fetch its files: all of them, once it has ended."""
        running = self.runtime(task.runtime).is_running(task)
        self.fetch(task, whole=not running)
        return running

    def fetch_old_logs(self, run: RunDir) -> None:
        """Fetch what the ranks printed after we lost sight of the node, which belongs before the next attempt."""
        logs = [Path(log) for stage in self.plan.stages for log in bare_task(run, stage, 1, self.rank).logs]
        while self.sync_machine and self.sync_machine.fetch([log for log in logs if log.parent.exists()]):
            pass

    def stop(self, task: Task) -> None:
        """Have the ranks sent SIGTERM now, and SIGKILL after `grace`."""
        with passed_over(OSError):
            requests.ask_to_stop(task.folder.stop)
        if self.machine.host:
            hurry = f"; echo now >>{quote(str(task.folder.stop.with_name('requests')))}"
            hurry = hurry if requests.is_asked_to_hurry(task.folder.stop) else ""
            self.machine.sh(join(["touch", str(task.folder.stop)]) + hurry + " || true", POLL_PATIENCE)
        self.runtime(task.runtime).terminate(task)

    def clear(self, uid: str, *, wait: bool = True) -> None:
        """Leave no process or container of that run here."""
        self.machine.sweep(f"{RUN_VARIABLE}={uid}", process_mark(uid))
        for runtime in self._runtimes_in_use():
            # With the processes gone, what an engine that is down still lists is removed when it starts.
            with passed_over(Error):
                runtime.remove_containers(uid, wait=wait)
