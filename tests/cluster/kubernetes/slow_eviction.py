"""An eviction is a planned stop: the ranks save, and go on from that step with no retry."""

import pytest
from support.stepping import KEYS, LOOP, await_steps

pytestmark = pytest.mark.timeout(900)


def test_either_pod_is_evicted(project, kube):
    project.write("train.py", LOOP)
    project.add_run("job", nodes=2, gpus=1, command="python3 train.py", env={"SAVE_SECONDS": "3"}, **KEYS)
    project.ok("up", "job", "-d")

    def log():
        return "".join(file.read_text() for file in kube.volume.rglob("rank0.log"))

    await_steps(log, attempt=1)
    kube.drain(max(kube.pods(), key=lambda pod: pod["metadata"]["name"])["spec"]["nodeName"])
    await_steps(log, attempt=2)
    kube.kubectl("delete", "--wait=false", "pod", "-l", "batch.kubernetes.io/job-completion-index=0")
    await_steps(log, attempt=3)
    project.ok("down", "job")
    assert project.status("job")["unsaved_steps"] == 0
