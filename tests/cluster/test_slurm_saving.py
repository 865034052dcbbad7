"""Ranks that can be asked to save lose no step when Slurm ends their job. slow_slurm_saving.py has more."""

import re
from functools import partial

import pytest
from support.slurm import slurm, submit
from support.stepping import KEYS, LOOP, await_steps

pytestmark = pytest.mark.on("login")


def test_a_preemption_waits_for_a_save(project):
    """Slurm's SIGTERM reaches every process, with a notice or not, and ends a shell, a tee and a background stage."""
    project.write("train.py", LOOP)
    project.add_run("sudden", nodes=2, gpus=1, slurm={"partition": "main"}, command="python3 train.py", **KEYS)
    stages = [
        {"name": "watch", "command": "sleep 1000", "background": True},
        {"name": "train", "shell": "python3 train.py | tee out.txt; echo finished", **KEYS},
    ]
    project.add_run("warned", gpus=1, slurm={"partition": "warning"}, stages=stages)
    logs = []
    for name, stage in (("sudden", None), ("warned", "train")):
        submit(project, name)
        logs.append(partial(project.log, 0, project.run_dir(name), stage))
    for log in logs:
        await_steps(log, attempt=1)
    slurm(project, "sbatch", "-p", "urgent", "-N2", "--gres=gpu:8", "--wrap", "true")
    for log in logs:
        await_steps(log, attempt=2)
    assert re.search(r"attempt: +2, from /.*\n +requeued: .* ago: .*pre-empted", project.ok("status", "sudden").stdout)

    slurm(project, "scancel", project.status("sudden")["slurm_job"])
    project.run("wait", "sudden").expect(130)
    assert project.status("sudden")["unsaved_steps"] == 0
    project.ok("down", "warned")
    project.assert_nothing_left()
