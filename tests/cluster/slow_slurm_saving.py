"""Saving before Slurm's time limit and at a pre-emption: in containers, and with torch and a loader's workers."""

from functools import partial

import pytest
from support.paths import SYSTEM_PATH
from support.slurm import slurm, submit
from support.stepping import KEYS, LOOP, await_steps

pytestmark = [pytest.mark.on("login"), pytest.mark.timeout(900)]

WITH_TORCH = """
import os, time, torch
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
step = torch.load(os.environ["CR_CHECKPOINT"]) if os.environ["CR_CHECKPOINT"] else 0
for batch in torch.utils.data.DataLoader(torch.zeros(100_000, 4), num_workers=2):
    time.sleep(0.1)
    model(batch).sum().backward()
    optimizer.step()
    step += 1
    print("step", step, "loss 1.0 in attempt", os.environ["CR_ATTEMPT"])
    if os.path.exists(os.environ.get("CR_SAVE_REQUEST", "")):
        time.sleep(2)
        torch.save(step, f"{os.environ['CR_RUN_DIR']}/rank{os.environ['RANK']}_{step}.pt")
        os.remove(os.environ["CR_SAVE_REQUEST"])
"""


def log_of(project, name):
    submit(project, name)
    return partial(project.log, 0, project.run_dir(name))


def test_time_limit(project):
    project.write("train.py", LOOP)
    project.defaults |= KEYS | {"command": "python3 train.py", "gpus": 1}
    project.add_run("requeued", nodes=2, slurm={"time": "1"}, retries=1, env={"SAVE_SECONDS": "12"})
    project.add_run("signalled", slurm={"time": "1", "requeue": True, "signal": "USR2"})
    project.add_run("once", slurm={"time": "1"})
    *logs, once = (log_of(project, name) for name in ("requeued", "signalled", "once"))
    for log in logs:
        await_steps(log, attempt=2)
    project.run("wait", "once").expect(1)
    status = project.status("once")
    assert (status["failure"]["kind"], status["unsaved_steps"]) == ("timeout", 0)
    submit(project, "once", "--resume")
    await_steps(once, attempt=2)


def test_preemption(project, bed):
    project.write("train.py", LOOP)
    project.write("with_torch.py", WITH_TORCH)
    project.defaults |= KEYS | {"gpus": 1, "slurm": {"partition": "warning"}}
    project.add_run("docker", runtime="docker", image=bed.image("python"), command="python3 train.py", nodes=2)
    keys = {"checkpoint_glob": "${run_dir}/rank0_*.pt", "env": {"PATH": f"{bed.torch}/bin:{SYSTEM_PATH}"}}
    project.add_run("torch", launcher="torchrun", command="with_torch.py", nodes=2, **keys)
    logs = [log_of(project, name) for name in ("docker", "torch")]
    for log in logs:
        await_steps(log, attempt=1)
    slurm(project, "sbatch", "-p", "urgent", "-N2", "--gres=gpu:8", "--wrap", "true")
    for log in logs:
        await_steps(log, attempt=2)
