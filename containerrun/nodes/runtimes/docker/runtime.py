"""The `docker` runtime: one container for each node and stage."""

import math
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

import docker
import docker.constants
from docker.models import containers

from containerrun.config.schema import Stage
from containerrun.errors import Error, Findings, Unreachable
from containerrun.nodes.machines.local import user_name
from containerrun.nodes.runtimes.base import Image, Runtime
from containerrun.nodes.runtimes.docker import images as docker_images
from containerrun.nodes.runtimes.docker.engine import Engine
from containerrun.nodes.runtimes.docker.request import (
    GPUS_LABEL,
    INFINIBAND,
    MEMLOCK,
    OUR_OPTIONS,
    RUN_DIR_LABEL,
    UID_LABEL,
    combined,
    container_request,
)
from containerrun.nodes.task import Task, container_name
from containerrun.plan.paths import Mount
from containerrun.plan.shards import Progress
from containerrun.record.journal import read_journal
from containerrun.record.processes import ProcessId
from containerrun.text import suggestion

_OPTIONS = {*containers.RUN_CREATE_KWARGS, *containers.RUN_HOST_CONFIG_KWARGS, "ports", "network"}


@contextmanager
def _unless_gone() -> Iterator[None]:
    """A container removes itself, so it may be gone or going at any moment."""
    try:
        yield
    except docker.errors.APIError as error:
        if error.status_code not in (404, 409):
            raise


def _api_arguments(request: dict[str, Any], version: str) -> dict[str, Any]:
    """What `containers.create` would send. Going round it saves a request, and allows stop_timeout."""
    return dict(containers._create_container_args(request | {"version": version}))  # type: ignore[attr-defined]


def check_options(options: dict[str, Any], findings: Findings) -> None:
    for name, value in options.items():
        key = f"docker.options.{name}"
        if name in OUR_OPTIONS:
            findings.add(f"{key}: containerrun sets this. {OUR_OPTIONS[name]}")
        elif name not in _OPTIONS:
            findings.add(f"unknown key {key}. {suggestion(name, _OPTIONS, 'Use an argument of containers.create.')}")
        else:
            try:
                _api_arguments({name: value}, docker.constants.DEFAULT_DOCKER_API_VERSION)
            except (docker.errors.DockerException, TypeError, ValueError, AttributeError, LookupError) as error:
                findings.add(f"{key}: {str(error).rstrip('.')}. See docker-py's containers.create for its form.")


def remove_container(engine: Engine, name: str, *, wait: bool) -> None:
    with engine.errors("remove a container"):
        with _unless_gone():
            engine.api.remove_container(name, force=True, v=True)
            return
        with _unless_gone():
            if wait:
                engine.api.wait(name, timeout=30, condition="removed")


class DockerRuntime(Runtime):
    _asked_at = -math.inf
    _engine_at_start: object = None

    @cached_property
    def engine(self) -> Engine:
        engine = Engine(self.machine.host, self.plan.config.docker.context, self.endpoint)
        self.endpoint = engine.endpoint
        return engine

    def check(self, stage: Stage, findings: Findings) -> None:
        if self.engine.is_podman and stage.gpus:
            findings.add(
                "gpus: this engine is Podman, which ignores a request for GPUs. Use Docker, or another runtime."
            )

    @cached_property
    def _contexts(self) -> dict[str, docker_images.Context]:
        files = {stage.dockerfile for stage in self.plan.stages if stage.runtime == "docker" and stage.dockerfile}
        return {file: docker_images.Context(self.plan, file) for file in files}

    def find_image(self, stage: Stage, pinned_id: str = "") -> Image | None:
        reference = pinned_id or stage.image or self._contexts[stage.dockerfile].tag
        return docker_images.inspect(self.engine, stage.image or stage.dockerfile, reference)

    def fetch_image(self, stage: Stage, progress: Progress) -> None:
        if stage.image:
            docker_images.pull(self.engine, stage.image, progress)
        else:
            self._contexts[stage.dockerfile].build(self.engine, progress)

    def copy_image(self, stage: Stage, source: Runtime) -> None:
        """Two builds of one Dockerfile differ, so one node builds and the others are sent the result."""
        assert isinstance(source, DockerRuntime)
        with source.engine.errors("save the image"), self.engine.errors("load the image"):
            for update in (
                self.engine.api.load_image(source.engine.api.get_image(self._contexts[stage.dockerfile].tag)) or ()
            ):
                if "error" in update:
                    raise Error(f"Docker could not load the image: {update['error']}.")

    def gpu_users(self) -> dict[str, str]:
        with self.engine.errors("list containers"):
            running = self.engine.api.containers(filters={"label": GPUS_LABEL, "status": "running"})
        return {
            uuid: f"the container of {one['Labels'].get(RUN_DIR_LABEL)}"
            for one in running
            for uuid in one["Labels"][GPUS_LABEL].split(",")
        }

    @cached_property
    def _user(self) -> tuple[str, list[str]]:
        uid, gid, groups = self.machine.user_ids()
        # Under a rootless engine, root inside is the user outside.
        if uid and self.engine.is_rootless:
            return "0:0", []
        return f"{uid}:{gid}", [str(group) for group in groups if group != gid]

    def request(self, run_dir: str, image: str, mounts: list[Mount], uuids: list[str]) -> dict[str, Any]:
        user, groups = self._user
        request = container_request(self.plan, run_dir, image, mounts, uuids, user, user_name(os.getuid()))
        return combined({"group_add": groups}, request)

    def create(self, request: dict[str, Any], **more: Any) -> None:
        with self.engine.errors("create the container"):
            self.engine.api.create_container(**_api_arguments(request, self.engine.api.api_version), **more)

    def _launch(self, task: Task, request: dict[str, Any]) -> None:
        try:
            self.create(request, stop_timeout=math.ceil(task.grace) + 5)
            with self.engine.errors("start the container"):
                self.engine.api.start(request["name"])
        except Error:
            # A create that timed out may still have happened.
            with suppress(Error):
                remove_container(self.engine, request["name"], wait=True)
            raise

    def start(self, task: Task, secrets: dict[str, str]) -> ProcessId | None:
        request = self.request(task.run_dir, task.image, task.mounts, [gpu.uuid for gpu in task.gpus])
        request = combined(request, {"name": self._name(task), "command": task.argv, "environment": secrets})
        if self.plan.config.nodes > 1 and self.machine.glob("/dev/infiniband/*"):
            try:
                self._launch(task, combined(INFINIBAND | MEMLOCK, request))
            except Error as error:
                if "rlimit" not in str(error):
                    raise
                self._launch(task, combined(INFINIBAND, request))  # an engine without the privilege refuses memlock
        else:
            self._launch(task, request)
        self._engine_at_start = self._engine_life()
        # Watching the process itself costs nothing, and holds while dockerd is down.
        pid = self._state(task).get("Pid")
        return self.machine.identify(pid, task.name) if pid else None

    def _engine_life(self) -> object:
        """Something that changes when dockerd restarts: its pid file, as root or rootless."""
        return self.machine.glob("/run/docker.pid") or self.machine.glob("/run/user/*/docker.pid")

    def interruption(self, task: Task) -> str:
        # An engine stops its containers just as `docker stop` does, but nobody meant the run to end.
        if read_journal(task.folder).stopping != "signal":
            return ""
        with suppress(Error), self.engine.errors("answer"):
            if self.engine.api.ping() and self._engine_life() == self._engine_at_start:
                return ""
        return "Docker was stopped or restarted, and stopped the run's container"

    def _name(self, task: Task) -> str:
        return container_name(self.plan, task.name)

    def _state(self, task: Task) -> dict[str, Any]:
        with self.engine.errors("look at the container"), _unless_gone():
            return dict(self.engine.api.inspect_container(self._name(task))["State"])
        return {}

    def is_running(self, task: Task) -> bool:
        if task.process:
            return super().is_running(task)
        if time.monotonic() - self._asked_at < 1:
            return True
        try:
            running = bool(self._state(task).get("Running"))
        except Unreachable:
            # A local engine that is down runs nothing that we could not see.
            if not self.engine.endpoint.startswith(("unix:", "http+unix:")):
                raise
            return False
        self._asked_at = time.monotonic() if running else -math.inf
        return running

    def terminate(self, task: Task) -> None:
        if not (task.process and self.machine.terminate(task.process)) and self.is_running(task):
            with self.engine.errors("stop the container"), _unless_gone():
                self.engine.api.kill(self._name(task), "SIGTERM")

    def kill(self, task: Task) -> None:
        super().kill(task)
        remove_container(self.engine, self._name(task), wait=True)

    def remove_containers(self, uid: str, *, wait: bool) -> None:
        with self.engine.errors("list containers"):
            found = self.engine.api.containers(all=True, filters={"label": f"{UID_LABEL}={uid}"})
        for one in found:
            if wait or one["State"] not in ("exited", "removing"):
                remove_container(self.engine, one["Id"], wait=wait)
