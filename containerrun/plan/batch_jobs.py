"""Says what a cluster's queue can do of sharing cards and waiting for another run."""

from shlex import join

from containerrun.plan.model import Plan
from containerrun.plan.suggested import command


def can_wait_for(plan: Plan, other: Plan) -> bool:
    """Whether the cluster can hold the plan's job until the other's has ended."""
    return bool(plan.config.slurm and other.config.slurm)


def sharing_refusal(plan: Plan) -> str:
    start, without = "runs_per_gpu: the cluster gives each job whole cards.", "without: --set runs_per_gpu=1."
    if not (slurm := plan.config.slurm):
        return f"{start} Go {without}"
    asked = {"partition": slurm.partition, "account": slurm.account, "qos": slurm.qos, "time": slurm.time}
    asked |= {"mem": slurm.memory, "constraint": slurm.constraint, "gres": f"gpu:{plan.config.gpus}"}
    asked |= {"cpus-per-task": str(plan.config.runs_per_gpu * (slurm.cpus_per_node or 1))}
    flags = [f"--{flag}={value}" for flag, value in asked.items() if value]
    job = join(["sbatch", *flags, "--wrap", command(plan.file, "sweep", plan.name, "--set", "slurm=false")])
    return f"{start} Have one job run all the trials: `{job}`. Or go {without}"
