"""Choosing cards, and reading nvidia-smi and the pace of steps."""

import pytest

from containerrun.diagnosis.activity import Pace
from containerrun.gpu import cards, smi
from containerrun.gpu.cards import BadGpus, Gpu
from containerrun.gpu.nvml import NoDriver
from containerrun.launchers.base import Topology
from containerrun.launchers.torch import Accelerate


def test_accelerate_is_told_last_to_keep_the_cards():
    argv = Accelerate().node_argv(["--gpu_ids=0,1"], Topology(1, 0, 2, "host", "1", "", False))
    assert [word for word in argv if "gpu_ids" in word][-1] == "--gpu_ids=all"


GPUS = [Gpu(0, "GPU-aaaa", "", ""), Gpu(1, "", "", ""), Gpu(2, "GPU-cccc", "", ""), Gpu(3, "GPU-dddd", "", "")]
BAD = {GPUS[1]: "it is lost"}


@pytest.mark.parametrize(
    ("wanted", "pool", "variable", "expected"),
    [
        ("all", [], None, [0, 2, 3]),
        (1, ["GPU-bbbb", "GPU-dddd"], None, [3]),
        (1, [], "GPU-bbbb,GPU-cccc", [2]),
        (4, [], None, None),
        ([1], [], None, None),
        (["GPU-bbbb"], [], None, None),
        ("all", [1], None, None),
    ],
)
def test_a_lost_card_is_passed_over_or_refused_by_name(wanted, pool, variable, expected):
    if expected:
        assert [gpu.number for gpu in cards.candidates(GPUS, wanted, pool, variable, BAD)[0]] == expected
    else:
        with pytest.raises(BadGpus, match="GPU 1 cannot be used, as it is lost"):
            cards.candidates(GPUS, wanted, pool, variable, BAD)


def test_what_an_old_driver_or_a_small_card_does_not_know_is_no_fault():
    def old_driver(script):
        for field in ("compute_cap", "gpu_recovery_action", "remapped_rows.pending"):
            if field in script:
                return f'Field "{field}" is not a valid field to query.\n\n2\n'
        return "0, GPU-aaaa, [N/A], [N/A], [N/A], [Not Supported], GeForce GTX 1080\n0\n"

    [card] = smi.read_cards(old_driver)
    assert (card.gpu, card.why_unusable(), card.warning) == (Gpu(0, "GPU-aaaa", "GeForce GTX 1080", ""), "", "")


def test_an_unknown_error_alone_proves_nothing_and_a_missing_driver_is_named():
    def one_silent(script):
        if "--id=1" in script:
            return "No devices were found\n6\n"
        return "Unable to determine the device handle for GPU0000:17:00.0: Unknown Error\n255\n"

    [card] = smi.read_cards(one_silent)
    assert (card.fault, card.why_unusable()) == ("", "it cannot be read (Unknown Error)")
    with pytest.raises(NoDriver, match="not found"):
        smi.read_cards(lambda _: "sh: nvidia-smi: not found\n127\n")


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([1] * 30 + [3] * 30, (1, 3)),
        ([1] * 30 + [1.4] * 100, None),
        (([1] * 9 + [120]) * 10, None),
        ([60, 20] + [1] * 60, None),
        ([0.5] * 30 + [2] * 6 + [0.5] * 30, None),
    ],
    ids=["slowed", "a little", "evaluations", "compiling", "briefly"],
)
def test_the_pace_of_steps(seconds, expected):
    pace = Pace()
    verdicts = [pace.add(sum(seconds[:step]), step) for step in range(1, len(seconds))]
    assert next(filter(None, verdicts), None) == expected
