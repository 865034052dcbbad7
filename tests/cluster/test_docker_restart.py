"""An engine that stops a container as it restarts has failed the run, however long it then takes to answer."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import wait_until

pytestmark = pytest.mark.on("login")

UNDER_SLURM = {"slurm": {"options": ["-w node1"]}}
LEAVE_ON_GO = "trap 'echo told; until [ -e go ]; do sleep 0.1; done; exit 0' TERM; echo ready; sleep infinity & wait"


def start(project, bed, **place):
    project.add_run("job", runtime="docker", image=bed.image("gcc"), shell=LEAVE_ON_GO, **place)
    project.ok("up", "job", "-d")
    project.wait_for_log("ready")


def assert_fails_beside_a_silent_engine(project, bed):
    project.wait_for_log("told")
    node = bed.host("node1")
    node.kill(engine := int(node.output("cat", "/run/docker.pid")), signal.SIGSTOP)
    try:
        project.write("go")
        wait_until(lambda: project.events("attempt_ended"), "the attempt to end")
    finally:
        node.kill(engine, signal.SIGCONT)
    assert "Docker was stopped or restarted" in project.run("wait").expect(1).stderr
    project.assert_nothing_left()


@pytest.mark.parametrize("place", [UNDER_SLURM, {"hosts": ["node1"]}], ids=["slurm", "ssh"])
def test_the_new_engine_is_slow_to_start(project, bed, place):
    start(project, bed, **place)
    bed.kill_docker("node1")
    with ThreadPoolExecutor(1) as pool:
        started = pool.submit(bed.start_docker, "node1")
        assert_fails_beside_a_silent_engine(project, bed)
        started.result()


def test_the_old_engine_leaves_a_socket_that_nobody_answers(project, bed):
    """Under systemd the socket outlives dockerd, and the old pid file is there until it has stopped."""
    start(project, bed, **UNDER_SLURM)
    bed.docker("node1").api.kill(project.containers()[0]["Id"], "SIGTERM")
    assert_fails_beside_a_silent_engine(project, bed)
