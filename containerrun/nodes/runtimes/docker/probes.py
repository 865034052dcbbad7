"""What `doctor` asks of Docker and of the NVIDIA Container Toolkit."""

from collections.abc import Iterator
from functools import partial

from docker.types import DeviceRequest

from containerrun.errors import Error, Refusal
from containerrun.log import passed_over
from containerrun.nodes.machines.base import Machine
from containerrun.nodes.probes import OK, Finding, ask
from containerrun.nodes.runtimes.docker.engine import Engine
from containerrun.plan.model import Plan

_NO_PROGRAM = "/containerrun-doctor"
_TOOLKIT_FIX = (
    "Install the NVIDIA Container Toolkit, then run "
    "`sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker`."
)


def _version(engine: Engine) -> str:
    version = engine.version.get("Version", "")
    kind = f"Podman {version}" if engine.is_podman else f"Docker {version}"
    return f"{kind} at {engine.endpoint}" + (", rootless" if engine.is_rootless else "")


def _start_error(engine: Engine, image: str) -> str:
    """Ask for the GPUs, with a program that does not exist: the engine's set-up runs, and nothing of the image."""
    api, request = engine.api, [DeviceRequest(count=-1, capabilities=[["gpu"]])]
    try:
        with engine.errors("start a container"):
            settings = api.create_host_config(device_requests=request, network_mode="none", auto_remove=True)
            container = api.create_container(image, entrypoint=[_NO_PROGRAM], host_config=settings)["Id"]
            try:
                api.start(container)
            finally:
                with passed_over(Error), engine.errors("remove a container"):
                    api.remove_container(container, force=True, v=True)
    except Error as error:
        return "" if isinstance(error, Refusal) and _NO_PROGRAM in error.said else str(error)
    return ""


def _toolkit(machine: Machine, engine: Engine) -> str:
    if engine.is_podman:
        raise Error('Podman ignores a request for GPUs. Use Docker, or runtime = "host" or "apptainer".')
    with engine.errors("list images"):
        images = sorted(engine.api.images(), key=lambda image: image.get("Size", 0))
        runtimes = engine.api.info().get("Runtimes") or {}
    if not images:
        if (
            "nvidia" in runtimes
            or machine.has_program("nvidia-container-runtime-hook")
            or machine.has_program("nvidia-ctk")
        ):
            return "installed; Docker has no image yet to try it with"
        raise Error(f"no NVIDIA Container Toolkit was found, and Docker has no image to try it with. {_TOOLKIT_FIX}")
    if not (said := _start_error(engine, images[0]["Id"])):
        return "Docker hands out GPUs"
    if engine.is_rootless and "cgroup" in said:
        raise Error(f"{said} Set no-cgroups = true in /etc/nvidia-container-runtime/config.toml.")
    raise Refusal(f"{said} {_TOOLKIT_FIX}").saying(said)


def examine(machine: Machine, context: str, plans: list[Plan], *, has_gpus: bool, always: bool) -> Iterator[Finding]:
    engines: list[Engine] = []

    def connect() -> str:
        engines.append(Engine(machine.host, context))
        return _version(engines[0])

    yield (found := ask("Docker", connect, plans, always=always))
    with_gpus = [plan for plan in plans if any(stage.gpus and stage.image_name for stage in plan.stages)]
    if found.verdict == OK and (has_gpus or with_gpus):
        yield ask("toolkit", partial(_toolkit, machine, engines[0]), with_gpus, always=always)
