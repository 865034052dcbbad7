"""Stacks and the culprit of a hang, on two nodes."""

import pytest
from support import CHECKOUT

pytestmark = pytest.mark.on("login")

HOSTS = ["node1", "node2"]
SOURCE = (CHECKOUT / "tests/standins/hanging/train.py").read_text().splitlines()
SLEEP = next(f"train.py:{number}" for number, line in enumerate(SOURCE, 1) if "time.sleep" in line)
# However slowly torch loads, the run is silent only from its fault on.
NOISY_START = 'while [ ! -e "$CR_RUN_DIR/quiet$CR_ATTEMPT" ] && kill -0 $$; do echo . >&2; sleep 1; done'


def test_real_torch_names_the_rank_behind_a_timeout_and_a_stall(project, bed):
    project.copy_standin("hanging")
    bed.make_private("node2", project.dir)
    project.add_run(
        "job",
        hosts=HOSTS,
        ranks_per_node=2,
        shell=f"{NOISY_START} & exec {bed.torch}/bin/python train.py",
        env={"FAULTS": "timeout sleep"},
        stacks=True,
        stall_timeout=6,
        retries=2,
        retry_delay=0,
    )
    project.start("up", "job").wait(280).expect(0)
    timeout, stall = (event["failure"] for event in project.events("attempt_ended") if "retry_in" in event)
    assert (timeout["kind"], timeout["rank"], timeout["node"], timeout["where"]) == ("exit", 2, 1, SLEEP)
    assert (stall["kind"], stall["rank"], stall["node"], stall["where"]) == ("stall", 2, 1, SLEEP)
    assert "in a data loader's worker" in stall["message"]
    assert "ranks 0-1, 3 at train.py:" in (project.run_dir() / ".containerrun/attempt2/train/stacks.txt").read_text()
    assert len({project.log(rank).rpartition("weights ")[2][:64] for rank in range(4)}) == 1
    project.assert_nothing_left()


@pytest.mark.parametrize("place", ["slurm", "unshared containers"])
def test_stacks_reaches_every_node(project, bed, place):
    project.write("wait.py", "import time\nprint('ready')\ntime.sleep(600)\n")
    if place == "slurm":
        keys = {"nodes": 2, "slurm": {}}
    else:
        keys = {"hosts": HOSTS, "runtime": "docker", "image": bed.image("python")}
        bed.make_private("node2", project.dir)
    project.add_run("job", command="/usr/bin/python3 wait.py", stacks=True, **keys)
    project.ok("up", "job", "-d")
    for rank in (0, 1):
        project.wait_for_log("ready", rank)
    found = project.ok("stacks", "--json").json()
    assert (found["groups"], found["culprit"]) == ([{"ranks": [0, 1], "where": "wait.py:3"}], None)
