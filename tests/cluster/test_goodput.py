"""Goodput, against a trainer that keeps its own account of the time."""

import json
import sys

import pytest

# It hangs at step 16 of its first attempt, and resumes from step 4.
TRAINER = """
    import json, os, sys, time

    def spend(part, seconds):
        began = time.time()
        time.sleep(seconds)
        with open("truth", "a") as file:
            print(json.dumps([part, began, time.time()]), file=file)

    is_first = len(sys.argv) == 1
    spend("startup", 0.4)
    for step in range(1 if is_first else 5, 17):
        spend("redone" if is_first and step > 4 else "training", 0.08)
        print(f"step {step}/16 | loss 2.5", flush=True)
        if step == 4:
            open(os.environ["CR_RUN_DIR"] + "/step_4.ckpt", "w").write("weights")
    if is_first:
        time.sleep(600)
"""


@pytest.fixture
def project(new_project):
    """On this machine. The test is here only for its length."""
    return new_project()


def test_each_part_is_near_the_truth(project):
    project.write("train.py", TRAINER)
    project.add_run(
        "job",
        command=[sys.executable, "-S", "train.py"],
        checkpoint_glob="${run_dir}/step_*.ckpt",
        resume_args="${checkpoint}",
        stall_timeout="1.5s",
        retries=3,
        retry_delay="0.5s",
    )
    project.ok("up", "job")
    goodput = project.ok("metrics", "--json").json()["goodput"]
    seconds, held = goodput["seconds"], goodput["held_seconds"]
    spent = [json.loads(line) for line in (project.dir / "truth").read_text().splitlines()]

    assert sum(seconds.values()) == pytest.approx(held, abs=0.01)
    assert goodput["fraction"] == pytest.approx(seconds["training"] / held, abs=0.001)
    # The margin is for a loaded machine, on which the steps are uneven and the driver looks late.
    for part in ("training", "redone"):
        truth = sum(end - start for name, start, end in spent if name == part)
        assert seconds[part] == pytest.approx(truth, abs=0.1 * held), part
    assert seconds["stalled"] > 1
    assert seconds["restart"] >= 0.5
    assert seconds["startup"] > 0.4
    assert project.ok("compare", "--json").json()[0]["goodput"] == goodput
