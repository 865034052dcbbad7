"""Four ranks of real torch on gloo, which go wrong on request and must end with the right weights."""

import re

from support.paths import CHECKOUT

SOURCE = (CHECKOUT / "tests/standins/hanging/train.py").read_text().splitlines()
HANGS = ["timeout", "sleep", "skip", "stop", "deadlock"]
PATIENCE_S = 1200
_undisturbed = []


def line_of(fault):
    return next(
        f"train.py:{number}" for number, line in enumerate(SOURCE, 1) if re.search(rf"  # (\w+, )?{fault}", line)
    )


def add_training(project, bed, runtime, **keys):
    project.copy_standin("hanging")
    if runtime == "docker":
        keys |= {"runtime": "docker", "image": bed.image("python"), "mounts": [f"{bed.torch}:{bed.torch}:ro"]}
    project.add_run("job", shell=f"exec {bed.torch}/bin/python train.py", retry_delay=0, **keys)


def weights(project):
    return [re.findall(r"weights (\w{64})", project.log(rank))[-1] for rank in range(4)]


def undisturbed_weights(new_project, bed):
    """The final weights of a run that nothing disturbs."""
    if not _undisturbed:
        project = new_project("node1")
        add_training(project, bed, "host", ranks_per_node=4)
        project.start("up", "job").wait(PATIENCE_S).expect(0)
        _undisturbed.extend(weights(project))
    return _undisturbed


def failures(project):
    return [event["failure"] for event in project.events("attempt_ended") if "retry_in" in event]


def meet_each_hang(project, bed, nodes, kind):
    """One attempt for each. Returns the final weights."""
    hosts = ["node1", "node2"] if nodes == "two nodes" else []
    keys = {"hosts": hosts, "ranks_per_node": 2 if hosts else 4, "env": {"FAULTS": " ".join(HANGS)}}
    add_training(project, bed, kind, stacks=True, stall_timeout=6, retries=len(HANGS), **keys)
    if hosts:
        bed.make_private("node2", project.dir)
    project.start("up", "job", on=None if hosts else "node1").wait(PATIENCE_S).expect(0)

    found = dict(zip(HANGS, failures(project), strict=True))
    named = {fault: tuple(map(failure.get, ("kind", "rank", "node", "where"))) for fault, failure in found.items()}
    node = 1 if hosts else 0
    expected = {
        "timeout": ("exit", 2, node, line_of("timeout")),
        **{fault: ("stall", 2, node, line_of(fault)) for fault in ("sleep", "skip", "stop")},
        "deadlock": ("stall", None, None, None),
    }
    assert named == expected, list(found.values())
    assert "in a data loader's worker" in found["sleep"]["message"]
    assert "No rank is blamed: every rank waits for another" in found["deadlock"]["message"]
    assert (
        "ranks 0-1, 3 at train.py:" in (project.run_dirs()[-1] / ".containerrun/attempt2/train/stacks.txt").read_text()
    )
    project.assert_nothing_left()
    return weights(project)
