"""When a pause is a hang, decided on a made-up clock from stacks that were recorded of real torch on gloo."""

import msgspec
import pytest
from support import CHECKOUT

from containerrun.diagnosis.activity import StageActivity
from containerrun.diagnosis.hangs.stacks import StackFrame, Stacks, read_stacks
from containerrun.diagnosis.hangs.stall import Evidence, Judge, Look
from containerrun.nodes.activity_watch import Limits, NodeLook, parse_sample

AWAITED, STILL, CERTAIN, COMPUTES = Evidence.AWAITED, Evidence.NOTHING_MOVES, Evidence.CERTAIN, Evidence.ONLY_COMPUTES
FILES = sorted((CHECKOUT / "tests/recorded/stacks").glob("sleep.*.txt"))
RECORDED = msgspec.json.encode(read_stacks({node: file.read_text() for node, file in enumerate(FILES)}))


def computing(*numbers):
    def happens(stacks, samples, now):
        for rank in (stacks.ranks[number] for number in numbers):
            samples[rank.node].computed[rank.main.pid] = 0

    return happens


def sampled(**values):
    return lambda stacks, samples, now: vars(samples[1]).update(values)


def uploads(stacks, samples, now):
    stacks.ranks[2].main.frames.append(StackFrame("train.py", 7, "upload_model"))


def exchanges(stacks, samples, now):
    for rank in stacks.ranks:
        rank.main.collectives["0"] += now


def nobody_waits(stacks, samples, now):
    del stacks.ranks[3], stacks.ranks[:2]


def no_answer(stacks, samples, now):
    stacks.silent_nodes.append(0)


@pytest.mark.parametrize(
    ("happens", "pause", "keys", "expected"),
    [
        (sampled(), 1, {}, (AWAITED, 60)),
        (computing(0, 1, 3), 1, {}, (AWAITED, 60)),
        (sampled(), 30, {}, (AWAITED, 300)),
        (sampled(), 300, {}, (STILL, 1800)),
        (sampled(), 300, {"longest": 120}, (STILL, 120)),
        (sampled(certain="worker.2"), 300, {}, (CERTAIN, 40)),
        (sampled(calm=0), 1, {}, (STILL, 1800)),
        (uploads, 1, {}, (STILL, 1800)),
        (nobody_waits, 1, {"is_auto": True}, (STILL, 1800)),
        (no_answer, 1, {}, (STILL, 1800)),
        (computing(2), 1, {}, (COMPUTES, 1800)),
        (computing(2), 1, {"longest": 900, "counts_cpu": False}, (STILL, 900)),
        (exchanges, 1, {}, (COMPUTES, 1800)),
        (sampled(is_sure=False), 1, {}, (COMPUTES, 1800)),
        (sampled(still=1), 1, {}, None),
    ],
)
def test_the_first_finding(happens, pause, keys, expected):
    activity = StageActivity([0])
    for step, activity.now in enumerate((-pause, 0), 1):
        activity.note_progress(0, step)
    judge = Judge(activity, Limits(60, 1800, is_default=True, is_auto=False, counts_cpu=True)._replace(**keys))
    for now in range(20, 2000, 20):
        activity.now, stacks = now, msgspec.json.decode(RECORDED, type=Stacks)
        activity.note_progress(0, 2)  # a logger repeats the last line
        samples = {node: NodeLook(at=now, still=now, calm=now, is_sure=True) for node in (0, 1)}
        happens(stacks, samples, now)
        if finding := judge.find(Look(now, samples, stacks)):
            break
    assert (finding and (finding.evidence, now)) == expected


def test_time_in_which_the_driver_was_held_up_is_not_silence():
    activity = StageActivity([0])
    for now in (-1, 0, 1, 601, 602):
        activity.tick(now)
    assert activity.still_seconds == 3


def test_a_sample_counts_only_when_whole():
    text = "at 900\nstill 250\ncomputes 7 50\n\nend\ncertain crash.0\nend\n"
    assert parse_sample(text) == NodeLook(at=9, still=2.5, computed={7: 0.5})
    assert parse_sample(text[:20]) is None
