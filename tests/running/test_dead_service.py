"""A service that dies while the run has no driver."""

import pytest
from support import wait_until
from support.ranks import WORKSPACE, kill_driver


@pytest.mark.long
def test_it_stops_the_training_and_is_blamed(project):
    stages = [
        {"name": "vllm", "service": True, "shell": f"until [ -e {WORKSPACE}/go ]; do sleep 0.1; done; exit 3"},
        {"name": "train", "shell": "echo began; sleep infinity"},
    ]
    project.add_run("job", stages=stages)
    project.ok("up", "job", "-d")
    log = project.run_dirs()[0] / "stages/train/rank0.log"
    wait_until(lambda: log.exists() and "began" in log.read_text(), "the training")
    kill_driver(project)
    project.write("go")
    wait_until(lambda: not project.processes(), "the training to stop")
    failure = project.status()["failure"]
    assert (failure["stage"], failure["exit_code"]) == ("vllm", 3)
