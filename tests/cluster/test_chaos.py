"""A short seeded slice of scripts/chaos."""

import os
import subprocess

import pytest
from support import CHECKOUT


@pytest.mark.timeout(900)
def test_the_guarantees_hold_under_faults(tmp_path):
    argv = [CHECKOUT / "scripts/chaos", "--runs", "16", "--seed", "1", "--jobs", "2", "--evidence", tmp_path]
    env = os.environ | {"TESTBED_DIR": f"/tmp/chaos-{os.getpid()}"}
    done = subprocess.run(argv, env=env, capture_output=True, text=True)
    assert (done.returncode, "16 runs of seed 1, 0 violations" in done.stdout) == (0, True), done.stdout + done.stderr
