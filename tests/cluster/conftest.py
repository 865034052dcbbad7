"""Fixtures that only the cluster tests use."""

import shutil
from pathlib import Path

import pytest


@pytest.fixture
def card(bed):
    """Sets a simulated card's state, and mends them all afterwards."""
    yield lambda node, index, state: bed.testbed("gpu", node, str(index), state)
    for node in filter(bed.is_on, bed.nodes):
        shutil.rmtree(folder := bed.host(node).path("/etc/testbed-gpu-state"))
        folder.mkdir()
        for gpu in bed.gpus(node).all():
            Path("/tmp/containerrun-gpus/faults", gpu.uuid).unlink(missing_ok=True)
