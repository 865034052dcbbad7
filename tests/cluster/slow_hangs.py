"""The healthy pauses and the hangs at their real length, with no stall_timeout. It takes 35 idle minutes."""

import os
import signal

import pytest
from support import pauses


@pytest.mark.timeout(3600)
def test_no_pause_is_lost_and_each_hang_ends(new_project, bed):
    project, minute = new_project(), float(os.environ.get("CONTAINERRUN_TEST_MINUTE", 60))
    project.copy_standin("pauses")
    project.env |= {"CONTAINERRUN_TEST_MINUTE": str(minute), "GLOO": "1"}
    kinds = dict.fromkeys([*pauses.PAUSES, *pauses.AWAITED_PAUSES], "pause")
    kinds |= dict.fromkeys([*pauses.HANGS, *pauses.AWAITED_HANGS, *pauses.EXIT_HANGS], "hang")
    python = f"{bed.torch}/bin/python"
    runs = {pauses.start(project, kind, [name], 32 * minute, python): [name] for name, kind in kinds.items()}
    pauses.check(project, runs, 40 * minute + 300)


# The last rank prints for twice the limit, with the first one silent. Then both hang beside a logger.
WITHOUT_PYTHON = """
echo ready
[ "$RANK" = 0 ] || { for n in $(seq 24); do echo working; sleep 0.5; done; echo survived; }
while sleep 0.5; do echo synced; done &
sleep 600
"""


@pytest.mark.on("login")
@pytest.mark.parametrize("place", ["slurm", "gcc", "busybox", "unshared", "no driver", "apptainer"])
def test_a_program_without_python_on_two_nodes(project, bed, place):
    keys = {"nodes": 2, "slurm": {}} if place == "slurm" else {"hosts": ["node1", "node2"]}
    if place == "apptainer":
        keys |= {"runtime": "apptainer", "image": str(bed.apptainer()), "apptainer": {"options": ["--no-privs"]}}
    elif place != "slurm":
        keys |= {"runtime": "docker", "image": bed.image("busybox" if place == "busybox" else "gcc")}
    if place == "unshared":
        bed.make_private("node2", project.dir)
    project.add_run("job", shell=WITHOUT_PYTHON, stall_timeout=4, **keys)
    project.ok("up", "job", "-d")
    project.wait_for_log("ready", 1)
    if place == "no driver":
        project.host.kill(project.driver_pid(), signal.SIGKILL)
    project.wait_for_state("failed")
    assert project.status()["failure"]["kind"] == "stall"
    assert "survived" in project.log(1)
