"""`doctor`'s questions to one machine. Each returns what it found, or raises an Error that has the fix."""

import os
import re
from contextlib import suppress
from shlex import quote

from docker.types import DeviceRequest

from containerrun.analysis import hints
from containerrun.backends.slurm import commands as slurm
from containerrun.errors import Error
from containerrun.gpu import nvml
from containerrun.nodes.machines.base import Machine
from containerrun.nodes.runtimes.docker.engine import Engine
from containerrun.text import counted, size, some

_LITTLE_DISK = 1 << 30
_NO_PROGRAM = "/containerrun-doctor"
_TOOLKIT_FIX = (
    "Install the NVIDIA Container Toolkit, then run "
    "`sudo nvidia-ctk runtime configure --runtime=docker && sudo systemctl restart docker`."
)


def _has(machine: Machine, program: str) -> bool:
    return bool(machine.sh(f"command -v {program} || true").strip())


def docker(engine: Engine) -> str:
    version = engine.version.get("Version", "")
    kind = f"Podman {version}" if engine.is_podman else f"Docker {version}"
    return f"{kind} at {engine.endpoint}" + (", rootless" if engine.is_rootless else "")


def driver(machine: Machine) -> str:
    if not (gpus := machine.gpus()):
        raise Error("the NVIDIA driver is loaded, but finds no GPU. See `nvidia-smi` and `dmesg`.")
    names = [gpu.name for gpu in gpus]
    cards = ", ".join(f"{names.count(name)} x {name}" for name in dict.fromkeys(names))
    return cards if machine.host else "{}; driver {}, for CUDA up to {}".format(cards, *nvml.driver_versions())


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
                with suppress(Error), engine.errors("remove a container"):
                    api.remove_container(container, force=True, v=True)
    except Error as error:
        return "" if _NO_PROGRAM in str(error) else str(error)
    return ""


def toolkit(machine: Machine, engine: Engine) -> str:
    if engine.is_podman:
        raise Error('Podman ignores a request for GPUs. Use Docker, or runtime = "host" or "apptainer".')
    with engine.errors("list images"):
        images = sorted(engine.api.images(), key=lambda image: image.get("Size", 0))
        runtimes = engine.api.info().get("Runtimes") or {}
    if not images:
        if "nvidia" in runtimes or _has(machine, "nvidia-container-runtime-hook") or _has(machine, "nvidia-ctk"):
            return "installed; Docker has no image yet to try it with"
        raise Error(f"no NVIDIA Container Toolkit was found, and Docker has no image to try it with. {_TOOLKIT_FIX}")
    if not (said := _start_error(engine, images[0]["Id"])):
        return "Docker hands out GPUs"
    known = hints.explain(said)
    if engine.is_rootless and "cgroup" in said:
        raise Error(f"{said} Set no-cgroups = true in /etc/nvidia-container-runtime/config.toml.")
    raise Error(f"{said} {known.hint if known and known.cause != 'no-toolkit' else _TOOLKIT_FIX}")


def apptainer(machine: Machine) -> str:
    if not _has(machine, "apptainer"):
        raise Error("there is no apptainer on the PATH. Install it, or load its module.")
    return machine.sh("apptainer --version").strip()


def folder(machine: Machine, path: str) -> str:
    if not machine.sh(f"[ ! -d {quote(path)} ] || echo yes"):
        raise Error(f"{path} does not exist. Put the code there, or change `workspace`.")
    return path


def disk(machine: Machine, path: str, least: int = 0) -> str:
    nearest = f'd={quote(path)}; until [ -e "$d" ]; do d=$(dirname "$d"); done'
    if not (found := machine.sh(f'{nearest}; [ ! -d "$d" ] || [ ! -w "$d" ] || stat -f -c "%a %S" "$d"').split()):
        raise Error(f"cannot write in {path}. Mend its permissions, or use another folder.")
    free = int(found[0]) * int(found[1])
    if free < (least or _LITTLE_DISK):
        wanted = f", and min_free_disk is {size(least)}" if least else ""
        raise Error(f"only {size(free)} is free for {path}{wanted}. Make room: try `containerrun prune --checkpoints`.")
    return f"{size(free)} free for {path}"


def cron(machine: Machine) -> str:
    if not _has(machine, "crontab"):
        raise Error("there is no crontab command. Install cron (`sudo apt install cron`).")
    said = machine.sh("LC_ALL=C crontab -l 2>&1 >/dev/null || true").strip()
    if said and "no crontab for" not in said:
        raise Error(f"`crontab -l` says: {' '.join(said.split()).rstrip('.')}. Ask to be added to /etc/cron.allow.")
    names = machine.sh("cat /proc/[0-9]*/comm 2>/dev/null; true")
    # With hidepid, root's processes cannot be seen.
    if os.path.exists("/proc/1/comm") and not re.search(r"(?m)^f?crond?$", names):
        raise Error("cron is not running. Start it (`sudo systemctl enable --now cron`).")
    return "your crontab can be read, and cron is running" if os.path.exists("/proc/1/comm") else "crontab works"


def slurm_cluster() -> str:
    version = slurm.command(["sbatch", "--version"]).strip()
    rows = [row.split() for row in slurm.command(["sinfo", "-h", "-o", "%R %a"]).splitlines()]
    if not (partitions := list(dict.fromkeys(row[0] for row in rows if row[1:] == ["up"]))):
        raise Error("no partition is up. See `sinfo`, and ask the cluster's administrators.")
    return f"{version}, {counted(len(partitions), 'partition')}: {some(partitions, 6)}"
