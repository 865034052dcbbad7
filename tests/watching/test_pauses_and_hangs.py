"""Tells healthy pauses from hangs, with real processes and a limit of seconds."""

import pytest
from support import pauses

LIMIT = 3


@pytest.mark.cluster  # for its time
def test_no_pause_is_lost_and_each_hang_ends(new_project):
    """They share a few runs, since a start costs more than a wait. tests/cluster/slow_hangs.py has the real length."""
    project, hangs = new_project(), list(pauses.HANGS)
    project.copy_standin("pauses")
    project.env["CONTAINERRUN_TEST_MINUTE"] = str(LIMIT)
    groups = [("pause", pauses.PAUSES[at::4]) for at in range(4)] + [("pause", pauses.AWAITED_PAUSES)]
    groups += [("hang", hangs[at::3]) for at in range(3)] + [("hang", list(pauses.AWAITED_HANGS))]
    groups += [("hang", [name]) for name in pauses.EXIT_HANGS]
    runs = {pauses.start(project, kind, names, 2 * LIMIT, stall_timeout=LIMIT): names for kind, names in groups}
    pauses.check(project, runs, 240)
    project.assert_nothing_left()
