"""One table of messages worth explaining. The first that matches wins, so causes come before their symptoms."""

import re
from typing import NamedTuple

GPU_MEMORY, PEER_LOST, HOST_MEMORY, DISK = "gpu-memory", "peer-lost", "host-memory", "disk"
CHECKPOINT_CAUSES = ("bad-magic", "shard-on-resume")
"""Those that an older checkpoint may cure. After any other known cause, a run does not fall back."""
TIME_LIMIT, PREEMPTION = "time-limit", "preemption"


class Signature(NamedTuple):
    cause: str
    pattern: str
    hint: str


SIGNATURES = [
    Signature(
        "no-toolkit",
        r"could not select device driver.*gpu|failed to discover GPU vendor",
        "Docker cannot hand out GPUs. Install the NVIDIA Container Toolkit, then restart dockerd.",
    ),
    Signature(
        "old-driver",
        r"CUDA driver version is insufficient|unsatisfied condition: cuda>=|NVIDIA driver on your system is too old",
        "The image's CUDA is newer than the host's driver. Use an older CUDA image, or upgrade the driver.",
    ),
    Signature(
        "no-gpus",
        r"libnvidia-ml\.so\.1: cannot open shared object file|no CUDA-capable device is detected|No CUDA GPUs are",
        "The container got no GPUs. Set `gpus`, and check the driver and the NVIDIA Container Toolkit.",
    ),
    Signature(
        "architecture",
        r"no kernel image is available",
        "The program was not compiled for this GPU. Use a newer CUDA image, or a torch build that supports the card.",
    ),
    Signature(
        GPU_MEMORY,
        # llm.c prints "[CUDA ERROR] at file ...:", and the error on the next line.
        r"(?i)\b(cuda|cublas|nccl)\b.{0,500}\s{0,3}out of memory|torch\.(cuda\.)?OutOfMemoryError"
        r"|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED",
        "The GPU ran out of memory. Lower the micro batch size or the sequence length, or recompute activations.",
    ),
    Signature(
        HOST_MEMORY,
        r"OOMKilled|oom[-_]kill event|DataLoader worker .{0,30} is killed by signal: Killed",
        "The host ran out of memory. Raise docker.options.mem_limit or slurm.memory, or use fewer loader workers.",
    ),
    Signature(
        "shared-memory",
        r"Error while creating shared memory segment|insufficient shared memory|write to file </torch_",
        "/dev/shm is too small. Raise docker.options.shm_size, or remove it and ipc_mode to use the host's.",
    ),
    Signature(
        "duplicate-gpu",
        r"Duplicate GPU detected|invalid device ordinal",
        "There are more ranks than GPUs. Lower ranks_per_node, or add to `gpus`.",
    ),
    Signature(
        "memlock",
        r"ibv_(reg_mr|create_cq|create_qp).{0,200}Cannot allocate memory",
        "InfiniBand cannot pin memory. Raise the memlock limit (`ulimit -l unlimited`) on every node.",
    ),
    Signature(
        "docker-bridge",
        r"[Cc]onnect to 172\.17\..{0,200}(failed|returned)",
        "NCCL took Docker's bridge. Use host networking, and name the real interface in env.NCCL_SOCKET_IFNAME.",
    ),
    Signature(
        "port-taken",
        r"server socket has failed to listen|EADDRINUSE",
        "The master port is taken. Remove master_port to get a free one, or stop what holds it.",
    ),
    Signature(
        "no-passwd",
        r"getpwuid\(\): uid not found",
        'The image has no passwd entry for your uid. Add mounts = ["/etc/passwd:/etc/passwd:ro"].',
    ),
    Signature(
        "bad-magic",
        r"Bad magic",
        "llm.c was given a file of the wrong kind. Check that -e is a model and that -i and -j match only shards.",
    ),
    Signature(
        "precision",
        r"Precision is configured as",
        "The model's precision is not the build's. Build with the matching PRECISION, or use the other model file.",
    ),
    Signature(
        "no-mpi",
        r"MPI support is disabled",
        'llm.c was left to start by MPI. Use launcher = "llmc" and no -pi, so that it gets -pi fs.',
    ),
    Signature(
        "shard-on-resume",
        r"shard_num_samples == loader->shard_num_samples",
        "llm.c cannot resume here when shards differ in size. Resume again, which tries the checkpoint before.",
    ),
    Signature(
        DISK,
        r"No space left on device|Disk quota exceeded",
        "The disk is full. Make room (`containerrun prune --checkpoints`), and set min_free_disk to refuse early.",
    ),
    Signature(
        TIME_LIMIT,
        r"DUE TO TIME LIMIT",
        "Slurm's time limit ended the job. Raise slurm.time, or set slurm.requeue = true and checkpoint more often.",
    ),
    Signature(
        PREEMPTION,
        r"DUE TO PREEMPTION",
        "Slurm pre-empted the job. Set slurm.requeue = true, or resume it.",
    ),
    Signature(
        PEER_LOST,
        r"(?i)connection (reset|closed) by (remote )?peer|remote process exited|ncclRemoteError|DistNetworkError"
        r"|Watchdog caught collective operation timeout|connection was likely closed|gloo.{0,300}Broken pipe",
        "This rank lost a peer. Look at the other ranks' logs (`logs --all`), and at the network between the nodes.",
    ),
    # Last, since scripts often go on after it.
    Signature(
        "not-found",
        r"failed to (run command|execute) .{0,300}No such file|: (command )?not found$|can't execute",
        "A program was not found. Check its name, that it is on the PATH, and that a script has no Windows line ends.",
    ),
]


def signature(cause: str) -> Signature:
    return next(one for one in SIGNATURES if one.cause == cause)


def explain(text: str) -> Signature | None:
    return next((one for one in SIGNATURES if re.search(one.pattern, text, re.MULTILINE)), None)
