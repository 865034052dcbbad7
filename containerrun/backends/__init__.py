"""Where a run is placed: directly on machines, or under Slurm."""
