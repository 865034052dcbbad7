"""Creates, inspects and removes containers, through docker-py."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import docker
import docker.constants
from docker.models import containers

from containerrun.errors import Findings, Refusal
from containerrun.nodes.runtimes.base import Leftover
from containerrun.nodes.runtimes.docker.engine import Engine
from containerrun.nodes.runtimes.docker.request import ORIGIN_LABEL, OUR_OPTIONS, RUN_DIR_LABEL, UID_LABEL, origin
from containerrun.text import suggestion

_OPTIONS = {*containers.RUN_CREATE_KWARGS, *containers.RUN_HOST_CONFIG_KWARGS, "ports", "network"}
_LONGEST_CREATE_SECONDS = 60


@contextmanager
def _unless_gone() -> Iterator[None]:
    """Ignore that a container is gone or going: it removes itself, which may happen at any moment."""
    try:
        yield
    except docker.errors.APIError as error:
        if error.status_code not in (404, 409):
            raise


def _api_arguments(request: dict[str, Any], version: str) -> dict[str, Any]:
    """Make what `containers.create` would send. Going round it saves a request, and allows stop_timeout."""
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


class ContainerEngine(Engine):
    def create(self, request: dict[str, Any], **more: Any) -> str:
        with self.errors("create the container"):
            return str(self.api.create_container(**_api_arguments(request, self.api.api_version), **more)["Id"])

    def await_creation(self, request: dict[str, Any]) -> None:
        """Return once a container of this name is listed: one that was being created, or else the one asked for here.

        Docker goes on to create a container whose client has been killed, and lists it only when that is done. But it
        reserves the name at the start, so asking for the same name tells whether one is on its way.
        """
        deadline = time.monotonic() + _LONGEST_CREATE_SECONDS
        while not self.state(request["name"]) and time.monotonic() < deadline:
            try:
                self.create(request)
                return
            except Refusal as error:
                if error.status != 409:
                    raise
            time.sleep(0.05)

    def state(self, name: str) -> dict[str, Any]:
        """Return the container's state, which is empty if it is gone."""
        with self.errors("look at the container"), _unless_gone():
            return dict(self.api.inspect_container(name)["State"])
        return {}

    def config(self, name: str) -> dict[str, Any]:
        with self.errors("look at the container"):
            return dict(self.api.inspect_container(name)["Config"])

    def entrypoint(self, image: str) -> list[str]:
        with self.errors("look at the image"):
            return list((self.api.inspect_image(image).get("Config") or {}).get("Entrypoint") or [])

    def advice(self, request: dict[str, Any]) -> str:
        """Say what this kind of engine needs, for when it has refused the request."""
        if self.remaps_users and request.get("userns_mode") != "host":
            return (
                "This engine has userns-remap, under which a container can neither share the host's IPC nor write "
                'your files. Set docker.options.userns_mode = "host".'
            )
        if self.info.get("DockerRootDir", "").startswith("/var/snap/"):
            return (
                "This is the Docker snap. It sees only folders under /home, /media and /mnt, and for GPUs it needs "
                'docker.options.runtime = "nvidia", without the NVIDIA Container Toolkit\'s own package.'
            )
        return ""

    def terminate(self, name: str) -> None:
        with self.errors("stop the container"), _unless_gone():
            self.api.kill(name, "SIGTERM")

    def remove(self, name: str, *, wait: bool) -> None:
        with self.errors("remove a container"):
            with _unless_gone():
                self.api.remove_container(name, force=True, v=True)
                return
            with _unless_gone():
                if wait:
                    self.api.wait(name, timeout=30, condition="removed")


def leftovers(host: str, context: str) -> list[Leftover]:
    engine, found = ContainerEngine(host, context), []
    with engine.errors("list containers"):
        listed = engine.api.containers(all=True, filters={"label": [UID_LABEL, RUN_DIR_LABEL]})
    for container in listed:
        name, labels = (container["Names"] or [""])[0].lstrip("/"), container["Labels"]
        # An image that was committed from one of ours passes its labels on, but not the name.
        if name.endswith(labels[UID_LABEL]):
            what, is_from_here = f"container {name}" + f" on {host}" * bool(host), labels.get(ORIGIN_LABEL) == origin()
            removal = partial(engine.remove, container["Id"], wait=True)
            found.append(Leftover(what, labels[RUN_DIR_LABEL], labels[UID_LABEL], is_from_here, removal))
    return found
