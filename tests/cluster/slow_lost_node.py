"""A spare takes a silent node's place before `node_timeout`, but only once that node can write no checkpoint."""

import json

import pytest
from support import wait_until
from support.paths import SYSTEM_PATH

# A step needs the other rank, whose clock is a file.
TRAIN = """
    import os, sys, time
    rank, folder, first = int(os.environ["RANK"]), os.environ["CR_RUN_DIR"], os.environ["CR_ATTEMPT"] == "1"
    open(f"{folder}/at1", "a").close()
    done = max([int(name[5:-3]) for name in os.listdir(folder) if name.startswith("ckpt_")], default=0)
    for step in range(1, 10**6) if first else range(done + 1, done + 3):
        open(f"{folder}/at{rank}", "w").write(str(step))
        while first and rank == 0 and time.time() - os.path.getmtime(f"{folder}/at1") > 1:
            if sys.argv[1] == "dies":
                sys.exit("RuntimeError: Connection reset by peer")
            time.sleep(0.1)
        print(f"step {step}/1000000 | loss 1.0", flush=True)
        if rank == 1:
            is_cut = sys.argv[2] != "whole" and step == 20 and first
            with open(f"{folder}/ckpt_{step - (is_cut and sys.argv[2] == 'in-place')}.pt", "wb") as file:
                if is_cut:
                    time.sleep(3600)
                file.write(b"weights")
        time.sleep(0.1)
"""
KEYS = {"hosts": ["login", "node2"], "spare_hosts": ["node1"], "gpus": 0, "retries": 1, "resumes_itself": True}


def start(project, *words):
    project.write("train.py", TRAIN)
    keys = {"checkpoint_glob": "${run_dir}/ckpt_*.pt", "env": {"PATH": SYSTEM_PATH}}
    project.add_run("job", command=["python3", "train.py", *words], **KEYS, **keys)
    project.ok("up", "job", "-d")
    project.wait_for_log("step 20/", 1)


@pytest.mark.on("login")
@pytest.mark.parametrize("others", ["dies", "waits"])
def test_a_node_without_power_is_replaced_and_fenced(project, bed, others):
    start(project, others, "whole")
    bed.power_off("node2")
    wait_until(lambda: project.events("ended"), "the run to end")
    assert project.status()["state"] == "succeeded" and project.events("host_replaced")
    assert project.events("attempt_ended")[0]["failure"]["kind"] == "node_lost"
    assert "fenced node1\n" in next(project.run_dir().glob(".containerrun/attempt1/*/requests")).read_text()


@pytest.mark.on("login")
@pytest.mark.parametrize("how", ["torn", "in-place"])
def test_a_node_that_was_saving_is_waited_for(project, bed, how):
    start(project, "dies", how)
    bed.power_off("node2")
    wait_until(lambda: "waiting out node_timeout" in json.dumps(project.events("warning")), "the wait")
    assert not project.events("host_replaced")
    project.ok("down")


@pytest.mark.on("login")
def test_a_node_that_is_only_cut_off_goes_on(project, bed):
    start(project, "waits", "whole")
    bed.cut("node2")
    wait_until(lambda: "step 220/" in project.log(1), "the steps to go on")
    bed.reconnect("node2")
    project.wait_for_state("running")
    assert not project.events("attempt_ended")
