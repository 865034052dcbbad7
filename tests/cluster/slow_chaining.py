"""`runs_per_gpu`, `--after` and `continue` in containers, over ssh and under Slurm."""

import re
from collections import Counter

import pytest
from support import wait_until
from support.paths import SYSTEM_PATH
from support.ranks import WORKSPACE, kill_driver
from support.slurm import job_state, slurm, submit

UNTIL_GO = f"echo ready; until [ -e {WORKSPACE}/go ]; do sleep 0.1; done"
TRAIN = f'{UNTIL_GO}; [ "$CR_TAG" != bad ]; echo "from ${{checkpoint}}"; echo weights >"${{run_dir}}/step_$steps.txt"'
KEYS = {"checkpoint_glob": "${run_dir}/step_*.txt", "params": {"steps": 7}}


def add_chain(project, **keys):
    project.add_run("train", shell=TRAIN, gpus=1, **KEYS, **keys)
    project.add_run("eval", command="cat ${after.checkpoint}", gpus=1, **keys)


def finish_chain(project):
    project.write("go")
    project.ok("wait", "eval")
    assert "weights" in project.log(0, project.run_dir("eval"))
    assert re.search(r"from /\S+/step_7.txt", project.ok("continue", "train", "--set", "steps=9").stdout)


@pytest.mark.parametrize("place", ["docker", "ssh"])
def test_a_chain_holds_no_card_while_it_waits(project, bed, place):
    keys = {"runtime": "docker", "image": bed.image("gcc")} if place == "docker" else {"hosts": ["node2"]}
    add_chain(project, gpu_pool=[0, 1], **keys)
    project.ok("up", "train", "-d")
    project.ok("up", "eval", "-d", "--after", "train")
    project.ok("up", "train:beside", "--set", "shell='true'")
    finish_chain(project)


@pytest.mark.on("login")
def test_a_job_waits_through_a_requeue(project):
    add_chain(project, slurm={})
    train, _ = submit(project, "train"), submit(project, "train:bad")
    waiting = submit(project, "eval", "--after", "train")
    submit(project, "eval:bad", "--after", "train:bad")
    project.wait_for_log("ready", run_dir=project.run_dir("train"))
    slurm(project, "scontrol", "requeue", train)
    wait_until(lambda: job_state(project, train) == "PENDING", "the requeue")
    assert job_state(project, waiting) == "PENDING"
    assert "waits for train/" in project.status("eval")["reason"]
    slurm(project, "scontrol", "update", f"JobId={train}", "StartTime=now")
    finish_chain(project)
    project.run("wait", "eval:bad").expect(130)
    assert "did not succeed" in project.status("eval:bad")["reason"]


def test_containers_share_evenly_and_keep_off_a_card_that_another_user_has_come_onto(project, bed):
    keys = {"runtime": "docker", "image": bed.image("gcc"), "gpus": 1, "gpu_pool": [0, 1], "runs_per_gpu": 3}
    project.add_run("job", params={"x": 0}, shell=f": $x; {UNTIL_GO}", **keys)
    project.ok("sweep", "job", "-d", "x=1,2,3,4")
    wait_until(lambda: sum("ready" in project.log(0, run) for run in project.run_dirs()) == 4, "all four to run")
    assert Counter(project.events("gpus", run)[0]["indexes"][0] for run in project.run_dirs()) == {0: 2, 1: 2}
    stranger = bed.host("node1", "bob").output("sh", "-c", "setsid sleep 60 >/dev/null 2>&1 & echo $!")
    bed.gpus("node1").set(0, pid=int(stranger))
    project.ok("up", "job", "-d")
    assert project.events("gpus", project.run_dir("job"))[0]["indexes"] == [1]
    project.run("up", "job:more").expect(75)
    project.host.kill(int(stranger))


@pytest.mark.on("login")
def test_a_run_waits_inside_an_allocation(project):
    add_chain(project, slurm={})
    lines = "containerrun up train -d && containerrun up eval --after train"
    shell = project.spawn("salloc", "--gres=gpu:1", "sh", "-c", lines)
    wait_until(lambda: "eval/" in shell.stderr, lambda: shell.stderr)
    assert project.status("eval")["state"] == "queued"
    project.write("go")
    assert "weights" in shell.wait().expect(0).stdout


def test_a_run_waits_for_one_that_has_lost_its_driver(project):
    add_chain(project)
    project.ok("up", "train", "-d")
    kill_driver(project)
    project.ok("up", "eval", "-d", "--after", "train")
    project.ok("up", "eval:dropped", "-d", "--after", "train")
    project.ok("down", "eval:dropped")
    finish_chain(project)
    assert not project.events("attempt", project.run_dir("eval:dropped"))


@pytest.mark.on("login")
def test_hugging_face_is_evaluated_and_trained_further_with_no_key(project, bed):
    project.copy_standin("hf")
    env = {"PATH": f"{bed.torch}/bin:{SYSTEM_PATH}", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
    project.add_run("job", command="python with_parser.py --use_cpu --max_steps 10 --logging_steps 1", env=env, gpus=0)
    project.add_run("eval", command="ls ${after.checkpoint}")
    project.ok("up", "job", "-d")
    assert "model.safetensors" in project.ok("up", "eval", "--after", "job").stdout
    project.ok("continue", "job", "--", "--max_steps", "15")
    assert project.status("job:continued")["checkpoint"].endswith("checkpoint-15")
    assert project.log(0, project.run_dir("job:continued")).count("'loss'") == 5


def test_keep_spares_the_checkpoint_that_a_queued_run_will_read(project, bed):
    add_chain(project, keep=1, gpu_pool=[0])
    project.write("go")
    project.ok("up", "train")
    first = project.run_dir("train")
    bed.gpus("node1").set(0, pid=1)
    project.ok("up", "eval", "-d", "--after", "train")
    for _ in range(2):
        project.ok("up", "train", "--set", "gpus=0")
    project.ok("prune", "--checkpoints")
    bed.gpus("node1").set(0, pid=0)
    project.ok("wait", "eval")
    assert project.events("after_met", project.run_dir("eval"))[0]["checkpoint"] == str(first / "step_7.txt")
