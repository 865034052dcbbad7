"""A researcher's sweep of the demo on eight simulated GPUs that a colleague wants too, with and without Slurm."""

from datetime import datetime
from itertools import combinations

import pytest

GRID = ("learning_rate=0.005,0.02,0.001,0.0002,0.01,0.00005", "env.DEMO_SEED=1,2")
# A step mostly sleeps, so that the machine's load does not decide what a trial costs.
PACED = """
[runs.paced]
extends = "demo"
gpus = 1
ranks_per_node = 1
data = { total_batch_size = 256 }
params = { max_steps = 40, val_every = 8, checkpoint_every = 40, sample_every = 0 }
env = { DEMO_STEP_MS = "300" }
"""


def held(project, row):
    """When a run had its cards, and which."""
    events = project.events(run_dir=project.dir / row["run_dir"])
    (taken,) = (event for event in events if event["event"] == "gpus")
    last = [event for event in events if event["event"] == "stage_ended"][-1]
    return datetime.fromisoformat(taken["time"]), datetime.fromisoformat(last["time"]), set(taken["uuids"])


@pytest.mark.parametrize("slurm", [False, True], ids=["queue", "slurm"])
def test_a_sweep_shares_the_machine_and_stopping_losers_keeps_its_winner(new_project, slurm):
    alice, bob = (new_project("login" if slurm else "node1", user) for user in ("alice", "bob"))
    alice.copy_demo()
    place = 'slurm = { time = "10m", options = ["--nodelist=node1"] }\n' * slurm
    alice.config((alice.dir / "runs.toml").read_text() + PACED + place)
    bob.config(f'[runs.big]\nruntime = "host"\ngpus = 8\nranks_per_node = 1\ncommand = "true"\n{place}')
    source = (alice.dir / "llmc/model.c").read_text()

    alice.ok("sweep", "paced", *GRID, "-d")
    alice.write("llmc/model.c", "#error half edited\n")
    bob.ok("up", "big", "--queue", "-d")
    alice.write("llmc/model.c", source)
    alice.ok("sweep", "paced", *GRID, "--name", "short", "--stop-losers", "-d")
    alice.write("llmc/model.c", "#error half edited\n")
    alice.ok("wait", "paced:sweep.*")
    bob.ok("wait", "big")
    alice.run("wait", "paced:short.*")

    whole, short = (alice.ok("compare", f"paced:{name}.*", "--json").json() for name in ("sweep", "short"))
    losses = [row["progress"]["val_loss"] for row in whole]
    assert len(set(losses)) == 12 and losses == sorted(losses)
    first, second = ([held(alice, row) for row in rows] for rows in (whole, short))
    big = held(bob, bob.status())
    for (start, end, cards), (other_start, other_end, others) in combinations([*first, big, *second], 2):
        assert cards.isdisjoint(others) or end <= other_start or other_end <= start
    assert set().union(*(cards for *_, cards in first)) == big[2]
    assert max(start for start, *_ in first) <= big[0] <= min(start for start, *_ in second)

    assert (short[0]["params"], short[0]["state"]) == (whole[0]["params"], "succeeded"), short[0]["reason"]
    assert short[0]["progress"]["val_loss"] == losses[0]
    assert all(row["state"] == "succeeded" or "a loser" in row["reason"] for row in short)
    assert sum(row["progress"]["step"] for row in short) <= 0.75 * sum(row["progress"]["step"] for row in whole)
    alice.assert_nothing_left()
