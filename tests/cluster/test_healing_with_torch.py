"""Each kind of hang with real torch, in one place. slow_healing.py has the other places, and the other faults."""

import pytest
from support.healing import PATIENCE_S, meet_each_hang, undisturbed_weights


@pytest.mark.on("login")
@pytest.mark.timeout(PATIENCE_S)
def test_each_hang_is_named_and_the_weights_are_unharmed(project, new_project, bed):
    assert meet_each_hang(project, bed, "two nodes", "host") == undisturbed_weights(new_project, bed)
