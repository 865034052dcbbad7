"""A container whose creation or start is cut short leaves nothing behind."""

import signal

import pytest
from support import wait_until


@pytest.fixture
def slow_image(bed):
    """Docker fills its volume while it creates a container, which takes seconds."""
    engine = bed.docker("node1")
    container = engine.containers.create(bed.image("gcc"))
    image = container.commit("slow-to-create", changes="VOLUME /usr")
    container.remove()
    yield "slow-to-create"
    bed.restore()
    image.remove()


def test_a_container_that_was_being_created_when_the_driver_died_is_removed(project, bed, slow_image):
    volumes = bed.folder / "node1/docker/volumes"
    before = set(volumes.iterdir())
    project.add_run("job", runtime="docker", image=slow_image, shell="sleep infinity")
    project.start("up", "job", "-d")
    wait_until(lambda: set(volumes.iterdir()) - before, "Docker to begin creating the container")
    project.host.kill(project.driver_pid(), signal.SIGKILL)
    project.run("down", "job")
    wait_until(lambda: not set(volumes.iterdir()) - before, "the container's volume to go")
    project.assert_nothing_left()


def test_an_engine_that_dies_in_a_start_leaves_no_process(project, bed):
    def runs(words):
        return words in project.host.output("ps", "-eo", "args")

    # A start is `runc create`, which runs the toolkit's hook, and then `runc start`. The engine dies between them.
    hook = bed.folder / "nvidia/nvidia-container-runtime-hook"
    usual = hook.read_text()
    hook.write_text(f"{usual}until [ -e {project.dir}/go ]; do /bin/sleep 0.1; done\n")
    try:
        project.add_run("job", runtime="docker", image=bed.image("busybox"), gpus=1, shell="true")
        up = project.start("up", "job")
        wait_until(lambda: runs("runc init"), "Docker to begin starting the container")
        project.host.kill(int(project.host.output("cat", "/run/docker.pid")), signal.SIGSTOP)
        project.write("go")
        wait_until(lambda: not runs(" create --bundle"), "runc create to end")
        assert runs("runc init")
    finally:
        project.write("go")
        hook.write_text(usual)
        bed.kill_docker("node1")
    up.wait().expect(1)
    wait_until(lambda: not runs("runc init"), "runc init to go", 30)
