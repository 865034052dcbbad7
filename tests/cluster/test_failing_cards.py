"""The ways in which real cards fail, on the test bed's simulated ones."""

import pytest
from support import wait_until
from support.ranks import HOLD

from containerrun.gpu.cards import Gpu
from containerrun.gpu.health import LOST, CardState, card_of, judged_together, silent_card


@pytest.mark.parametrize("hosts", [[], ["node2"]], ids=["nvml", "nvidia-smi"])
def test_a_run_outlasts_a_contained_error_and_a_drain_but_not_a_card_that_stops_answering(project, bed, card, hosts):
    node, there = (hosts[0], ["--host", hosts[0]]) if hosts else ("node1", [])
    keys = {"launcher": "per-node", "retries": 1, "retry_delay": 0, "metrics_interval": 0.3}
    project.add_run("job", gpus=3, hosts=hosts, shell=f'[ "$CR_ATTEMPT" = 2 ] || {{ {HOLD}; }}', **keys)
    project.ok("up", "job", "-d")
    project.wait_for_log("up")
    for index, state in {0: "contained-ecc", 1: "drain", 3: "mute"}.items():
        card(node, index, state)

    def has_warned():
        said = " ".join(event["message"] for event in project.events("warning"))
        return "contained a memory error" in said and "no new work" in said

    wait_until(has_warned, "both warnings")
    assert not project.events("attempt_ended")
    card(node, 2, "unknown")  # with no Xid
    project.ok("wait")
    failure = project.events("attempt_ended")[0]["failure"]
    assert (failure["cause"], failure["gpu"]) == ("gpu-fault", bed.gpus(node)[2].uuid)
    assert "(Unknown Error), while the other cards do" in failure["message"]
    assert [event["indexes"] for event in project.events("gpus")] == [[0, 1, 2], [0, 4, 5]]

    card(node, 7, "reboot")
    listed = project.ok("gpus", "--json", *there).json()["gpus"]
    assert not any(gpu["usable"] for gpu in listed) and "needs a reboot" in listed[6]["reason"]


def test_an_unknown_error_of_every_card_proves_nothing():
    silent = [silent_card(number, unreadable="Unknown Error") for number in range(2)]
    assert not any(card.fault for card in judged_together(silent))


def test_a_card_that_is_no_longer_listed_is_lost():
    ours, other = Gpu(0, "GPU-aaaa", "", ""), Gpu(0, "GPU-bbbb", "", "")
    assert card_of(ours, [CardState(other)]).fault == LOST
    assert card_of(ours, []) is None
