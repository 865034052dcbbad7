"""Blame under NCCL, where a rank that waits spins at a later line. tests/standins/nccl stands in for it."""

import sys

import pytest
from support import CHECKOUT, wait_until

from containerrun.diagnosis import hints
from containerrun.diagnosis.hangs.stacks import ProcessState, RankState, StackFrame, Stacks
from containerrun.diagnosis.hangs.verdict import verdict, waiting_ranks

SOURCE = (CHECKOUT / "tests/standins/nccl/train.py").read_text().splitlines()


def rank_state(rank, text):
    """From LINE:BEGUN:COMPLETED, where COMPLETED is left out with no flight recorder. A `z` before it sleeps."""
    line, begun, *completed = map(int, text.lstrip("z").split(":"))
    main = ProcessState(
        state="S" if text[0] == "z" else "R",
        frames=[StackFrame("train.py", line, "main")],
        collectives={"0": begun},
        completed={"0": completed[0]} if completed else {},
        pending=any(count < begun for count in completed),
        uses_nccl=True,
    )
    return RankState(rank=rank, node=0, log_rank=rank, main=main)


@pytest.mark.parametrize(
    ("ranks", "waiting", "culprit"),
    [
        pytest.param("7:6:5 9:9:5 z3:5:5 9:9:5", {0, 1, 3}, 2, id="a loader hangs"),
        pytest.param("7:6 9:9 z3:5 9:9", {0, 1, 3}, 2, id="the same with no recorder"),
        pytest.param("7:7:6 9:9:6 9:9:5 9:9:6", {0, 1, 2, 3}, 2, id="a card stops"),
        pytest.param("7:6:5 9:9:5 9:8:5 9:9:5", {0, 1, 2, 3}, 2, id="one is skipped"),
        pytest.param("7:6:5 9:9:5 9:9:5 9:9:5", {0, 1, 2, 3}, None, id="the network breaks, and rank 0 logs"),
        pytest.param("7:9 9:9 9:9 9:9", set(), None, id="all that is known is that rank 0 logs"),
        pytest.param("3:5:5 9:6:5 9:6:5 9:6:5", {1, 2, 3}, 0, id="rank 0 evaluates"),
    ],
)
def test_who_waits_and_for_whom(ranks, waiting, culprit):
    states = [rank_state(*entry) for entry in enumerate(ranks.split())]
    blamed = verdict(Stacks(states)).culprit
    assert (waiting_ranks(states), blamed and blamed.rank) == (waiting, culprit)


def test_only_nccls_timeouts_are_taken_for_a_lost_peer():
    assert hints.explain("Operation timed out after 600000 ms").cause == hints.PEER_LOST
    assert not hints.explain("curl: (28) Operation timed out after 30000 milliseconds")


@pytest.mark.cluster  # for its time
def test_the_rank_that_logs_is_not_blamed_for_a_hang_or_for_its_timeout(project):
    faults = {"loader:nccl2": 2, "card:nccl": 2, "network:nccl": None}
    project.copy_standin("nccl")
    keys = {"retries": 3, "retry_delay": 0, "stacks": True, "env": {"FAULTS": " ".join([*faults, "none:nccl"])}}
    project.add_run("job", command=[sys.executable, "train.py"], ranks_per_node=4, grace=0.1, **keys)
    project.ok("up", "job", "-d")
    for attempt, (fault, culprit) in enumerate(faults.items(), 1):
        name, wire = fault.partition(":")[0], project.run_dirs()[0] / f"wire{attempt}"
        arrivals = 3 if name == "loader" else 4
        wait_until(lambda wire=wire, count=arrivals: len(list(wire.glob("3.*"))) == count, "the hang")
        lines = [f"train.py:{number}" for number, line in enumerate(SOURCE, 1) if line.endswith(f"# {name}")]
        found = project.ok("stacks", "--json").json()
        assert [rank["waiting"] for rank in found["ranks"]] == [True, True, name != "loader", True]
        assert (found["culprit"] or {}).get("rank") == culprit
        assert name != "loader" or found["culprit"]["where"] == lines[0]
        (wire / "timeout").touch()
    project.ok("wait")
    failures = [event["failure"] for event in project.events("attempt_ended") if "retry_in" in event]
    assert [failure["rank"] for failure in failures] == list(faults.values()), failures
