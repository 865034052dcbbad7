"""The pure decisions on stacks. tests/recorded/stacks has each node's answer from real torch on gloo, with 4 ranks."""

import msgspec
import pytest
from support import CHECKOUT

from containerrun.diagnosis.activity import StageActivity
from containerrun.diagnosis.hangs.stacks import ProcessState, RankState, StackFrame, Stacks, read_stacks
from containerrun.diagnosis.hangs.stall import AutoStall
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


def nothing(ranks, now):
    pass


def computes(ranks, now):
    ranks[2].worker.cpu_ticks += 100 * now


def waiters_spin(ranks, now):
    ranks[0].main.cpu_ticks += 100 * now


def trickles(ranks, now):
    ranks[2].main.io = [now, now]


def saves(ranks, now):
    ranks[2].main.io = [now << 20, now << 20]


def waits_for_a_disk(ranks, now):
    ranks[2].main.state = "D"


def uploads(ranks, now):
    ranks[2].main.frames[0] = StackFrame("train.py", 7, "save_checkpoint")


def evaluates(ranks, now):
    ranks[2].main.frames[0] = StackFrame("eval.py", now, "evaluate")


def exchanges(ranks, now):
    for rank in ranks:
        rank.main.collectives["0"] += now


@pytest.mark.parametrize(
    ("happens", "heard_at", "limit"),
    [
        (nothing, [500, 501], 60),
        (waiters_spin, [500, 501], 60),
        (nothing, [], 1800),
        (nothing, [500, 530], 300),
        (computes, [500, 501], 1800),
        (computes, [500, 800], 3000),
        (trickles, [500, 501], 1800),
        (waits_for_a_disk, [500, 501], 1800),
        (uploads, [500, 501], 1800),
        (saves, [500, 501], None),
        (evaluates, [500, 501], None),
        (exchanges, [500, 501], None),
    ],
)
def test_how_long_auto_waits(happens, heard_at, limit):
    activity, start, ended = StageActivity([0]), max(heard_at, default=0), None
    auto = AutoStall(activity)
    stored = msgspec.json.encode(recorded("sleep"))
    for now in range(start + 4500 if limit else start + 2000):
        activity.now = now
        if now in heard_at:
            activity.note_progress(0, now)
        if now < start or not auto.wants_a_look():
            continue
        stacks = msgspec.json.decode(stored, type=Stacks)
        happens(stacks.ranks, now)
        if auto.is_hang(stacks):
            ended = now - start
            break
    assert limit < ended < 1.4 * limit if limit else ended is None


def test_time_in_which_the_driver_was_held_up_is_not_silence():
    activity = StageActivity([0])
    for now in (-1, 0, 1, 601, 602):
        activity.tick(now)
    assert activity.still_seconds == 3
