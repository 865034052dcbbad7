"""Places a run under Slurm."""
