"""Finds what is left on the test bed's nodes: processes, containers and claims on cards."""

import fcntl
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from chaos_suite.trial import Trial

_CLAIMS = Path("/tmp/containerrun-gpus")
_BED_PROGRAMS = re.compile(
    r"(\S*/)?(tini -s|sleep infinity|flock -no|munged|cron|sshd|slurmd|dockerd|containerd |bindfs)|$"
)


def _is_claimed(uuid: str) -> bool:
    try:
        descriptor = os.open(_CLAIMS / uuid, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def on_nodes(trial: "Trial", away: list[str]) -> list[str]:
    left = []
    for node in (node for node in trial.nodes if node.name not in away):
        # Whatever is not the bed's own, so that a process cannot hide by dropping its marks.
        commands = [" ".join(one.argv) for one in trial.processes(node)]
        left += [f"process on {node.name}: {command[:150]}" for command in commands if not _BED_PROGRAMS.match(command)]
        if trial.case.runtime == "docker":
            containers = trial.bed.docker(node.name).api.containers(all=True)
            left += [f"container on {node.name}: {one['Names'][0]}, {one['State']}" for one in containers]
        uuids = re.findall(r"GPU-\S+", node.path("/etc/testbed-gpus").read_text())
        left += [f"claim on {node.name}: {uuid}" for uuid in uuids if _is_claimed(uuid)]
    return left
