"""What a rank inherits from the shell and the Slurm task that started it, and needs put right."""

from collections.abc import Mapping
from shlex import join

from containerrun.plan.bind import Process

_FUNCTIONS = "CONTAINERRUN_BASH_FUNCTIONS"
_SLURM_TWINS = {
    "SLURM_PROCID": "RANK",
    "SLURM_LOCALID": "LOCAL_RANK",
    "SLURM_NTASKS": "WORLD_SIZE",
    "SLURM_NPROCS": "WORLD_SIZE",
    "SLURM_STEP_NUM_TASKS": "WORLD_SIZE",
    "SLURM_NTASKS_PER_NODE": "LOCAL_WORLD_SIZE",
}
_SLURM_LISTS = ("SLURM_TASKS_PER_NODE", "SLURM_STEP_TASKS_PER_NODE")


def carry_functions(environ: Mapping[str, str]) -> dict[str, str]:
    """Exported bash functions, such as `module`, in a variable that sh passes on. It drops their own, odd names."""
    functions = [f"{name}={body}" for name, body in environ.items() if name.startswith("BASH_FUNC_")]
    return {_FUNCTIONS: join(functions)} if functions else {}


def start_function(processes: list[Process]) -> list[str]:
    """The lines of job.sh that define cr_start, which is cr_exec once these things are right.

    Frameworks believe Slurm's task variables over RANK, and Slurm's task is a whole node. The user's `env` wins.
    """
    own = {name for process in processes for name in process.env}
    values = {name: f"${twin}" for name, twin in _SLURM_TWINS.items()}
    values |= dict.fromkeys(_SLURM_LISTS, "$LOCAL_WORLD_SIZE(x$NNODES)")
    agree = [f'[ -z "${{{name}-}}" ] || {name}="{value}"' for name, value in values.items() if name not in own]
    return [
        "cr_start() {",
        'if [ -n "${SLURM_PROCID-}${SLURM_NTASKS-}" ] && [ -n "${RANK-}" ] && [ -n "${LOCAL_WORLD_SIZE-}" ]; then',
        *agree,
        ":" if "SLURM_GTIDS" in own else "unset SLURM_GTIDS",
        "fi",
        f'[ "$1" != bash ] || [ -z "${{{_FUNCTIONS}-}}" ] || eval "set -- env ${_FUNCTIONS}" \'"$@"\'',
        'cr_exec "$@"',
        "}",
    ]
