"""Describes a task's container as docker-py's create arguments. `plan` prints these, and `up` sends them."""

import os
from typing import Any

from containerrun.nodes.runtimes.base import RUN_VARIABLE
from containerrun.plan.model import Plan
from containerrun.plan.paths import Mount

UID_LABEL, RUN_DIR_LABEL, GPUS_LABEL = "containerrun.uid", "containerrun.run_dir", "containerrun.gpus"
ORIGIN_LABEL = "containerrun.origin"
OUR_OPTIONS = {
    "image": "Set `image`.",
    "command": "Set `command`.",
    "name": "Remove it: each job's container needs a name of its own.",
    "auto_remove": "Remove it: containers always remove themselves.",
    "restart_policy": "Set `retries`.",
    "device_requests": "Set `gpus`.",
    "working_dir": "Set `workspace_mount`.",
    "mounts": "Set the run's own `mounts`.",
    "volumes": "Set the run's own `mounts`.",
}
INFINIBAND = {"devices": ["/dev/infiniband"], "cap_add": ["IPC_LOCK"]}
MEMLOCK = {"ulimits": [{"Name": "memlock", "Soft": -1, "Hard": -1}]}


def origin() -> str:
    """Name this user and machine: only there does the absence of a container's run directory mean anything."""
    return f"{os.getuid()}@{os.uname().nodename}"


def combined(under: dict[str, Any], over: dict[str, Any]) -> dict[str, Any]:
    """Merge the arguments, joining tables and lists, so that a user's labels or devices do not displace ours."""
    result = dict(under)
    for name, value in over.items():
        if isinstance(below := result.get(name), dict) and isinstance(value, list):
            value = dict(item.partition("=")[::2] for item in map(str, value))
        if isinstance(below, dict) and isinstance(value, dict):
            value = value | below
        elif isinstance(below, list) and isinstance(value, list) and name != "entrypoint":
            value = below + value
        result[name] = value
    return result


def container_request(
    plan: Plan, run_dir: str, image: str, mounts: list[Mount], uuids: list[str], user: str, user_name: str
) -> dict[str, Any]:
    options = plan.config.docker.options
    request: dict[str, Any] = {
        "image": image,
        "user": user,
        "working_dir": mounts[0].target,
        "mounts": [{"Type": "bind", "Source": m.source, "Target": m.target, "ReadOnly": m.read_only} for m in mounts],
        "init": True,
        "auto_remove": True,
        "healthcheck": {"test": ["NONE"]},
        "labels": {UID_LABEL: plan.uid, RUN_DIR_LABEL: run_dir, GPUS_LABEL: ",".join(uuids), ORIGIN_LABEL: origin()},
        "environment": {RUN_VARIABLE: plan.uid, "USER": user_name},
    }
    if not plan.config.docker.use_entrypoint:
        request["entrypoint"] = [""]
    if uuids:
        request["device_requests"] = [{"device_ids": uuids, "capabilities": [["gpu"]]}]
    else:
        request["environment"]["NVIDIA_VISIBLE_DEVICES"] = "void"  # the CUDA image says "all"
    if "shm_size" not in options:
        request["ipc_mode"] = "host"
    if (plan.config.nodes > 1 or any(stage.service for stage in plan.stages)) and "network" not in options:
        request["network_mode"] = "host"
    return combined(request, options)
