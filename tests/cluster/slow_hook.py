"""The hook in plain torch loops, wherever they run. Each trial imports torch several times."""

import pytest
from support import wait_until

SHARDED = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
dist.init_process_group("gloo")
model = torch.nn.Linear(2, 2)
optimizer, scaler, start = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu"), 0
def state():
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer)))
if sys.argv[1:]:
    dcp.load(loaded := state(), checkpoint_id=sys.argv[1])
    set_state_dict(model, optimizer, model_state_dict=loaded["model"], optim_state_dict=loaded["optimizer"])
    start = int(sys.argv[1].rpartition("_")[2])
for step in range(start + 1, 31):
    scaler.scale(model(torch.ones(2)).sum() * (float("inf") if step < 4 else 1)).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    if step % 10 == 0:
        dcp.save(state(), checkpoint_id=f"out/at_{step}")
    if step == 14 and not start:
        sys.exit(1)
"""
SPAWNED = """
import os, time, torch
def train(rank):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    for step in range(1, 5001):
        optimizer.step()
        while step in (20, 40) and not os.path.exists(f"{os.environ['CR_RUN_DIR']}/go{step}"):
            time.sleep(0.05)
if __name__ == "__main__":
    torch.multiprocessing.start_processes(train, nprocs=2, start_method="fork")
"""


def resumes(project, bed, **keys):
    project.write("train.py", SHARDED)
    keys |= {"gpus": 0, "retries": 1, "retry_delay": 0, "resume_args": "${checkpoint}"}
    project.add_run("job", command=f"{bed.torch}/bin/python train.py", **keys)
    project.ok("up", "job")
    status = project.status()
    assert (status["attempt"], status["progress"]["step"]) == (2, 30)
    assert status["checkpoint"].endswith("/out/at_30")
    assert "containerrun:" not in project.log()


def test_a_sharded_checkpoint_in_docker(project, bed):
    mounts = [f"{bed.torch}:{bed.torch}:ro"]
    resumes(project, bed, runtime="docker", image=bed.image("python"), mounts=mounts, ranks_per_node=2)


@pytest.mark.on("login")
def test_a_sharded_checkpoint_under_slurm(project, bed):
    resumes(project, bed, slurm={"partition": "main"}, nodes=2)


def test_a_scripts_own_processes_with_no_driver(project, bed):
    def reaches(step):
        wait_until(lambda: (project.status()["progress"] or {}).get("step") == step, f"step {step}")

    project.write("train.py", SPAWNED)
    project.add_run("job", command=f"{bed.torch}/bin/python train.py", gpus=0)
    project.ok("up", "job", "-d")
    reaches(20)
    project.host.kill(project.driver_pid())
    (project.run_dir() / "go20").touch()
    reaches(40)
    (project.run_dir() / "go40").touch()
    project.wait_for_state("succeeded")
    reaches(5000)
