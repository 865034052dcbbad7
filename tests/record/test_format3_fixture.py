"""Run directories of format 3 still open and resume. Once it is released, the fixture is never made again.

The first run succeeded and was promoted. The second, with `--set dropout=0.10`, crashed in both of its attempts.
"""

import json
import os

import pytest
from support import CHECKOUT
from support.stored import assert_events_are_read_whole

from containerrun.record import event_log, events

FIXTURE = CHECKOUT / "tests/fixtures/format3"
WRITTEN_IN = "/tmp/project"


@pytest.fixture
def runs(project):
    """Put back as they were left: git keeps neither their place nor their files' times."""
    project.copy(FIXTURE)
    found = [(project.dir / "runs" / link).resolve() for link in ("promoted", "latest")]
    for run in found:
        for file in (run / "plan.json", run / "events.jsonl", run / ".containerrun/code.json"):
            file.write_text(file.read_text().replace(WRITTEN_IN, str(project.dir)))
        for link in (path for path in run.rglob("*") if path.is_symlink()):
            target = os.readlink(link).replace(WRITTEN_IN, str(project.dir))
            link.unlink()
            link.symlink_to(target)
        for event in project.events("checkpoint", run):
            os.utime(event["path"], (event["modified"], event["modified"]))
        for event in project.events("stage_ended", run):
            for path, modified in event["checkpoints"]:
                os.utime(path, (modified, modified))
    modified = int((found[0] / "shards.tsv").read_text().splitlines()[1].split("\t")[4])
    os.utime(project.dir / "data/a.bin", ns=(modified, modified))
    return found


@pytest.mark.parametrize("link", ["promoted", "latest"])
def test_every_event_is_known_and_read_whole(link):
    assert json.loads((FIXTURE / "runs" / link / "plan.json").read_text())["format"] == 3
    stored = (FIXTURE / "runs" / link / "events.jsonl").read_bytes()
    parsed = event_log.parse(stored)
    assert not any(isinstance(event, events.Unknown) for event in parsed)
    assert_events_are_read_whole(stored)


def test_they_open_and_the_failed_one_resumes_with_its_code_values_shards_and_secret(project, runs):
    first, second = runs
    assert project.status(first).items() >= {"state": "succeeded", "promoted": True, "ended_early": False}.items()
    assert project.status(second)["checkpoint"] == f"{second}/code/out/step_2.ckpt"  # step 3's did not train
    assert "0.10" in project.ok("compare", first, second).stdout

    project.write("train.py", "raise SystemExit('this is the workspace')")
    project.write("data/b.bin", "abcd")
    project.ok("up", "train", "--resume")
    assert project.status("train").items() >= {"run_dir": str(second), "attempt": 3, "promoted": True}.items()
    assert project.log(run_dir=second).splitlines()[-5:-3] == [
        "dropout 0.10, 1 of the shards, a token of 16 characters",
        "step 3/6 | loss 6.00 | val_loss 5.90",
    ]
