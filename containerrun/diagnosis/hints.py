"""Explains known error messages. The first in the table that matches wins, so causes come before their symptoms."""

import re
from typing import NamedTuple

from containerrun.trainers.in_rank import cards

GPU_MEMORY, PEER_LOST, HOST_MEMORY, DISK = "gpu-memory", "peer-lost", "host-memory", "disk"
BAD_CHECKPOINT, SHARD_ON_RESUME, NOT_EXECUTABLE = "bad-checkpoint", "shard-on-resume", "not-executable"
CHECKPOINT_CAUSES = (BAD_CHECKPOINT, "bad-magic", SHARD_ON_RESUME)
"""Those that an older checkpoint may cure. After any other known cause, a run does not fall back."""
GPU_FAULT = "gpu-fault"
GPUS_UNSAID, OTHER_GPU, LAUNCHER = "gpus-not-set", "gpu-not-held", "own-launcher"
NO_CHECKPOINT, WOULD_OVERWRITE = "no-usable-checkpoint", "would-overwrite"
LEFT_RUNNING, IO_ERROR = "left-running", "io-error"
TIME_LIMIT, PREEMPTION = "time-limit", "preemption"
PRUNE, ALL_LOGS = "containerrun prune --checkpoints", "containerrun logs --all"
"""Commands in hints, which are completed for the run that failed."""


class Signature(NamedTuple):
    cause: str
    pattern: str
    hint: str
    needs_error: bool = False
    """Programs often print it and go on, so it counts only in the error itself."""


SIGNATURES = [
    Signature(
        WOULD_OVERWRITE,
        r"is a checkpoint that this run did not write",
        "Have the script save under ${run_dir}, or move that file away. To let a run save over it, add --overwrite.",
    ),
    Signature(
        GPUS_UNSAID,
        re.escape(cards.ASKS),
        "This machine has GPUs, and a run sees only those that it holds. Add gpus = 1 for a free one, or gpus = 0 "
        "for the CPU. On the command line, that is --set gpus=1.",
    ),
    Signature(
        OTHER_GPU,
        re.escape(cards.TAKES),
        "The run's cards are in CUDA_VISIBLE_DEVICES, and are cuda:0, cuda:1 and so on. Choose them with `gpus` alone.",
    ),
    Signature(
        LAUNCHER,
        rf"{cards.FAILS}(torchrun |accelerate |deepspeed |the script .* started once a rank)",
        'A command that starts its own ranks, or uses all the cards in one process, needs launcher = "own", '
        "and as many GPUs and nodes as it is told of.",
    ),
    Signature(
        "no-toolkit",
        r"could not select device driver.*gpu|failed to discover GPU vendor",
        "Docker cannot hand out GPUs. Install the NVIDIA Container Toolkit, then restart dockerd.",
    ),
    Signature(
        "no-cdi",
        r"unresolvable CDI devices",
        "The engine has no CDI description of these GPUs. As root, run `nvidia-ctk cdi generate "
        "--output=/etc/cdi/nvidia.yaml`.",
    ),
    Signature(
        "runtime-hook",
        r"invoking the NVIDIA Container Runtime Hook directly",
        'This machine hands out GPUs only through NVIDIA\'s runtime. Set docker.options.runtime = "nvidia".',
    ),
    Signature(
        "driver-mismatch",
        r"(?i)driver/library version mismatch",
        "The NVIDIA driver was upgraded, but the old kernel module is still loaded. Reboot the machine.",
    ),
    Signature(
        "fabric-manager",
        r"system not yet initialized",
        "The GPUs are waiting for Fabric Manager. Start the nvidia-fabricmanager service, of the same version as the "
        "driver.",
    ),
    Signature(
        "forward-compatibility",
        r"forward compatibility was attempted",
        "The image's CUDA is newer than the host's driver, and this card cannot use the compatibility libraries. Use "
        "an older CUDA image, or upgrade the driver.",
    ),
    Signature(
        "ptx-toolchain",
        r"PTX was compiled with an unsupported toolchain",
        "The driver is too old for this compiler's PTX. Compile for the card itself (for llm.c, set "
        "env.GPU_COMPUTE_CAPABILITY), use an older CUDA image, or upgrade the driver.",
    ),
    Signature(
        "cuda-13",
        r"\bcudaMemLocation\b",
        "This code does not compile with CUDA 13, which changed cudaMemAdvise. Use a CUDA 12 image.",
    ),
    Signature(
        "old-driver",
        r"CUDA driver version is insufficient|unsatisfied condition: cuda>=|NVIDIA driver on your system is too old",
        "The image's CUDA is newer than the host's driver. Use an older CUDA image, or upgrade the driver.",
    ),
    Signature(
        "no-gpus",
        r"libnvidia-ml\.so\.1: cannot open shared object file|no CUDA-capable device is detected|No CUDA GPUs are"
        r"|libcuda\.so\.1: cannot open shared object file|Found no NVIDIA driver",
        "The program found no GPUs. Set gpus = 1. If it is set, check the driver and the NVIDIA Container Toolkit.",
    ),
    Signature(
        "architecture",
        r"no kernel image is available",
        "The program was not compiled for this GPU. Use a newer CUDA image, or a torch build that supports the card.",
    ),
    Signature(
        GPU_FAULT,
        r"uncorrectable (ECC|NVLink) error",
        "A GPU has a hardware fault. Find it with `nvidia-smi -q`, and have it reset or replaced. Until then, leave "
        "it out of `gpus` or gpu_pool.",
    ),
    Signature(
        "illegal-access",
        r"illegal memory access",
        "A kernel used memory that is not its own, which is usually a bug or an index out of range. Set "
        'env.CUDA_LAUNCH_BLOCKING = "1" to see where. If it happens on only one card, suspect the card.',
    ),
    Signature(
        "gpu-uuid",
        r"invalid literal for int\(\) with base 10: .(GPU|MIG)-",
        'The program takes CUDA_VISIBLE_DEVICES for numbers, and it holds UUIDs. Set gpu_id_format = "index".',
    ),
    Signature(
        "breakpoint",
        r"\bBdbQuit\b",
        'The script reached a breakpoint, and ranks have no terminal. Remove it, or set env.PYTHONBREAKPOINT = "0".',
    ),
    Signature(
        GPU_MEMORY,
        # llm.c prints "[CUDA ERROR] at file ...:", and the error on the next line.
        r"(?i)\b(cuda|cublas|nccl)\b.{0,500}\s{0,3}out of memory|torch\.(cuda\.)?OutOfMemoryError"
        r"|CUDA_ERROR_OUT_OF_MEMORY|CUBLAS_STATUS_ALLOC_FAILED",
        "The GPU ran out of memory. Lower the micro batch size or the sequence length, or recompute activations.",
        needs_error=True,
    ),
    Signature(
        HOST_MEMORY,
        r"OOMKilled|oom[-_]kill event|DataLoader worker .{0,30} is killed by signal: Killed",
        "The host ran out of memory. Raise docker.options.mem_limit, slurm.memory or kubernetes.memory, or use fewer "
        "loader workers.",
    ),
    Signature(
        "shared-memory",
        r"Error while creating shared memory segment|insufficient shared memory|write to file </torch_"
        r"|DataLoader worker .{0,30} is killed by signal: Bus error",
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
        SHARD_ON_RESUME,
        r"shard_num_samples == loader->shard_num_samples",
        "llm.c cannot resume here when shards differ in size. Start a new run from the weights, by giving -e the "
        "checkpoint's model file, and make the shards equal so that later runs can resume.",
    ),
    Signature(
        DISK,
        r"No space left on device|Disk quota exceeded",
        f"The disk is full. Make room (`{PRUNE}`), and set min_free_disk to refuse early.",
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
        "file-system",
        r"Stale (NFS )?file handle|Transport endpoint is not connected|transport endpoint shutdown",
        "A network file system has gone away. Check its mount on that machine, then resume. To outlast an outage, "
        "raise retries and retry_delay.",
        needs_error=True,
    ),
    Signature(
        BAD_CHECKPOINT,
        r"PytorchStreamReader failed|UnpicklingError|EOFError: Ran out of input|Invalid magic number; corrupt"
        r"|Error while deserializing header|unexpected EOF, expected \d+ more bytes"
        r'|torch/serialization\.py", line \d+, in _?(legacy_)?load\b[\s\S]{0,2000}'
        r"(EOFError|Errno 22|storages|\.tar format)"
        r"|Error: (Unexpected end of file|Partial read) at (?!\S*(dataloader|tokenizer)\.h)|Assertion .state_header",
        "A checkpoint or model file did not load: it is cut short, or not what the program expects. If the run was "
        "resuming from it, the next attempt takes an older checkpoint. Otherwise replace the file.",
        needs_error=True,
    ),
    Signature(
        IO_ERROR,
        r"Input/output error|Error: File read error at|^on \S+: sh: \d+: (echo|printf): .*I/O error",
        "A file could not be read or written. Check the disk or the file server (`df`, `dmesg`), then resume. To "
        "outlast an outage, raise retries and retry_delay.",
        needs_error=True,
    ),
    Signature(
        "missing-data",
        r"FileNotFoundError|Error: Failed to open file|Error: (no files found matching|failed to glob)"
        r"|Error: (Unexpected end of file|Partial read) at \S*dataloader\.h|Error: file size is not as expected",
        "A file that the run needs is missing or cut short. Check the path, that its file system is mounted, and that"
        " a container can see it (`mounts`).",
        needs_error=True,
    ),
    Signature(
        "download",
        r"\b(requests\.exceptions|urllib3\.exceptions|botocore\.exceptions|aiohttp[\w.]*|httpx|httpcore)"
        r"\.\w*(Connect|Timeout|Retry|Protocol|Chunked|Payload)\w*|urllib\.error\.URLError|IncompleteRead\("
        r"|\b(429|50[0234]) (Client|Server) Error|HTTP Error (429|50[0234])|Could not resolve host"
        r"|ConnectionError: Couldn.t reach|We couldn.t connect to",
        "A download failed. Check that machine's network and proxy, or fetch the data beforehand. To outlast an "
        "outage, raise retries and retry_delay.",
        needs_error=True,
    ),
    Signature(
        PEER_LOST,
        r"(?i)connection (reset|closed) by (remote )?peer|remote process exited|ncclRemoteError|DistNetworkError"
        r"|Watchdog caught collective operation timeout|connection was likely closed|gloo.{0,300}Broken pipe"
        r"|Operation timed out after \d+ ms|Aborting process on rank \d+ due to timeout",
        f"This rank lost a peer. Look at the other ranks' logs (`{ALL_LOGS}`), and at the network between the nodes.",
    ),
    Signature(
        "nccl-system",
        r"unhandled system error|ncclSystemError",
        "A system call failed inside NCCL, often for a small /dev/shm or the wrong network interface. Set "
        'env.NCCL_DEBUG = "INFO" to see which.',
    ),
    Signature(
        NOT_EXECUTABLE,
        r"cannot execute binary file|Exec format error",
        "A program was found but could not be run. Check that it is executable (chmod +x), that it is built for this "
        "machine, and that your user may read it: an image's Python under /root is closed to others.",
        needs_error=True,
    ),
    # Last, since scripts often go on after it.
    Signature(
        "not-found",
        r"failed to (run command|execute) .{0,300}No such file|: (command )?not found$|can't execute",
        "A program was not found. Check its name, that it is on the PATH, and that a script has no Windows line ends.",
    ),
]


_FILE_CAUSES = (IO_ERROR, "missing-data")
_OF_A_CHECKPOINT = re.compile(
    # In the file's name, or in that of a function on the way to it.
    r"(?:Error|Errno)\b.{0,300}(?:ckpt|checkpoint|safetensors|(?:state|model|optim|meta|rng|weights)[\w.-]*\.\w+['\"])"
    r"|, in \w*(?:(?:load|restore)\w*(?:checkpoint|ckpt|state)|resume)|read error at (?!\S*dataloader)",
    re.IGNORECASE,
)


def signature(cause: str) -> Signature:
    return next(known for known in SIGNATURES if known.cause == cause)


def explain(text: str, error: str | None = None, checkpoint: str = "") -> Signature | None:
    """Find the known cause that a text shows.

    `error` is the part of the text that is the error itself. `checkpoint` names the one that was to be loaded.
    """
    error = text if error is None else error
    # A missing part of a checkpoint is no outage: with another cause, the run would not fall back.
    is_of_checkpoint = _OF_A_CHECKPOINT.search(error) or (checkpoint and checkpoint in error)
    matching = [
        known
        for known in SIGNATURES
        if not (is_of_checkpoint and known.cause in _FILE_CAUSES)
        and re.search(known.pattern, error if known.needs_error else text, re.MULTILINE)
    ]
    # Nor may a warning above it hide that a checkpoint did not load.
    if any(known.cause in CHECKPOINT_CAUSES and re.search(known.pattern, error) for known in matching):
        matching = [known for known in matching if re.search(known.pattern, error, re.MULTILINE)]
    return next(iter(matching), None)
