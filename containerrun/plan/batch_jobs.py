"""Says what a cluster's queue can do of sharing cards and waiting for another run."""

from containerrun.plan.model import Plan


def can_wait_for(plan: Plan, other: Plan) -> bool:
    """Whether the cluster can hold the plan's job until the other's has ended."""
    return bool(plan.config.slurm and other.config.slurm)


def runs_per_job(plan: Plan) -> int:
    """Count the runs that a Slurm job has room for."""
    return plan.config.runs_per_gpu if plan.config.gpus and plan.config.slurm else 1
