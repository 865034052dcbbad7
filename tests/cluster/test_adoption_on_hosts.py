"""Adoption across machines and users. The GPUs are simulated."""

import pytest
from support.ranks import AWAIT, HOLD, kill_driver, wait_for_new_driver


@pytest.mark.on("node1")
def test_a_run_on_a_host_outlives_the_machine_that_launched_it(project, bed):
    shell = f"{AWAIT}; echo $CUDA_VISIBLE_DEVICES; echo up; await go"
    project.add_run("job", hosts=["node2"], gpus=1, stages=[{"name": name, "shell": shell} for name in ("one", "two")])
    project.ok("up", "job", "-d")
    project.wait_for_log("up", stage="one")
    dead = project.driver_pid()
    bed.power_off("node1")
    bed.power_on("node1")

    waiting = project.start("wait", "job")
    wait_for_new_driver(project, dead)
    project.write("go")
    waiting.wait().expect(0)
    assert project.status()["attempt"] == 1
    assert project.log(stage="one") == project.log(stage="two"), "the same card, and one start of each"
    project.assert_nothing_left()


@pytest.mark.cluster
def test_another_user_only_watches(new_project):
    alice, root = new_project("node1", "alice"), new_project("node1")
    alice.add_run("job", shell=HOLD)
    alice.ok("up", "job", "-d")
    dead = kill_driver(alice)
    terminal = root.terminal("wait", alice.run_dirs()[0], columns=400)
    terminal.expect("only its owner")
    assert alice.driver_pid() == dead
