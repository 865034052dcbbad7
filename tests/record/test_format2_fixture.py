"""Run directories of format 2 still open and resume. The fixture is never made again: a failure needs a migration.

`frozen` has a snapshot. Its first attempt lost a card and its second hung. It was then resumed with other code and
another `lr`, and filled the disk. `search` is a sweep, whose second trial filled the disk.
"""

import json
import os

import pytest
from support import CHECKOUT
from support.stored import assert_events_are_read_whole

from containerrun.record import event_log, events

FIXTURE = CHECKOUT / "tests/fixtures/format2"
WRITTEN_IN = "/tmp/project"
RUNS = ["runs/latest", "runs/latest.sweep.1", "runs/latest.sweep.2"]


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def runs(project):
    """Put back as they were left: git keeps neither their place nor their files' times."""
    project.copy(FIXTURE)
    found = [(project.dir / name).resolve() for name in RUNS]
    for run in found:
        for file in (run / "plan.json", run / "events.jsonl"):
            file.write_text(file.read_text().replace(WRITTEN_IN, str(project.dir)))
        for event in project.events("stage_ended", run):
            for path, modified in event["checkpoints"]:
                os.utime(path, (modified, modified))
    return found


@pytest.mark.parametrize("run", RUNS)
def test_every_event_is_known_and_read_whole(run):
    assert json.loads((FIXTURE / run / "plan.json").read_text())["format"] == 2
    stored = (FIXTURE / run / "events.jsonl").read_bytes()
    parsed = event_log.parse(stored)
    assert not any(isinstance(event, events.Unknown) for event in parsed)
    assert_events_are_read_whole(stored)


@pytest.mark.cluster  # for its time
def test_they_open_whole_and_are_left_as_they_are(project, runs):
    frozen, *trials = runs
    before = contents(project.dir / "runs")
    status = project.status(frozen)
    assert status.items() >= {"name": "frozen", "state": "failed", "attempt": 3}.items()
    assert (status["failure"]["cause"], status["checkpoint"]) == ("disk", f"{frozen}/step_4.ckpt")
    assert status["progress"].items() >= {"step": 4, "total": 6, "loss": 7.0}.items()
    assert project.ok("logs", frozen).stdout.endswith("step 4/6 | loss 7.00\nNo space left on device\n")

    metrics = project.ok("metrics", frozen, "--json").json()
    assert [gpu["index"] for gpu in metrics["gpus"]] == [0, 1, 2]
    assert metrics["goodput"]["seconds"]["stalled"] == 20
    project.ok("report", frozen, "-o", "page.html")
    page = (project.dir / "page.html").read_text()
    assert "Xid 79" in page and "rank 1 at train.py:15" in page

    ranking = project.ok("compare", *trials, "--csv").stdout
    assert "sweep.1" in ranking and "succeeded" in ranking and "sweep.2" in ranking and "failed" in ranking
    assert contents(project.dir / "runs") == before


@pytest.mark.cluster  # for its GPUs
def test_the_frozen_run_resumes_with_its_own_code_and_its_changes(project, runs):
    project.write("train.py", "raise SystemExit('this is the workspace')")
    project.ok("up", "frozen", "--resume")
    status = project.status("frozen")
    assert (status["run_dir"], status["attempt"]) == (str(runs[0]), 4)
    assert project.log(run_dir=runs[0]).endswith("version 2 with lr 0.5\nstep 5/6 | loss 6.50\nstep 6/6 | loss 6.00\n")


@pytest.mark.cluster  # for its time
def test_a_trial_resumes(project, runs):
    project.write("train.py", "raise SystemExit('this is the workspace')")
    project.ok("up", "search", "--tag", "sweep.2", "--resume")
    assert project.log(run_dir=runs[2]).endswith("version 2 with lr 0.2\nstep 5/6 | loss 8.00\nstep 6/6 | loss 7.80\n")


@pytest.mark.cluster  # for its time
def test_the_sweep_goes_on(project, runs):
    finished = contents(runs[1])
    project.ok("sweep", "search")
    assert project.status("search:sweep.2").items() >= {"run_dir": str(runs[2]), "state": "succeeded"}.items()
    assert contents(runs[1]) == finished and len(project.run_dirs()) == 3
