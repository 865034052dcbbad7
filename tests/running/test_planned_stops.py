"""Saving on request, with a plain loop that needs no torch: `save`, `down` and SIGTERM."""

import shutil
import signal
import sys
from pathlib import Path

import pytest
from support import wait_until

# The ranks wait for each other at each step and in each save, as collectives do. So a save that only some enter hangs.
LOOP = """
import os, pickle, time
rank, world, folder = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), os.environ["CR_RUN_DIR"]
def barrier(name):
    name = f"{folder}/barriers/{os.environ['CR_ATTEMPT']}.{name}"
    os.makedirs(f"{name}/{rank}")
    while len(os.listdir(name)) < world:
        time.sleep(0.005)
step = pickle.load(open(os.environ["CR_CHECKPOINT"], "rb")) if os.environ["CR_CHECKPOINT"] else 0
while True:
    time.sleep(0.02 * rank + 0.01)
    barrier(step := step + 1)
    print("step", step, "loss 1.0")
    while os.path.exists(f"{folder}/hang"):
        print("hanging")
        time.sleep(1000)
    if os.path.exists(os.environ.get("CR_SAVE_REQUEST", "")):
        barrier(f"save{step}")
        while os.path.exists(f"{folder}/slow"):
            print("saving")
            time.sleep(1000)
        if rank == 0:
            with open(f"{folder}/ckpt_{step}.pkl", "wb") as file:
                pickle.dump(step, file)
        os.remove(os.environ["CR_SAVE_REQUEST"])
"""


def start(project, script=LOOP, **keys):
    project.write("train.py", script)
    keys |= {"checkpoint_glob": "${run_dir}/ckpt_*.pkl", "resumes_itself": True}
    project.add_run("job", command=f"{sys.executable} train.py", ranks_per_node=3, **keys)
    project.ok("up", "job", "-d")
    project.wait_for_log("step 5 ")


def steps(project, rank=0):
    return [int(line.split()[1]) for line in project.log(rank).splitlines() if line.startswith("step")]


def resume(project):
    done = len(steps(project))
    project.ok("up", "job", "--resume", "-d")
    wait_until(lambda: len(steps(project)) > done + 5)


def assert_stopped_at_a_checkpoint(project):
    status, done = project.status(), steps(project)
    assert (status["state"], Path(status["checkpoint"]).name) == ("stopped", f"ckpt_{done[-1]}.pkl")
    assert done == steps(project, 2) == list(range(1, len(done) + 1))


# CL
def test_a_planned_stop_loses_no_step(project):
    start(project)
    saved = project.ok("save").stdout.strip()
    assert Path(saved).exists()
    project.wait_for_log(f"step {int(Path(saved).stem[5:]) + 2} ")
    assert "saved a checkpoint" in project.ok("down").stderr
    assert_stopped_at_a_checkpoint(project)

    resume(project)
    project.host.kill(project.driver_pid(), signal.SIGTERM)
    project.wait_for_state("stopped")
    assert_stopped_at_a_checkpoint(project)

    resume(project)
    project.host.kill(project.driver_pid())
    project.ok("down")
    assert_stopped_at_a_checkpoint(project)
    project.assert_nothing_left()


# CL
@pytest.mark.long
def test_a_stop_does_not_always_wait(project):
    start(project)
    assert "save" not in project.ok("down", "--now").stderr
    assert not project.status()["checkpoint"]

    resume(project)
    (slow := project.run_dir() / "slow").touch()
    first = project.start("down")
    project.wait_for_log("saving")
    project.ok("down")
    first.wait()
    slow.unlink()

    project.env["CONTAINERRUN_TEST_MINUTE"] = "1"
    resume(project)
    (project.run_dir() / "hang").touch()
    project.wait_for_log("hanging")
    project.ok("down")
    assert (project.status()["state"], project.status()["checkpoint"]) == ("stopped", None)
    project.assert_nothing_left()


def test_a_script_that_only_copies_its_environment_is_not_asked(project):
    start(project, LOOP.replace('os.environ.get("CR_SAVE_REQUEST", "")', 'dict(os.environ) and ""'))
    assert "no rank listens" in project.run("save").expect(2).stderr
    assert "save" not in project.ok("down").stderr


def test_a_trainer_in_a_process_group_of_its_own_gets_sigterm_and_no_sighup(project):
    """`timeout` makes such a group. As on a busy machine, time passes between one process's signal and the next's."""
    (project.bin / "sh").symlink_to(shutil.which("bash"))
    slow_kill = '() { local pid; for pid in "${@:2}"; do builtin kill "$1" "$pid" && sleep 0.1; done; }'
    project.write("train.sh", "trap 'echo saved; exit' TERM\necho ready\nsleep infinity & wait\n")
    project.add_run("job", shell="timeout 1h dash train.sh; echo after")
    project.ok("up", "job", "-d", env={"BASH_FUNC_kill%%": slow_kill})
    project.wait_for_log("ready")
    project.ok("down")
    assert "saved" in project.log(0)
    project.assert_nothing_left()
