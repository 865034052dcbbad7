"""A run is format 2 exactly when the release that knows only format 1 would misread it."""

import json
import re
import subprocess
import sys

import pytest
from support import CHECKOUT

from containerrun.config import schema
from containerrun.errors import Findings
from containerrun.plan.draft import Draft
from containerrun.plan.model import Identity, Request
from containerrun.record import formats

RELEASE = "fcb805c"
FORMAT_1 = CHECKOUT / "tests/fixtures/format1"


@pytest.mark.parametrize(
    ("name", "overrides", "expected"),
    [
        ("pipeline", (), 1),
        ("hosts", (), 1),
        ("slurm", (), 1),
        ("hosts", ("launcher=llmc", "launcher_args=", "snapshot=false"), 1),
        ("hosts", ("snapshot=true",), 2),
        ("hosts", ("stall_timeout=auto",), 2),
        ("hosts", ("data.only_new=true",), 2),
        ("hosts", ("docker.use_entrypoint=true",), 2),
        ("slurm", ("runtime=enroot",), 2),
        ("pipeline", ("stages.train.trainer=hf",), 2),
    ],
)
def test_the_lowest_format_that_holds_a_plan(name, overrides, expected):
    request = Request(Identity(str(FORMAT_1 / "runs.toml"), name, None), overrides)
    assert formats.lowest_format(Draft(request, Findings(), lambda _: 8, print).plan()) == expected


def test_every_key_has_its_format():
    """A new key needs an entry in formats.py, or the releases before it would pass over it."""
    [file] = FORMAT_1.glob("runs/*/plan.json")
    config = json.loads(file.read_text())["config"]
    stored = {schema.Run: config, schema.Stage: config["stages"][0], schema.Data: config["data"]}
    stored |= {schema.Build: config["build"], schema.Docker: config["docker"], schema.Apptainer: config["apptainer"]}
    stored[schema.Slurm] = re.findall(r"(?m)^\w+", (FORMAT_1 / "runs.toml").read_text().partition("slurm.slurm]")[2])
    for table, keys in stored.items():
        later = {name for kind, names in formats.KEYS_OF_FORMAT_2.items() if issubclass(table, kind) for name in names}
        assert schema.keys(table).keys() - set(keys) == later


@pytest.mark.cluster  # for its GPUs, and the checkout's history
def test_the_release_reads_a_run_rightly_or_refuses_it(project):
    archive = subprocess.check_output(["git", "-C", CHECKOUT, "archive", RELEASE, "containerrun"])
    subprocess.run(["tar", "-C", project.bin, "-x"], input=archive, check=True)

    def release(*words):
        return project.spawn(sys.executable, "-m", "containerrun", *words, env={"PYTHONPATH": str(project.bin)}).wait()

    def assert_refused(run):
        before = (run / "events.jsonl").read_bytes()
        for command in ("status", "down"):
            assert "has format 2, and this containerrun reads up to 1" in release(command, run).expect(2).stderr
        assert (run / "events.jsonl").read_bytes() == before

    project.add_run("plain", stages=[{"name": "one", "command": "true"}, {"name": "two", "shell": "[ ! -e broken ]"}])
    project.ok("up", "plain")
    [run] = project.run_dirs()
    theirs, ours = release("status", run, "--json").json(), project.status(run)
    assert theirs == {key: ours[key] for key in theirs}

    # It would take the stage for finished, and the run for a success.
    project.write("broken")
    project.run("up", "plain", "--resume", "--from-stage", "two").expect(1)
    assert_refused(run)

    # It would take this one for lost, and close its record.
    project.bed.gpus("node1").set(pid=1, used_mib=5000)
    project.add_run("waits", command="true", gpus=1)
    project.ok("up", "waits", "--queue", "-d")
    assert_refused(project.run_dir("waits"))
    assert project.status("waits").items() >= {"state": "queued", "format": 1}.items()
