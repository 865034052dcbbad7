"""Real torchrun and accelerate on one machine."""

import re

import pytest
from support.odd_text import ODD_ARGS, add_odd_run, assert_unchanged
from support.paths import SYSTEM_PATH

WORKER = """
    import os, signal, subprocess, sys, time
    rank = os.environ["RANK"]
    subprocess.Popen(["sleep", "infinity"], start_new_session=True)
    print(f"rank {rank} of {os.environ['WORLD_SIZE']} is ready")
    while rank != "1" or not os.path.exists(os.environ["CONTAINERRUN_WORKSPACE"] + "/crash"):
        time.sleep(0.02)
    print("last words")
    os._exit(7)
"""


@pytest.fixture
def torch_env(project, bed):
    project.defaults["gpus"] = 0
    return {"PATH": f"{bed.torch}/bin:{SYSTEM_PATH}"}


def start_workers(project, torch_env, launcher, ranks=2, **keys):
    project.write("worker.py", WORKER)
    project.add_run("job", launcher=launcher, ranks_per_node=2, command="worker.py", env=torch_env, **keys)
    project.ok("up", "job", "-d")
    for rank in range(ranks):
        project.wait_for_log(f"rank {rank} of {ranks} is ready", rank)


@pytest.mark.parametrize(("launcher", "command"), [("torchrun", ["-m", "show"]), ("accelerate", ["show.py"])])
def test_odd_text_reaches_every_worker(project, torch_env, launcher, command):
    add_odd_run(project, command, torch_env, launcher=launcher, ranks_per_node=2)
    project.ok("up", "odd", "--", *ODD_ARGS)
    assert_unchanged(project, ranks=2)


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_the_failed_rank_keeps_its_exit_code(project, torch_env, launcher):
    start_workers(project, torch_env, launcher)
    project.write("crash")
    project.run("wait").expect(1)
    failure = project.status()["failure"]
    assert (failure["kind"], failure["rank"], failure["exit_code"]) == ("exit", 1, 7)
    assert project.log(1) == "rank 1 of 2 is ready\nlast words\n"
    project.assert_nothing_left()


def test_no_worker_outlives_a_killed_torchrun(project, torch_env):
    start_workers(project, torch_env, "torchrun", ranks=3, launcher_args="--nproc-per-node 3 --rdzv-backend=static")
    (journal,) = project.run_dir().rglob("journal")
    project.host.kill(int(re.search(r"start launcher (\d+)", journal.read_text())[1]))
    project.run("wait").expect(1)
    failure = project.status()["failure"]
    assert (failure["rank"], failure["signal"]) == (None, "SIGKILL")
    assert "torchrun" in failure["message"]
    project.assert_nothing_left()


def test_a_wrong_launcher_flag_is_shown(project, torch_env):
    project.write("worker.py", WORKER)
    project.add_run("job", launcher="torchrun", launcher_args="--max-restarts=x", command="worker.py", env=torch_env)
    assert "invalid int value" in project.run("up", "job").expect(1).stderr
    assert "invalid int value" in (project.run_dir() / "launcher_node0.log").read_text()


def test_a_launch_with_too_few_workers_is_reported(project, torch_env):
    project.write("hello.py", "print('hello')")
    keys = {"launcher": "accelerate", "launcher_args": "--cpu", "ranks_per_node": 2}
    project.add_run("job", command="hello.py", env=torch_env, **keys)
    assert "accelerate started 1 of 2 ranks" in project.ok("up", "job").stderr
