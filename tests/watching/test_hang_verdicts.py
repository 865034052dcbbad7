"""The pure decisions on stacks. tests/recorded/stacks has each node's answer from real torch on gloo, with 4 ranks."""

import pytest
from support import CHECKOUT

from containerrun.diagnosis.hangs.stacks import ProcessState, RankState, Stacks, read_stacks
from containerrun.diagnosis.hangs.verdict import verdict


def recorded(name):
    files = sorted((CHECKOUT / "tests/recorded/stacks").glob(f"{name}.*.txt"))
    return read_stacks({node: file.read_text() for node, file in enumerate(files)})


def blamed(stacks):
    culprit = verdict(stacks).culprit
    return culprit and (culprit.rank, culprit.where)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sleep", (2, "train.py:33")),
        ("spin", (2, "train.py:50")),
        ("skip", (2, "train.py:65")),
        ("stop", (2, None)),
        ("timeout", (2, "train.py:33")),
        ("deadlock", None),
    ],
)
def test_the_verdict_on_a_real_hang(name, expected):
    stacks = recorded(name)
    assert [rank.rank for rank in stacks.ranks] == [0, 1, 2, 3]
    assert blamed(stacks) == expected


def test_a_collective_that_only_looks_pending_does_not_excuse_the_laggard():
    stacks = recorded("spin")
    stacks.ranks[2].main.pending = True
    assert blamed(stacks) == (2, "train.py:50")


def test_nobody_is_blamed_where_the_evidence_is_partial_or_has_two_suspects():
    two, unseen, pair, alone = recorded("spin"), recorded("spin"), recorded("skip"), recorded("spin")
    two.ranks[3].main = two.ranks[2].main
    unseen.silent_nodes = [2]
    del pair.ranks[:2], alone.ranks[1:]
    assert [blamed(stacks) for stacks in (two, unseen, pair, alone)] == [None] * 4


@pytest.mark.parametrize(
    ("places", "expected"),
    [
        ("R: R: S:hrtimer_nanosleep R:", 2),
        ("S:wait_woken R:", 1),
        ("S:do_sys_poll D:folio_wait_bit S:do_sys_poll", 1),
        ("S:wait_woken S:hrtimer_nanosleep S:hrtimer_nanosleep", None),
        ("R: S:hrtimer_nanosleep S:hrtimer_nanosleep", None),
        ("R: S:do_sys_poll", None),
        ("R: R: R:", None),
        ("T: T: R:", None),
    ],
)
def test_the_verdict_from_proc_alone(places, expected):
    mains = [ProcessState(state=place[0], wchan=place[2:]) for place in places.split()]
    stacks = Stacks([RankState(rank=rank, node=0, log_rank=rank, main=main) for rank, main in enumerate(mains)])
    assert blamed(stacks) == (expected and (expected, None))


def test_an_answer_that_was_cut_anywhere_can_be_read():
    text = (CHECKOUT / "tests/recorded/stacks/sleep.1.txt").read_text()
    assert {len(read_stacks({0: text[:end]}).ranks) for end in range(0, len(text), 137)} == {0, 1, 2}
