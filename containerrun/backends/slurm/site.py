"""Asks the cluster that answers here about itself. Each question is asked once in a process."""

import re
from functools import cache

from containerrun.backends.slurm.commands import command


@cache
def _config() -> dict[str, str]:
    return dict(re.findall(r"(?m)^(\w+) *= *(.*)$", command(["scontrol", "show", "config"])))


def cluster_name() -> str:
    return _config().get("ClusterName", "")


def hides_others_jobs() -> bool:
    return "jobs" in _config().get("PrivateData", "")


def binds_cpus() -> bool:
    return bool(re.search("affinity|cgroup", _config().get("TaskPlugin", "")))


def max_array_size() -> int:
    return int(_config().get("MaxArraySize", 1001))


@cache
def schedules_gpus() -> bool:
    """Whether any node has a GPU GRES. Where none has, sbatch refuses `--gres`, and cards go to whoever takes them."""
    if "gpu" not in _config().get("GresTypes", "").split(","):
        return False
    resources = command(["sinfo", "--all", "-h", "-o", "%G"], without=("SINFO_PARTITION",))
    return not resources.strip() or bool(re.search(r"\bgpu\b", resources))  # a site may hide its nodes


@cache
def gives_cpus_per_gpu(partitions: str) -> bool:
    """Whether DefCpuPerGPU applies in each of these partitions, or with none named, in the default one."""
    if "DefCpuPerGPU=" in _config().get("JobDefaults", ""):
        return True
    rows = command(["scontrol", "--all", "-o", "show", "partition"]).splitlines()
    names = {f"PartitionName={name}" for name in partitions.split(",")} if partitions else {"Default=YES"}
    chosen = [row for row in rows if names & set(row.split())]
    return bool(chosen) and all("DefCpuPerGPU=" in row for row in chosen)
