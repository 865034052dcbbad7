"""What `--if-changed` counts as code and as data, which warnings `--cron` prints, and `diff`."""

import sys

import pytest
from msgspec.structs import replace
from support.frozen import commit

from containerrun.code.named_data import named_data
from containerrun.errors import Findings
from containerrun.operations.cron.new_warnings import gist
from containerrun.plan.dotted_keys import settings
from containerrun.plan.draft import Draft
from containerrun.plan.model import Identity, Request


def changes(project):
    return project.ok("plan", "job", "--json").json()["changes"]


@pytest.mark.parametrize(
    ("keys", "inputs", "outputs", "unseen"),
    [
        ('command = "x --data=../a --out /o b,c logs/d e"', ["../a", "b", "c", "logs/d", "e"], ["/o"], []),
        ("command = ['x', 'my data', 'd/*.bin', 'db.path=/a']", ["my data", "d/*.bin", "/a"], [], []),
        ('command = "x"\nenv = { DATA = "/a", OUT_DIR = "/o" }\nparams = { p = "b" }', ["/a", "b"], ["/o"], []),
        ('command = "x"\nshared = ["data", "cache"]', ["data"], ["cache"], []),
        ("""shell = 'D=/a; cd sub; x "$D/b" $GIVEN/c d >> "/o/log"'""", ["/a/b", "/given/c", "sub/d"], ["/o/log"], []),
        ("shell = 'x $NOT_SET/a $CR_RUN_DIR/b s3://u:p@b/c --out s3://b/o'", [], [], ["$NOT_SET/a", "s3://b/c"]),
        ('command = "x /not/here"\nhosts = ["a"]', [], [], ["/not/here, which is not on this machine"]),
        ('command = "x /in/a"\nruntime = "docker"\nimage = "i"\nmounts = ["/lab:/in"]', ["/lab/a"], [], []),
    ],
)
def test_the_data_that_settings_name(tmp_path, monkeypatch, keys, inputs, outputs, unseen):
    monkeypatch.setenv("GIVEN", "/given")
    (file := tmp_path / "runs.toml").write_text(f'[defaults]\nruntime = "host"\n[runs.job]\n{keys}\n')
    plan = Draft(Request(Identity(str(file), "job", None)), Findings(), lambda _: 1, print).plan()
    named = named_data(replace(plan, settings=settings(plan)))
    found = [named.places.get(str((tmp_path / name).resolve())) for name in inputs + outputs]
    assert (found, named.unseen) == ([False] * len(inputs) + [True] * len(outputs), unseen)


def test_the_data_that_named_files_name(tmp_path):
    files = {
        "train.sh": f"ROOT={tmp_path}/lab\npython train.py $ROOT/a >> lab/log",
        "train.py": "import data\n@hydra.main(config_path='conf')\ndef main(): glob('**/*'); print('lab')",
        "data.py": "load('lab/b'); train.startswith('s3://')",
        "conf/data/web.yaml": "files: [lab/c, lab/gone]  # lab/d\nout_dir: lab/e\nmore: s3://b/c",
        "runs.toml": '[runs.job]\nruntime = "host"\ncommand = "sh train.sh"',
    }
    for name in (*files, *(f"lab/{name}" for name in (*"abcde", "log"))):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(files.get(name, ""))
    plan = Draft(Request(Identity(str(tmp_path / "runs.toml"), "job", None)), Findings(), lambda _: 1, print).plan()
    places, unseen = named_data(replace(plan, settings=settings(plan)))
    found = {place.removeprefix(f"{tmp_path}/") for place in places} - {"sh", "train.sh", "train.py", "data.py", "conf"}
    assert (found, unseen) == ({"lab", "lab/a", "lab/b", "lab/c"}, ["s3://b/c"])


def test_any_frozen_file_and_any_named_data_counts_but_not_what_runs_leave(project):
    outside = project.root / "lab"
    for name in ("corpus/a/old.txt", "many/keep/0", "models/base.txt"):
        (outside / name).parent.mkdir(parents=True)
        (outside / name).touch()
    for number in range(5001):
        (outside / f"many/{number}").touch()
    project.write(".gitignore", "ignored.*\nlog_*\n")
    project.write("ignored.txt", "one")
    project.write("weights.dat", bytes(2 << 20))
    project.write("store/vocab", "one")
    project.write(
        "train.py",
        "import sys, os\n"
        "for path in ('mine.txt', 'store/made', sys.argv[1] + '/index', sys.argv[2] + '/index'): open(path, 'w')\n"
        "os.system(f'date > {sys.argv[4]}/{os.getpid()}')",
    )
    command = [sys.executable, "train.py", f"{outside}/corpus", f"{outside}/many", "--out", f"{outside}/models"]
    project.add_run("job", command=command, shared=["store"], on_success="date +%N >> told")
    commit(project)
    project.ok("up", "job")
    project.write("nightly.log", "ours")
    commit(project)
    project.spawn("git", "rm", "-q", "--cached", "nightly.log").wait().expect(0)
    assert changes(project) == []

    project.write("ignored.txt", "two")
    (project.dir / "weights.dat").touch()
    project.write("store/vocab", "two")
    (outside / "corpus/a/new.txt").touch()
    (outside / "many/keep/0").unlink()
    data = f"data: {outside}/many/keep, {outside}/corpus/a/new.txt, store/vocab"
    assert changes(project) == [data, "code: ignored.txt, weights.dat"]
    project.ok("up", "job", "--cron")
    assert "skipped" in project.ok("up", "job", "--if-changed").stderr


@pytest.mark.parametrize("snapshot", [True, False])
def test_what_arrives_while_a_run_is_live_counts(project, snapshot):
    project.write("data/monday.txt")
    project.write("model.gin", "one")
    script = f"ls data; date +%N > notes.txt; echo started; until [ -e {project.home}/go ]; do sleep 0.05; done"
    project.write("train.sh", script)
    project.add_run("job", command="sh train.sh data", snapshot=snapshot)
    project.ok("up", "job", "-d")
    project.wait_for_log("started")
    project.write("data/tuesday.txt")
    project.write("model.gin", "two")
    (project.home / "go").touch()
    project.ok("wait", "job")
    assert changes(project) == ["data: data/tuesday.txt", "code: model.gin"]
    project.ok("up", "job", "--if-changed")
    assert changes(project) == []


def test_cron_prints_a_warning_once(project):
    stages = [{"name": "a", "command": "cp new.sh b.sh"}, {"name": "b", "command": "sh b.sh"}]
    project.add_run("job", stages=stages, pass_env=["NOT_SET"])
    project.write("b.sh", "true")
    project.write("new.sh", ": 1")
    first = project.ok("up", "job", "--cron").stderr
    assert "NOT_SET" in first and "another version of b.sh" in first
    project.write("new.sh", ": 2")
    assert project.ok("up", "job", "--cron").stderr == "" and len(project.run_dirs()) == 2


def test_a_warning_is_not_new_for_its_figures_but_is_for_its_files():
    assert gist("12.5 GiB left in a/20260101_030000, for 3m.") == gist("9 GiB left in a/20260102_030000_2, for 14m.")
    assert gist("data/1.bin changed") != gist("data/2.bin changed")
    assert gist("data.train: 1.bin: changed") != gist("data.train: 2.bin: changed")


@pytest.mark.long
def test_diff_compare_and_report_tell_what_differs(project):
    project.write("model.py", "LOSS = 2\n")
    project.write("data/a.txt")
    project.add_run("job", command=[sys.executable, "model.py", "data", "${lr}"], params={"lr": 1})
    project.ok("up", "job", "--tag", "a")
    project.write("data/b.txt")
    project.ok("up", "job", "--tag", "b", "--set", "lr=2")
    project.write("model.py", "LOSS = 1\n")
    project.ok("up", "job", "--tag", "c", "--set", "lr=2")

    said = project.ok("diff", "job:a", "job:b").stdout
    assert all(line in said for line in ("params.lr: 1 -> 2", "code: no difference", "added: data/b.txt"))
    said = project.ok("diff", "job:b", "job:c").stdout
    assert all(line in said for line in ("changed: model.py", "-LOSS = 2\n+LOSS = 1", "packages: no difference"))
    assert "code" not in project.ok("compare", "job:a", "job:b").stderr
    labels = {row["tag"]: row["code"] for row in project.ok("compare", "--json").json()}
    assert labels["a"] == labels["b"] != labels["c"]
    project.ok("report", "job:b", "job:c", "-o", "report.html")
    assert "code (model.py)" in (project.dir / "report.html").read_text()

    for name in ("inputs.json", "code.json"):
        (project.run_dir("job:b") / ".containerrun" / name).unlink()
    found = project.ok("diff", "job:a", "job:b", "--json").json()
    assert found["code"]["unknown"] and found["data"]["unknown"]
    assert "may differ" in project.ok("compare", "job:a", "job:b").stderr
