"""Saving on request in a plain torch loop, wherever it runs. Each trial imports torch several times."""

from pathlib import Path

import pytest
from support import wait_until

LOOP = """
import os, random, sys, time, torch, torch.distributed as dist
def train(rank=None):
    if rank is None:
        dist.init_process_group("gloo")
    else:
        dist.init_process_group("gloo", rank=rank, world_size=2)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    optimizer, step = torch.optim.SGD(model.parameters(), lr=0.01), 0
    if os.environ["CR_CHECKPOINT"]:
        step = torch.load(os.environ["CR_CHECKPOINT"])["step"]
    def save():
        dist.barrier()
        if not int(os.environ["LOCAL_RANK"] if rank is None else rank):
            torch.save({"step": step, "model": model.state_dict()}, "ckpt.pt")
        dist.barrier()
    path = os.environ["CR_SAVE_REQUEST"]
    while True:
        model(torch.ones(2)).sum().backward()
        time.sleep(random.choice([0, 0, 0.01, 0.05]))
        optimizer.step()
        step += 1
        if not dist.get_rank():
            print("step", step, "loss 1.0")
        if step % 50 == 0:
            time.sleep(0.5 * dist.get_rank())
        TEST
if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2) if sys.argv[1:] else train()
"""
MANUAL = """if os.path.exists(os.environ.get("CR_SAVE_REQUEST", "")):
            save()
            os.remove(os.environ["CR_SAVE_REQUEST"])"""
NOW_AND_THEN = "if step % 7 == 0 and os.path.exists(path): save()"
ONLY_FIRST = 'if not dist.get_rank() and os.path.exists(path): torch.save({"step": step}, "ckpt.pt")'


def steps(project):
    return [int(line.split()[1]) for line in project.log().splitlines() if line.startswith("step")]


def trains_on(project):
    done = len(steps(project))
    wait_until(lambda: len(steps(project)) > done + 10, "more steps", timeout_s=200)


def loses_no_step(project, command, test=MANUAL, saves=3, has_driver=True, **keys):
    project.write("train.py", LOOP.replace("TEST", test))
    project.add_run("job", command=command, gpus=0, **keys)
    project.ok("up", "job", "-d")
    trains_on(project)
    if not has_driver:
        project.host.kill(project.driver_pid())
    for _ in range(saves):
        for request in [project.start("save") for _ in range(2)]:
            assert Path(request.wait().expect(0).stdout.strip()).name == "ckpt.pt"
    said = project.ok("down").stderr
    assert project.status()["state"] == "stopped"
    assert f"at step {steps(project)[-1]}." in said
    assert project.status()["progress"]["step"] == steps(project)[-1]
    project.ok("up", "job", "--resume", "-d")
    trains_on(project)
    project.ok("down", "--now")
    assert steps(project) == list(range(1, len(steps(project)) + 1))
    assert "containerrun:" not in project.log()
    project.assert_nothing_left()


@pytest.mark.parametrize("test", [MANUAL, NOW_AND_THEN, ONLY_FIRST], ids=["manual", "now-and-then", "only-first"])
def test_on_the_host(project, bed, test):
    loses_no_step(project, f"{bed.torch}/bin/python train.py", test, saves=10, ranks_per_node=3)


@pytest.mark.parametrize("words", ["torchrun --nproc-per-node 2 train.py", "python train.py spawn"])
def test_a_command_that_starts_its_own_ranks(project, bed, words):
    loses_no_step(project, f"{bed.torch}/bin/{words}")


def test_in_docker(project, bed):
    keys = {"runtime": "docker", "image": bed.image("python"), "mounts": [f"{bed.torch}:{bed.torch}:ro"]}
    loses_no_step(project, f"{bed.torch}/bin/python train.py", ranks_per_node=2, **keys)


@pytest.mark.on("login")
@pytest.mark.parametrize("has_driver", [True, False])
def test_on_hosts_that_share_no_folder(project, bed, has_driver):
    project.write("train.py", "")
    for node in ("node1", "node2"):
        bed.make_private(node, project.dir)
    loses_no_step(project, f"{bed.torch}/bin/python train.py", has_driver=has_driver, hosts=["node1", "node2"])


@pytest.mark.on("login")
def test_under_slurm(project, bed):
    loses_no_step(project, f"{bed.torch}/bin/python train.py", slurm={"partition": "main"}, nodes=2)


def test_a_save_that_is_cut_short_leaves_the_last_one(project, bed):
    slow = """class Slow:
            def __reduce__(self):
                if os.path.exists(os.environ["CR_RUN_DIR"] + "/slow"):
                    print("saving")
                    time.sleep(1000)
                return int, ()
        if os.path.exists(path): torch.save({"step": step, "slow": Slow()}, "ckpt.pt")"""
    project.write("train.py", LOOP.replace("TEST", slow))
    project.add_run("job", command=f"{bed.torch}/bin/python train.py", gpus=0)
    project.ok("up", "job", "-d")
    saved = Path(project.ok("save").stdout.strip())
    before = saved.read_bytes()
    (project.run_dir() / "slow").touch()
    first = project.start("down")
    project.wait_for_log("saving")
    project.ok("down")
    first.wait()
    assert (saved.read_bytes(), project.status()["checkpoint"]) == (before, str(saved))
