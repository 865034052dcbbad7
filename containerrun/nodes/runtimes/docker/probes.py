"""Examines Docker and the NVIDIA Container Toolkit for `doctor`."""

import os
from collections.abc import Iterator
from functools import partial
from shlex import quote
from typing import TYPE_CHECKING, Any

from docker.types import DeviceRequest

from containerrun.config.schema import Stage
from containerrun.errors import Error, Refusal
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.nodes.probes import OK, Finding, ask
from containerrun.nodes.runtimes.docker.containers import ContainerEngine
from containerrun.nodes.runtimes.docker.engine import Engine
from containerrun.plan.bind import view_of
from containerrun.plan.model import Plan

if TYPE_CHECKING:
    from containerrun.nodes.runtimes.docker.runtime import DockerRuntime

_NO_PROGRAM = "/containerrun-doctor"
_TOOLKIT_FIX = (
    "Install the NVIDIA Container Toolkit, then run "
    "`sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker`."
)


def _version(engine: Engine) -> str:
    version = engine.version.get("Version", "")
    kind = f"Podman {version}" if engine.is_podman else f"Docker {version}"
    return f"{kind} at {engine.endpoint}" + (", rootless" if engine.is_rootless else "")


def _start_error(engine: ContainerEngine, request: dict[str, Any]) -> str:
    """Start a program that does not exist: the engine's set-up runs, and nothing of the image."""
    name = f"containerrun-doctor-{os.urandom(8).hex()}"
    try:
        engine.create(request | {"name": name, "entrypoint": [_NO_PROGRAM], "auto_remove": True})
        with engine.errors("start a container"):
            engine.api.start(name)
    except Error as error:
        return "" if isinstance(error, Refusal) and _NO_PROGRAM in error.said else str(error)
    finally:
        with passed_over(Error):
            engine.remove(name, wait=True)
    return ""


def _smallest_image(engine: Engine) -> str:
    with engine.errors("list images"):
        images = sorted(engine.api.images(), key=lambda image: image.get("Size", 0))
    return str(images[0]["Id"]) if images else ""


def _container(runtime: "DockerRuntime", stage: Stage, *, with_gpus: bool) -> str:
    """Try the request that `up` would send, less what would disturb a live run or does not exist before one."""
    engine, machine, own = runtime.engine, runtime.machine, runtime.find_image(stage)
    mounts = view_of(runtime.plan.config, stage).mounts
    mounts = mounts[:1] + [mount for mount in mounts[1:] if machine.sh(f"[ ! -e {quote(mount.source)} ] || echo yes")]
    uuids = [gpu.uuid for gpu in machine.gpus()[:1]] if with_gpus and stage.gpus else []
    request = runtime.request_for("", own.id if own else _smallest_image(engine), mounts, uuids)
    request = {key: value for key, value in request.items() if key not in ("labels", "ports")}
    said = _start_error(engine, request) if request["image"] else ""
    if said or (engine.remaps_users and request.get("userns_mode") != "host"):
        raise Error(f"{said} {engine.advice(request) or 'Check docker.options and `mounts`.'}".strip())
    if not request["image"]:
        return "not tried: Docker has no image yet"
    return "starts as `up` would ask for it" + ("" if own else f", though with another image than {stage.image_name}")


def _containers(runtimes: list["DockerRuntime"], *, with_gpus: bool) -> Iterator[Finding]:
    """Try each container that differs from the others, once."""
    alike: dict[str, list[tuple[DockerRuntime, Stage]]] = {}
    for runtime in runtimes:
        config = runtime.plan.config
        for stage in (stage for stage in config.stages if stage.image_name and stage.runtime_kind.builds_dockerfiles):
            key = stage.image_name, bool(stage.gpus), view_of(config, stage).mounts, config.docker, config.nodes > 1
            alike.setdefault(repr(key), []).append((runtime, stage))
    for users in alike.values():
        plans = {runtime.plan.name: runtime.plan for runtime, _ in users}
        yield ask("container", partial(_container, *users[0], with_gpus=with_gpus), list(plans.values()))


def _toolkit(machine: Machine, engine: ContainerEngine, plans: list[Plan]) -> str:
    if engine.is_podman:
        raise Error('Podman ignores a request for GPUs. Use Docker, or runtime = "host" or "apptainer".')
    if not (image := _smallest_image(engine)):
        if (
            "nvidia" in (engine.info.get("Runtimes") or {})
            or machine.has_program("nvidia-container-runtime-hook")
            or machine.has_program("nvidia-ctk")
        ):
            return "installed; Docker has no image yet to try it with"
        raise Error(f"no NVIDIA Container Toolkit was found, and Docker has no image to try it with. {_TOOLKIT_FIX}")
    gpus = [DeviceRequest(count=-1, capabilities=[["gpu"]])]
    request: dict[str, Any] = {"image": image, "device_requests": gpus, "network_mode": "none"}
    options = [plan.config.docker.options for plan in plans]
    request |= {key: chosen[key] for chosen in options for key in ("runtime", "userns_mode") if key in chosen}
    if engine.remaps_users:  # the run's own container is tried apart, and that is where this is reported
        request["userns_mode"] = "host"
    if not (said := _start_error(engine, request)):
        return "Docker hands out GPUs"
    if engine.is_rootless and "cgroup" in said:
        raise Error(f"{said} Set no-cgroups = true in /etc/nvidia-container-runtime/config.toml.")
    raise Refusal(f"{said} {engine.advice(request) or _TOOLKIT_FIX}").saying(said)


def examine(
    machine: Machine, context: str, runtimes: list["DockerRuntime"], *, has_gpus: bool, always: bool
) -> Iterator[Finding]:
    plans = [runtime.plan for runtime in runtimes]
    engines: list[ContainerEngine] = []

    def connect() -> str:
        engines.append(ContainerEngine(machine.host, context))
        return _version(engines[0])

    yield (found := ask("Docker", connect, plans, always=always))
    with_gpus = [plan for plan in plans if any(stage.gpus and stage.image_name for stage in plan.stages)]
    if found.verdict != OK:
        return
    if has_gpus or with_gpus:
        yield (found := ask("toolkit", partial(_toolkit, machine, engines[0], with_gpus), with_gpus, always=always))
    yield from _containers(runtimes, with_gpus=has_gpus and found.verdict == OK)
