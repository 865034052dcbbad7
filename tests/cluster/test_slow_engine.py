"""A node whose engine is slow to start a container is still there."""

import signal

import pytest
from support import wait_until


@pytest.mark.on("login")
def test_a_slurm_node_stays_reachable_while_its_container_starts(project, bed):
    stages = [
        {"name": "one", "runtime": "host", "shell": "touch ready; until [ -e go ]; do sleep 0.1; done"},
        {"name": "two", "runtime": "docker", "image": bed.image("gcc"), "shell": "true"},
    ]
    project.add_run("job", slurm={"options": ["-w node1"]}, stages=stages)
    project.ok("up", "job", "-d")
    wait_until((project.dir / "ready").exists)
    lease, renewals = project.run_dir() / ".containerrun/attempt1/two/node0/lease", set()

    def outlasted_the_drivers_patience():
        renewals.add(lease.read_text())
        return len(renewals) > 24  # at most two a second, and a node may be silent for eight

    node = bed.host("node1")
    node.kill(engine := int(node.output("cat", "/run/docker.pid")), signal.SIGSTOP)
    try:
        project.write("go")
        wait_until(lambda: project.events("unreachable") or outlasted_the_drivers_patience())
    finally:
        node.kill(engine, signal.SIGCONT)
    project.ok("wait")
    assert not project.events("unreachable")
    project.assert_nothing_left()
