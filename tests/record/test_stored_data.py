"""What earlier releases wrote still opens. The fixtures are never made again: a failure here needs a migration."""

import json
import os
import shutil
import sys

import msgspec
import pytest
from support import CHECKOUT
from support.stored import assert_events_are_read_whole

from containerrun.config import schema
from containerrun.config.merge import read_runs
from containerrun.errors import Findings
from containerrun.plan.draft import Draft
from containerrun.plan.model import FORMAT, Identity, Request

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

FIXTURE = CHECKOUT / "tests/fixtures/format1"
EVERY_KEY = CHECKOUT / "tests/every_key.toml"
WRITTEN_IN = "/tmp/project"
RUN = "runs/20261225_082309"


@pytest.fixture
def run(project):
    project.copy(FIXTURE)
    return project.dir / RUN


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_format_1_run_opens_whole_and_is_left_as_it_is(project, run):
    before = contents(run)
    status = project.status(run)
    assert status.items() >= {"format": 1, "name": "pipeline", "state": "failed", "attempt": 2}.items()
    assert [status["failure"][key] for key in ("kind", "rank", "exit_code", "cause")] == ["exit", 1, 7, "disk"]
    assert status["progress"] == {"step": 4, "total": 6, "loss": 5.25, "val_loss": 9.5}
    assert status["checkpoint"].endswith(f"{RUN}/step_4.ckpt")
    assert "| No space left on device" in project.ok("status", run).stdout
    project.run("wait", run).expect(1)

    assert project.ok("logs", run).stdout.endswith("step 4/6 | loss 5.25 | 1000 tok/s\n")
    assert project.ok("logs", run, "--rank", 1).stdout == "No space left on device\n" * 2
    assert project.ok("logs", run, "--stage", "tokenize").stdout == "tokenized\n"
    assert "GPU_COMPUTE_CAPABILITY=80" in project.ok("logs", run, "--build").stdout

    metrics = project.run("metrics", run, "--json").json()
    assert [(gpu["index"], gpu["samples"], gpu["mean_power_w"]) for gpu in metrics["gpus"]] == [(0, 3, 60), (1, 3, 60)]
    assert metrics["stages"][0]["loss"] == {"first": 8.25, "last": 5.25, "lowest": 5.25, "lowest_step": 4}
    project.ok("report", run, "-o", "page.html")
    page = (project.dir / "page.html").read_text()
    assert "rank 1 of stage train exited with code 7" in page and "params.lr" in page
    assert contents(run) == before


@pytest.mark.cluster  # for its GPUs
def test_a_format_1_run_resumes(project, run):
    """Put back as it was left: git keeps neither its place nor its files' times."""
    for file in (run / "plan.json", run / "events.jsonl"):
        file.write_text(file.read_text().replace(WRITTEN_IN, str(project.dir)))
    for row in (run / "shards.tsv").read_text().splitlines()[1:]:
        _, path, _, _, modified, _ = row.split("\t")
        os.utime(project.dir / path, ns=(int(modified), int(modified)))
    for step in range(1, 5):
        os.utime(run / f"step_{step}.ckpt", (step, step))
    project.write("secrets.env", "KEY=value\n")
    project.write("mended")

    project.ok("up", "pipeline", "--resume")
    status = project.status("pipeline")
    assert (status["run_dir"], status["attempt"], status["promoted"]) == (str(run), 3, True)
    assert status["progress"] == {"step": 6, "total": 6, "loss": 3.25, "val_loss": 3.5}
    assert project.log(stage="train").count("step 4/6") == 1
    assert project.log(stage="tokenize") == "tokenized\n"


@pytest.mark.parametrize("command", ["status", "logs", "wait", "down", "metrics", "report"])
def test_a_newer_format_is_refused_by_name(project, run, command):
    (run / "plan.json").write_text(json.dumps({"format": FORMAT + 1}))
    said = project.run(command, run).expect(2).stderr
    assert f"{run} has format {FORMAT + 1}, and this containerrun reads up to {FORMAT}. Upgrade it." in said


def test_a_newer_run_is_neither_pruned_nor_in_the_way(project, run):
    (run / "plan.json").write_text(json.dumps({"format": FORMAT + 1}))
    before = contents(run)
    project.config("")
    project.add_run("pipeline", command="true", run_root="runs", keep=1)
    for command in ("up", "up", "prune"):
        project.ok(command, "pipeline")
    assert contents(run) == before


def missing_keys(table, found):
    """The keys of a table that none of the `found` ones has. A run and its stages count together."""
    for name, key in schema.keys(table).items():
        values = [one[name] for one in found if name in one]
        if not values:
            yield name
        elif isinstance(key.kind, type) and issubclass(key.kind, msgspec.Struct) and key.kind is not schema.Stage:
            yield from (f"{name}.{inner}" for inner in missing_keys(key.kind, values))


def test_one_file_has_every_key():
    written = tomllib.loads(EVERY_KEY.read_text())
    runs = [written["defaults"], *written["runs"].values()]
    tables = runs + [stage for run in runs for stage in run.get("stages", [])]
    assert [*missing_keys(schema.Run, tables), *missing_keys(schema.Stage, tables)] == []


@pytest.mark.parametrize("source", [FIXTURE / "runs.toml", EVERY_KEY], ids=["format 1", "every key"])
def test_a_run_file_loads(source, tmp_path):
    file, findings = str(shutil.copy(source, tmp_path / "runs.toml")), Findings()
    for name in read_runs(tmp_path / "runs.toml", findings)[1]:
        assert Draft(Request(Identity(file, name, None)), findings, lambda _: 8, print).plan().stages
    assert [str(problem) for problem in findings.problems] == []


def test_released_events_are_read_whole():
    stored = (FIXTURE / RUN / "events.jsonl").read_bytes()
    assert_events_are_read_whole(stored)
