"""What is done about a hang: it is reported, retried or ended, with or without a driver."""

import signal
import sys

import pytest
from support import wait_until

pytestmark = pytest.mark.cluster  # for their time

SAVES = {"checkpoint_glob": "${run_dir}/step_*.ckpt", "resume_args": "${checkpoint}"}


@pytest.fixture
def project(new_project):
    project = new_project()
    project.copy_standin("pauses")
    return project


def hang(*names):
    return [sys.executable, "train.py", "hang", "6", *names]


def test_an_idle_rank_is_retried_once_and_then_reported(project):
    keys = {"ranks_per_node": 2, "retries": 3, "retry_delay": 0, "stall_timeout": "1h", **SAVES}
    project.add_run("job", command=hang("idle-rank", "idle-rank"), **keys)
    project.ok("up", "job", "-d", env={"CONTAINERRUN_TEST_MINUTE": "3"})
    wait_until(lambda: any("stalled" in event["message"] for event in project.events("warning")), "the report")
    status = project.status()
    [failure] = [event["failure"] for event in project.events("attempt_ended") if "retry_in" in event]
    assert (status["state"], status["attempt"], failure["kind"], failure["rank"]) == ("running", 2, "stall", 0)
    assert status["stalled"].items() >= {"rank": 0, "where": failure["where"]}.items()
    assert "wait for rank 0" in status["reason"]


def test_limits_hold_with_no_driver(project):
    for name in ("deadlock", "exit"):
        project.add_run(name, command=hang(name + "+chatter"), stall_timeout=2, **SAVES)
    for name in ("deadlock", "exit"):
        project.ok("up", name, "-d")
        project.wait_for_log("step 1/")
        project.host.kill(project.driver_pid(), signal.SIGKILL)
    wait_until(lambda: not project.processes(), "the ranks to be ended")
    assert project.status("deadlock")["failure"]["kind"] == "stall"
    assert "had to be ended" in project.status("exit")["reason"]
    project.ok("wait", "exit")
    assert project.status("exit").items() >= {"promoted": True, "state": "succeeded"}.items()
    assert "had to be ended" in project.status("exit")["reason"]


@pytest.mark.parametrize("line", ["epoch 1 step $n/3 loss 2.0", " 50%|#| $n/3 [00:01<00:01, 1it/s, loss=2.0]"])
def test_the_end_of_an_epoch_is_not_the_last_step(project, line):
    script = f'for n in 1 2 3; do echo "{line}"; done; echo x >"$CR_RUN_DIR/step_3.ckpt"; sleep 600'
    project.add_run("job", shell=script, stall_timeout=0.5, checkpoint_glob=SAVES["checkpoint_glob"])
    project.run("up", "job").expect(1)
    assert project.status()["failure"]["kind"] == "stall"


def test_asking_for_stacks_does_not_wake_a_program_that_waits_for_a_signal(project):
    code = "import signal; print('ready'); signal.pause(); print('woken')"
    project.add_run("job", command=[sys.executable, "-c", code])
    project.ok("up", "job", "-d")
    project.wait_for_log("ready")
    assert "pause" in project.ok("stacks", "job").stdout
    assert "woken" not in project.log()
