"""Hidden workers, timeouts with no driver and hangs under NCCL, in each place that a run can be."""

import sys

import pytest
from support import wait_until
from support.ranks import assert_failure, kill_driver

# It has no variable of ours, a session of its own, and no parent.
HIDES = "(env -i setsid sh -c \"trap '' TERM; touch $CR_RUN_DIR/hidden; sleep 86399\" &); echo up; sleep 600"
PLACES = {"ssh": {"hosts": ["node2"]}, "slurm": {"slurm": {"partition": "main"}}, "docker": {}, "apptainer": {}}


def keys_of(bed, place):
    if place == "apptainer":
        return {"runtime": place, "image": str(bed.apptainer())}
    return {"runtime": place, "image": bed.image("busybox")} if place == "docker" else PLACES[place]


@pytest.mark.parametrize("place", PLACES)
def test_a_hidden_worker_ends_at_the_timeout(project, bed, place):
    project.add_run("job", shell=HIDES, timeout=25, grace=0.5, **keys_of(bed, place))
    project.ok("up", "job", "-d")
    node = bed.host("node2" if place == "ssh" else "node1")
    wait_until(lambda: (project.run_dirs()[0] / "hidden").exists(), "the worker")
    if place == "slurm":  # a job's ranks end with its driver
        node = bed.host(project.events("gpus")[0]["host"])
    else:
        kill_driver(project)
    assert node.run("pgrep", "-f", "^sleep 86399").code == 0
    project.assert_nothing_left(timeout_s=60)
    assert node.run("pgrep", "-f", "^sleep 86399").code == 1
    assert_failure(project, kind="timeout")


@pytest.mark.parametrize(("fault", "culprit"), [("loader:nccl", 2), ("card:nccl2", 2), ("network:nccl", None)])
def test_ranks_that_spin_as_they_wait_are_ended(project, fault, culprit):
    project.copy_standin("nccl")
    keys = {"hosts": ["node1", "node2"], "ranks_per_node": 2, "stall_timeout": 8, "env": {"FAULTS": fault}}
    project.add_run("job", command=[sys.executable, "train.py"], **keys)
    project.start("up", "job").wait(200).expect(1)
    assert_failure(project, kind="stall", rank=culprit)
