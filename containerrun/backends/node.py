"""One node of a run: its machine, its runtimes, and what the run holds there."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from shlex import join

from containerrun.backends.apptainer import Apptainer
from containerrun.backends.job import Job
from containerrun.backends.local import user_name
from containerrun.backends.machine import Machine
from containerrun.backends.runtime import RUN_VARIABLE, Image, Runtime, image_name
from containerrun.backends.ssh import SshMachine
from containerrun.config.schema import Run, Stage
from containerrun.errors import Error
from containerrun.gpu import cards
from containerrun.gpu.cards import Gpu
from containerrun.plan.model import Plan
from containerrun.plan.shards import Progress
from containerrun.record.layout import size_of


def gpu_candidates(machine: Machine, config: Run, wanted: cards.Wanted) -> tuple[list[Gpu], int]:
    limit = None if machine.host else os.environ.get("CUDA_VISIBLE_DEVICES")
    return cards.candidates(machine.gpus(), wanted, config.gpu_pool, limit)


class Node:
    def __init__(self, plan: Plan, rank: int, machine: Machine) -> None:
        self.plan, self.rank, self.machine = plan, rank, machine
        self.gpus: list[Gpu] = []
        self.images: dict[str, Image] = {}
        self.shares_run_dir = True
        self._runtimes: dict[str, Runtime] = {}

    @property
    def apart(self) -> SshMachine | None:
        """The machine, if it has a run directory of its own that we must copy to and from."""
        return self.machine if isinstance(self.machine, SshMachine) and not self.shares_run_dir else None

    @contextmanager
    def named(self) -> Iterator[None]:
        """Say in an error which host it is about."""
        try:
            yield
        except Error as error:
            host = self.machine.host
            raise error if host in str(error) else type(error)(f"on {host}: {error}") from None

    def runtime(self, name: str) -> Runtime:
        if name not in self._runtimes:
            kind: type[Runtime] = Apptainer if name == "apptainer" else Runtime
            if name == "docker":
                # Importing docker takes longer than all the rest of `ps`.
                from containerrun.backends.docker_runtime import Docker

                kind = Docker
            self._runtimes[name] = kind(self.plan, self.machine)
        return self._runtimes[name]

    @property
    def container_stages(self) -> list[Stage]:
        """One stage for each image that this node needs."""
        mine = [stage for stage in self.plan.stages if self.rank in self.plan.nodes_of(stage) and image_name(stage)]
        return list({image_name(stage): stage for stage in mine}.values())

    def _runtimes_in_use(self) -> list[Runtime]:
        return [self.runtime(name) for name in {stage.runtime for stage in self.container_stages}]

    def get_image(self, stage: Stage, progress: Progress, pinned_id: str = "") -> Image:
        runtime, name = self.runtime(stage.runtime), image_name(stage)
        image = runtime.find_image(stage, pinned_id) or (runtime.find_image(stage) if pinned_id else None)
        if not image:
            runtime.fetch_image(stage, progress)
            image = runtime.find_image(stage)
        if not image:
            raise Error(f"image: {name} is still missing after fetching it. Check its name.")
        self.images[name] = image
        return image

    def free_gpus(self, wanted: cards.Wanted, *, share: bool = False) -> tuple[list[Gpu], int]:
        """The cards that could be taken now, and how many are needed. Raises Busy if there are too few."""
        pool, count = gpu_candidates(self.machine, self.plan.config, wanted)
        users: dict[str, str] = {}
        for runtime in self._runtimes_in_use():
            with suppress(Error):
                users |= runtime.gpu_users()
        users |= self.machine.gpu_users(pool)
        free = [gpu for gpu in pool if gpu.uuid not in users]
        if len(free) >= count:
            return free, count
        if not share:
            raise cards.too_busy(pool, count, users)
        return pool if isinstance(wanted, list) else free + [gpu for gpu in pool if gpu not in free], count

    def claim_gpus(self, wanted: cards.Wanted, *, share: bool) -> None:
        holder = f"containerrun {self.plan.identity} of user {user_name(os.getuid())}, from {self.plan.file}"
        while True:
            free, count = self.free_gpus(wanted, share=share)
            taken = self.machine.claim([gpu.uuid for gpu in free], count, holder)
            if len(taken) == count or share:
                chosen = [gpu for gpu in free if gpu.uuid in taken]
                self.gpus = chosen if len(chosen) == count else free[:count]
                return
            # Another run was quicker. Looking again finds other cards, or who has these.
            self.machine.release()

    def start(self, job: Job, secrets: dict[str, str]) -> None:
        if machine := self.apart:
            machine.put({Path(path): text for path, text in job.files.items()}, list(map(Path, job.folders)))
            machine.sh("\n".join(join(["cr_pad", log, str(size_of(Path(log)))]) for log in job.logs))
        runtime = self.runtime(job.runtime)
        job.process, job.endpoint = runtime.start(job, secrets), runtime.endpoint

    def is_running(self, job: Job) -> bool:
        """It also brings back what the job has written: all of it, once the job has ended."""
        running = self.runtime(job.runtime).is_running(job)
        if machine := self.apart:
            files = [*map(Path, job.logs), job.folder.supervisor_log, job.folder.journal]
            while machine.fetch(files) and not running:
                pass
        return running

    def stop(self, job: Job) -> None:
        """SIGTERM to the ranks now, and SIGKILL after `grace`."""
        with suppress(OSError):
            job.folder.stop.touch()
        if self.machine.host:
            self.machine.sh(join(["touch", str(job.folder.stop)]) + " || true", timeout=4)
        self.runtime(job.runtime).terminate(job)

    def clear(self, uid: str, *, wait: bool = True) -> None:
        """Leave no process or container of that run here."""
        self.machine.sweep(f"{RUN_VARIABLE}={uid}")
        for runtime in self._runtimes_in_use():
            # With the processes gone, what an engine that is down still lists is removed when it starts.
            with suppress(Error):
                runtime.remove_containers(uid, wait=wait)
