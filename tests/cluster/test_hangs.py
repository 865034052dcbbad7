"""`stacks` on two nodes. test_healing_with_torch.py has the culprits of hangs."""

import pytest

pytestmark = pytest.mark.on("login")

HOSTS = ["node1", "node2"]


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
