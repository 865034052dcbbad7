"""Starts the driver inside a batch job, which runs this module from the run's copy of containerrun."""

import os
import sys
import time

from containerrun.driver.main import drive
from containerrun.plan.secrets import take_carried
from containerrun.plan.suggested import start_command
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.status.model import Status


def main(run_dir: str, job: str = "") -> int:
    run, job = RunDir(run_dir), job or os.environ["SLURM_JOB_ID"]
    ids = (job, "_".join(os.environ.get(name, "") for name in ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID")))
    # The job may start before `up` has recorded its id, or before a shared file system shows that here.
    deadline = time.monotonic() + 90
    while (history := read_history(run)).slurm_job not in ids and time.monotonic() < deadline:
        time.sleep(0.1)
    if history.slurm_job not in ids or history.outcome:
        resume = start_command(run.plan, "up", "--resume")
        print(f"containerrun: job {job} is no longer this run's. To continue the run, use `{resume}`.")
        return 1
    take_carried(run.plan)
    drive(run)
    return Status(run, read_history(run)).exit_code


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
