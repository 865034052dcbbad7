"""An objective that a trainer prints just before its hook sends it."""

import json

import pytest

from containerrun.logs.files import Follower
from containerrun.logs.lines import ProgressParser
from containerrun.logs.readings import Known, Readings


@pytest.mark.parametrize("wanted", ["mean_token_accuracy", "eval_mean_token_accuracy"])
def test_it_has_the_step_that_the_hook_gives(tmp_path, wanted):
    log, reports = tmp_path / "log", tmp_path / "reports"
    log.write_text("{'loss': '1.574', 'mean_token_accuracy': '0.4014', 'epoch': '1.25'}\n")
    messages = [
        {"at": 0, "step": 9, "values": {}},
        {"at": log.stat().st_size, "step": 10, "values": {"mean_token_accuracy": 0.40138}},
    ]
    usual = {"kind": "progress", "time": 1, "pid": 7}
    reports.write_text("".join(json.dumps(usual | one, separators=(",", ":")) + "\n" for one in messages))
    readings = Readings(ProgressParser(wanted=wanted), Follower(log), reports, Known()).read()
    assert [(one.step, one.metrics) for one in readings if one.metrics] == [(10, {"mean_token_accuracy": 0.40138})]
