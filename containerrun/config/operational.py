"""Tells which settings only supervise or place a run, and do not change what it computes."""

import re

from containerrun.config.schema import CLUSTERS

_RUNTIME_VARIABLE = re.compile(
    r"""(NCCL|TORCH_NCCL|GLOO|UCX|FI|OMPI_MCA|WANDB)_\w+ | \w+_NUM_THREADS | (HTTPS?|NO)_PROXY | (https?|no)_proxy
    | PYTORCH_(CUDA_)?ALLOC_CONF | CUDA_LAUNCH_BLOCKING
    | TORCH_(DISTRIBUTED_DEBUG|CPP_LOG_LEVEL|SHOW_CPP_STACKTRACES|LOGS)
    | PYTHON(FAULTHANDLER|UNBUFFERED|WARNINGS) | TOKENIZERS_PARALLELISM | TRANSFORMERS_(VERBOSITY|OFFLINE)
    | HF_(HUB|DATASETS)_OFFLINE | TQDM_\w+ | TMPDIR""",
    re.VERBOSE,
)
# These tell a build where to find the library.
_LOCATION = re.compile(r"\w+_(HOME|ROOT|ROOT_DIR|PATH|(INCLUDE|LIB|LIBRARY)(_DIR)?|VERSION)|NCCL_DIR|UCX_DIR")


def is_runtime_variable(name: str) -> bool:
    """Whether an environment variable only tunes communication, memory or logging, and so means nothing to a build."""
    return bool(_RUNTIME_VARIABLE.fullmatch(name)) and not _LOCATION.fullmatch(name)


_KEY = re.compile(
    r"""(stages\.[^.]+\.)?(timeout | stall_timeout | grace | retries | retry_delay | progress_regex | skip_checks
        | save_every | stacks | ready | gpus | gpu_id_format | env\.(?P<variable>.+))
    | node_timeout | hook_timeout | on_success | on_failure | notify | schedule | if_changed | keep | promote_if
    | on | objective | metrics_interval | min_free_disk | pass_env | env_file | sweep(\..+)?
    | hosts | spare_hosts | master_addr | master_port | gpu_pool | gpu_health | allow_busy_gpus | docker\.context
    | runs_per_gpu
    | docker\.options\.(shm_size | (mem|memswap|pids|oom|cpu|cpuset|blkio)_\w+ | nano_cpus | ulimits | ipc_mode)""",
    re.VERBOSE,
)


def is_operational(key: str) -> bool:
    """Whether `--resume` takes a change of this dotted key without `--allow-changes`."""
    if key.partition(".")[0] in CLUSTERS:
        return True
    found = _KEY.fullmatch(key)
    return bool(found and (not found["variable"] or is_runtime_variable(found["variable"])))
