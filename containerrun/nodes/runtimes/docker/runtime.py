"""Implements the `docker` runtime, with one container for each node and stage.

Importing docker-py takes longer than all of `ps`, so the modules that use it are loaded only when an engine is needed.
"""

import math
import os
import re
import time
from collections.abc import Callable, Iterator
from functools import cached_property
from shlex import join, quote
from typing import TYPE_CHECKING, Any

from containerrun.config.schema import Stage
from containerrun.errors import Error, Findings, Refusal, Unreachable
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.nodes.probes import Finding
from containerrun.nodes.runtimes.base import RUN_VARIABLE, Image, Leftover, Runtime
from containerrun.nodes.runtimes.docker.request import (
    GPUS_LABEL,
    INFINIBAND,
    MEMLOCK,
    ORIGIN_LABEL,
    RUN_DIR_LABEL,
    UID_LABEL,
    combined,
    container_request,
)
from containerrun.nodes.task import Task
from containerrun.plan.bind import Binding, late, view_of
from containerrun.plan.data.shards import Progress
from containerrun.plan.model import Plan
from containerrun.plan.paths import Mount, host_path
from containerrun.record.journal import LONGEST_SAVE_SECONDS, read_journal
from containerrun.record.processes import ProcessId
from containerrun.secrets.references import Secrets, labels_in, revealed
from containerrun.users import user_name

if TYPE_CHECKING:
    from containerrun.nodes.runtimes.docker.build import Context
    from containerrun.nodes.runtimes.docker.containers import ContainerEngine


def _engine_class() -> "type[ContainerEngine]":
    # All that a driver will need is loaded now, before an upgrade can replace it.
    from containerrun.nodes.runtimes.docker import build, containers, entrypoint  # noqa: F401

    return containers.ContainerEngine


def _fixed_variables(stage: Stage) -> dict[str, str]:
    """Pick what an entry point may read of `env`, as with `docker run -e`. The ranks get all of it later."""
    fixed = {name: value for name, value in stage.env.items() if "$" not in str(value) and not labels_in([str(value)])}
    return {name: str(value) for name, value in fixed.items() if not name.startswith(("PATH", "LD_", "NVIDIA_"))}


def _is_behind_entrypoint(machine: Machine, init: int) -> bool:
    """Say whether init's child is an entry point that waits for the supervisor. A signal to it would end all."""
    second_word = "tr '\\0' '\\n' </proc/$pid/cmdline | sed -n 2p"
    script = f"{{ for pid in $(cat /proc/{init}/task/{init}/children); do {second_word}; done; }} 2>/dev/null; true"
    words = machine.sh(script, 4).splitlines()
    return bool(words) and not any(word.endswith("/supervise.sh") for word in words)


class DockerRuntime(Runtime):
    shell_defaults = ('[ -w "${HOME-}" ] || export HOME=/tmp',)
    _asked_at = -math.inf
    _engine_at_start: object = None
    _half_started: tuple[str, ...] = ()
    """The ids of containers that were created and could not be started."""

    @classmethod
    def check_settings(cls, plan: Plan, findings: Findings) -> None:
        settings = plan.config.docker
        folder = host_path(plan.config.workspace, settings.build_context)
        if settings.build_context and any(stage.dockerfile for stage in plan.stages) and not os.path.isdir(folder):
            findings.add(f"docker.build_context: {folder} is not a folder. Paths are relative to the workspace.")
        for name, value in settings.build_args.items():
            if not re.fullmatch(r"[^\s=]+", name) or isinstance(value, dict | list):
                findings.add('docker.build_args: expected names with text or numbers, as in { CUDA = "12.4" }.')
        if settings.options:
            from containerrun.nodes.runtimes.docker import containers

            containers.check_options(plan.config.docker.options, findings)

    @classmethod
    def describe(cls, binding: Binding, uuids: list[str]) -> dict[str, Any]:
        user, name = f"{os.getuid()}:{os.getgid()}", user_name(os.getuid())
        image, mounts = binding.stage.image_name, binding.view.mounts
        request = container_request(binding.plan, late("run_dir"), image, mounts, uuids, user, name)
        return {key: value for key, value in request.items() if key not in ("labels", "environment", "healthcheck")}

    @classmethod
    def shows_only_its_gpus(cls, plan: Plan) -> bool:
        return not plan.config.docker.options.get("privileged")  # a privileged container gets every device

    @classmethod
    def container_name(cls, plan: Plan, task: str) -> str:
        return f"containerrun-{plan.name}-{task}"

    @classmethod
    def doctor(cls, machine: Machine, plans: list[Plan], *, has_gpus: bool, no_file: bool) -> Iterator[Finding]:
        """Examine Docker. Without a runs.toml it counts as needed, since it is the default runtime."""
        from containerrun.nodes.runtimes.docker import probes

        for context in sorted({plan.config.docker.context for plan in plans}) or [""]:
            users = [plan for plan in plans if plan.config.docker.context == context]
            yield from probes.examine(
                machine, context, [cls(plan, machine) for plan in users], has_gpus=has_gpus, always=no_file
            )

    @classmethod
    def leftovers(cls, places: list[tuple[str, Plan]], findings: Findings) -> Iterator[Leftover]:
        from containerrun.nodes.runtimes.docker import containers

        used = {(host, "" if host else plan.config.docker.context) for host, plan in places}
        for host, context in sorted(used | {("", "")}):
            try:
                yield from containers.leftovers(host, context)
            except Error as error:
                if (host, context) in used:
                    findings.warn(f"containers were not looked for: {error}")

    @classmethod
    def load(cls) -> None:
        _engine_class()

    @cached_property
    def engine(self) -> "ContainerEngine":
        engine = _engine_class()(self.machine.host, self.plan.config.docker.context, self.endpoint)
        self.endpoint = engine.endpoint
        return engine

    def check(self, stage: Stage, findings: Findings) -> None:
        if self.engine.is_podman and stage.gpus:
            findings.add(
                "gpus: this engine is Podman, which ignores a request for GPUs. Use Docker, or another runtime."
            )

    def cron_settings(self) -> dict[str, Any]:
        return {"the Docker engine": self.engine.endpoint.replace("/var/run/", "/run/")}

    @cached_property
    def _contexts(self) -> dict[str, "Context"]:
        from containerrun.nodes.runtimes.docker import build

        files = {stage.dockerfile for stage in self.plan.stages if stage.image_name and stage.dockerfile}
        return {file: build.Context(self.plan, file) for file in files}

    def find_image(self, stage: Stage, pinned_id: str = "") -> Image | None:
        from containerrun.nodes.runtimes.docker import images

        reference = pinned_id or stage.image or self._contexts[stage.dockerfile].tag
        return images.inspect(self.engine, stage.image_name, reference)

    @cached_property
    def _skipped(self) -> dict[str, str]:
        return {}

    def skipped_entrypoint(self, stage: Stage, image_id: str) -> str:
        from containerrun.nodes.runtimes.docker.entrypoint import runs_its_command

        settings = self.plan.config.docker
        if image_id not in self._skipped:
            words = [] if "entrypoint" in settings.options else self.engine.entrypoint(image_id)
            is_asked_for = not self.plan.rules.tries_entrypoint or "use_entrypoint" in self.plan.table.get("docker", {})
            if settings.use_entrypoint and is_asked_for:
                words = []
            elif settings.use_entrypoint and words:
                request = self.request_for("", image_id, view_of(self.plan.config, stage).mounts, [])
                request = combined(request, {"environment": _fixed_variables(stage)})
                words = [] if runs_its_command(self.engine, self.machine, request, words) else words
            self._skipped[image_id] = join(words)
        return self._skipped[image_id]

    def fetch_image(self, stage: Stage, progress: Progress) -> None:
        from containerrun.nodes.runtimes.docker import images

        if stage.image:
            images.pull(self.engine, stage.image, progress)
        else:
            self._contexts[stage.dockerfile].build(self.engine, self.machine, progress)

    def copy_image(self, stage: Stage, source: Runtime) -> None:
        """Send the image over from the node that built it, since two builds of one Dockerfile differ."""
        from containerrun.nodes.runtimes.docker import images

        assert isinstance(source, DockerRuntime)
        with source.engine.errors("save the image"), self.engine.errors("load the image"):
            for update in (
                self.engine.api.load_image(source.engine.api.get_image(self._contexts[stage.dockerfile].tag)) or ()
            ):
                if said := images.error_in(update):
                    raise Error(f"Docker could not load the image: {said}.")

    def gpu_users(self) -> dict[str, str]:
        with self.engine.errors("list containers"):
            running = self.engine.api.containers(filters={"label": GPUS_LABEL, "status": "running"})
        return {
            uuid: f"the container of {container['Labels'].get(RUN_DIR_LABEL)}"
            for container in running
            for uuid in container["Labels"][GPUS_LABEL].split(",")
        }

    @cached_property
    def _user(self) -> tuple[str, list[str]]:
        uid, gid, groups = self.machine.user_ids()
        # Under a rootless engine, root inside is the user outside.
        if uid and self.engine.is_rootless:
            return "0:0", []
        return f"{uid}:{gid}", [str(group) for group in groups if group != gid]

    def request_for(self, run_dir: str, image: str, mounts: list[Mount], uuids: list[str]) -> dict[str, Any]:
        user, groups = self._user
        request = container_request(self.plan, run_dir, image, mounts, uuids, user, user_name(os.getuid()))
        request = dict(revealed(request))
        return combined({"group_add": groups}, request)

    def _request(self, task: Task, run_dir: str) -> dict[str, Any]:
        request = self.request_for(run_dir, task.image, task.mounts, [gpu.uuid for gpu in task.gpus])
        if not (task.image and self.plan.config.docker.use_entrypoint):
            return request
        if self.skipped_entrypoint(stage := self.plan.stage(task.stage), task.image):
            return request | {"entrypoint": [""]}
        return combined(request, {"environment": _fixed_variables(stage)})

    def _launch(self, task: Task, request: dict[str, Any]) -> None:
        container = ""
        try:
            container = self.engine.create(request, stop_timeout=math.ceil(task.grace) + LONGEST_SAVE_SECONDS + 5)
            with self.engine.errors("start the container"):
                self.engine.api.start(request["name"])
        except Error as error:
            if container:
                self._half_started += (container,)
            # A create that timed out may still have happened.
            with passed_over(Error):
                self.engine.remove(request["name"], wait=True)
            if isinstance(error, Refusal) and (advice := self.engine.advice(request)):
                raise error.reworded(f"{error} {advice}") from None
            raise

    def start(self, task: Task, secrets: Secrets) -> ProcessId | None:
        request = self._request(task, task.run_dir)
        variables = Secrets({name: os.fsencode(value).decode() for name, value in secrets.items()})  # in any locale
        request = combined(request, {"name": self._name(task), "command": task.argv, "environment": variables})
        self._engine_at_start = self._engine_life()  # first, or a restart just after the launch would be missed
        if self.plan.config.nodes > 1 and self.machine.glob("/dev/infiniband/*"):
            try:
                self._launch(task, combined(INFINIBAND | MEMLOCK, request))
            except Refusal as error:
                if "rlimit" not in error.said:
                    raise
                self._launch(task, combined(INFINIBAND, request))  # an engine without the privilege refuses memlock
        else:
            self._launch(task, request)
        # Watching the process itself costs nothing, and holds while dockerd is down.
        pid = self.engine.state(self._name(task)).get("Pid")
        return self.machine.identify(pid, task.name) if pid else None

    def _engine_life(self) -> object:
        """Return something that changes when dockerd restarts: its pid file, as root or rootless."""
        return self.machine.glob("/run/docker.pid") or self.machine.glob("/run/user/*/docker.pid")

    def _is_same_engine(self) -> bool:
        return self._engine_at_start in (None, self._engine_life())

    def interruption(self, task: Task) -> str:
        # An engine stops its containers just as `docker stop` does, but nobody meant the run to end.
        if read_journal(task.folder).stopping != "signal":
            return ""
        with passed_over(Error):
            # The one that answers may be a new engine, which started while we waited.
            if self._is_same_engine() and self.engine.answers() and self._is_same_engine():
                return ""
        return "Docker was stopped or restarted, and stopped the run's container"

    def _name(self, task: Task) -> str:
        return self.container_name(self.plan, task.name)

    def is_running(self, task: Task) -> bool:
        if task.process:
            return super().is_running(task)
        if time.monotonic() - self._asked_at < 1:
            return True
        try:
            running = bool(self.engine.state(self._name(task)).get("Running"))
        except Unreachable:
            # A local engine that is down runs nothing that we could not see.
            if not self.engine.endpoint.startswith(("unix:", "http+unix:")):
                raise
            return False
        self._asked_at = time.monotonic() if running else -math.inf
        return running

    def terminate(self, task: Task) -> None:
        if task.process and _is_behind_entrypoint(self.machine, task.process.pid):
            return  # the supervisor finds the stop file within a second
        if not (task.process and self.machine.terminate(task.process)) and self.is_running(task):
            self.engine.terminate(self._name(task))

    def kill(self, task: Task) -> None:
        super().kill(task)
        self.engine.remove(self._name(task), wait=True)

    def forestall(self, task: Task) -> None:
        self.engine.await_creation(self._request(task, task.run_dir) | {"name": self._name(task), "command": ["true"]})

    def _kill_half_started(self) -> None:
        """Kill a `runc init` that an engine left blocked for good, by dying while it started a container.

        That process has none of our variables yet, but its cgroup is named after the container.
        """
        for container in self._half_started:
            members = f"grep -lsF {quote(container)} /proc/[0-9]*/cgroup | cut -d/ -f3"
            self.machine.sh(f'for pid in $({members}); do kill -KILL "$pid" 2>/dev/null; done; true')
        self._half_started = ()

    def remove_containers(self, uid: str, *, wait: bool) -> None:
        self._kill_half_started()
        with self.engine.errors("list containers"):
            found = self.engine.api.containers(all=True, filters={"label": f"{UID_LABEL}={uid}"})
        for container in found:
            if wait or container["State"] not in ("exited", "removing"):
                self.engine.remove(container["Id"], wait=wait)

    def exec(self, task: Task, argv: list[str], secrets: Callable[[], Secrets]) -> int:
        from containerrun.nodes.runtimes.docker.interactive import entrypoints_variables, run_inside

        # Docker tells only a container's first process of its GPUs.
        gpus = ["env", "NVIDIA_VISIBLE_DEVICES=" + ",".join(gpu.uuid for gpu in task.gpus)] if task.gpus else []
        # Nor does it start an exec through the entry point, which may be what sets up the environment.
        name = self._name(task)
        return run_inside(self.engine, name, gpus + argv, entrypoints_variables(self.engine, name))

    def shell(self, task: Task, argv: list[str], secrets: Callable[[], Secrets]) -> int:
        from containerrun.nodes.runtimes.docker.interactive import idle_container

        request = self._request(task, f"a shell in {self.plan.config.workspace}")
        request["environment"] = secrets() | request["environment"]
        # It is no run's container, so nothing that tidies up after runs may take it.
        del request["labels"][UID_LABEL], request["labels"][ORIGIN_LABEL], request["environment"][RUN_VARIABLE]
        with idle_container(self.engine, self._name(task), request):
            return self.exec(task, argv, secrets)
