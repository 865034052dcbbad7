"""`runs_per_gpu` under Slurm, with simulated cards."""

import pytest
from support.ranks import WORKSPACE
from support.slurm import submit, wait_for_job

SHELL = f'echo "port $MASTER_PORT"; until [ -e {WORKSPACE}/go ]; do sleep 0.1; done'


@pytest.mark.on("login")
def test_runs_share_a_job_that_ends_with_the_last(project):
    project.add_run("job", slurm={}, gpus=1, runs_per_gpu=2, shell=SHELL)
    job = submit(project, "job:a")
    assert submit(project, "job:b") == job
    runs = project.run_dirs()
    for run in runs:
        project.wait_for_log("port", run_dir=run)
    assert len({project.log(0, run) for run in runs}) == 2
    assert len({project.events("gpus", run)[0]["uuids"][0] for run in runs}) == 1

    project.ok("down", "job:a")
    project.write("go")
    project.ok("wait", "job:b")
    wait_for_job(project, job, "COMPLETED")
