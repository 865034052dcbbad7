"""`snapshot = true`: what is copied, what is linked, and that every attempt runs the copy."""

import os
import subprocess
import sys

import pytest
from support.frozen import commit, git

from containerrun import limits
from containerrun.config.schema import Build, Data, Run
from containerrun.errors import Error
from containerrun.plan.model import Plan
from containerrun.plan.source import list_source
from containerrun.record import shared_code, snapshot
from containerrun.record.layout import RunDir


def plan_of(project, **keys):
    config = Run(workspace=str(project.dir), run_root=str(project.dir / "runs"), snapshot=True, **keys)
    return Plan(uid="", file=str(project.dir / "runs.toml"), name="job", config=config)


def test_a_retry_runs_the_copy_and_reaches_the_rest_through_links(project, runtime):
    project.write(".gitignore", "data\n")
    project.write("data/words", "linked")
    project.script("train.sh", "echo old $(cat data/words); echo 1 > model_1.ckpt; sh data/wait")
    project.write("data/wait", "[ -e data/go ] && exit; until [ -e data/go ]; do sleep 0.05; done; exit 1")
    project.add_run("job", snapshot=True, command="./train.sh", retries=1, retry_delay=0, checkpoint_glob="*.ckpt")
    commit(project)
    project.ok("up", "job", "-d")
    project.wait_for_log("old linked")
    project.script("train.sh", "echo new")
    project.write("data/go")
    project.ok("wait", "job")
    assert project.log().count("old linked") == 2
    assert project.status()["checkpoint"] == str(project.run_dir() / "code/model_1.ckpt")
    assert not (project.dir / "model_1.ckpt").exists()


def test_what_is_copied_and_what_is_linked(project):
    large = b"x" * (limits.UNTRACKED_BYTES + 1)
    for name in ("train.py", "gone.py", "vendor/lib/a.py", "data/prepare.py", ".env"):
        project.write(name, "x")
    project.write("table.bin", large)
    project.write(".gitignore", "out\n*.o\n")
    (project.dir / "alias.py").symlink_to(project.dir / "train.py")
    commit(project, "vendor/lib")
    commit(project)
    (project.dir / "gone.py").unlink()
    for name in ("new.py", "vendor/lib/b.py", "out/a", "a.o", "prog", "venv/pyvenv.cfg", "data/t_1.bin", "my.vars"):
        project.write(name, "x")
    project.write("weights.pt", large)
    project.write("runs/latest")
    project.write("other/20260101_000000/.containerrun/a")
    keys = {"build": Build(outputs=["prog"]), "data": Data(train="data/t_*"), "env_file": f"{project.dir}/my.vars"}
    source = list_source(plan_of(project, **keys))
    copied = ".gitignore data/prepare.py new.py table.bin train.py vendor/lib/a.py vendor/lib/b.py"
    assert sorted(source.files) == copied.split()
    assert source.links.pop("alias.py") == "train.py"
    linked = ".env .git data/t_1.bin my.vars out vendor/lib/.git venv weights.pt"
    assert source.links == {name: str(project.dir / name) for name in linked.split()}


def test_a_source_that_is_too_large_is_refused_with_its_largest_files(project, monkeypatch):
    project.write("small.py", "x")
    project.write("model.bin", "x" * 2048)
    git(project, "init")
    monkeypatch.setattr(limits, "SNAPSHOT_BYTES", 1024)
    with pytest.raises(Error, match=r"largest files: model.bin \(2 KiB\), small.py"):
        list_source(plan_of(project))


def test_trials_share_the_code_except_while_they_run(project):
    project.write("src/train.py", "x").chmod(0o750)
    project.write("result.txt", "x")
    first, second = runs = [RunDir(project.dir / "runs" / name) for name in "ab"]
    for run in runs:
        run.private.mkdir(parents=True)
        run.plan = plan_of(project)
    snapshot.write_manifest(first, snapshot.copy_source(str(project.dir), list_source(first.plan), first.code))
    (first.code / "output").touch()
    shared_code.keep_originals(first)
    shared_code.unshare(first)
    (first.code / "result.txt").write_text("written in place")
    snapshot.copy_from(first, second, share=True)
    assert sorted(os.listdir(second.code)) == ["result.txt", "src"]
    assert not (second.code / "src/train.py").samefile(first.code / "src/train.py")
    shared_code.share_again(first)
    assert (second.code / "src/train.py").samefile(first.code / "src/train.py")
    assert [(run.code / "result.txt").read_text() for run in runs] == ["written in place", "x"]
    assert (snapshot.altered(first), snapshot.lost(first)) == (["result.txt"], [])
    assert (second.code / "src/train.py").stat().st_mode & 0o777 == 0o750
    project.write("src/train.py", "y")
    project.write("result.txt", "y")
    assert (snapshot.differences(second), snapshot.altered(second)) == (["src/train.py"], [])


def test_an_editable_install_and_a_cached_build_are_in_the_copy(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.dir / ".venv"], check=True)
    project.write(next(project.dir.glob(".venv/lib/*/site-packages")) / "mine.pth", f"{project.dir}/src\n")
    project.write("src/mine.py", "print(__file__)")
    build = {"shell": "cp src/mine.py built", "inputs": ["src/*.py"], "outputs": ["built"]}
    project.add_run("job", snapshot=True, build=build, shell="test -f built; .venv/bin/python -c 'import mine'")
    project.ok("up", "job")
    assert "the build is cached" in project.ok("up", "job", "--set", "env.NCCL_DEBUG=INFO").stderr
    assert project.log().strip() == str(project.run_dirs()[-1] / "code/src/mine.py")
    assert not (project.dir / "built").exists()


def test_checkpoints_behind_a_link_keep_the_workspaces_name(project):
    (project.dir / "out").mkdir()
    project.add_run("job", snapshot=True, shell="echo 1 > out/ckpt_1", checkpoint_glob="out/ckpt_*")
    project.ok("up", "job")
    assert project.events("checkpoint")[-1]["path"] == str(project.dir / "out/ckpt_1")
