"""The run directory, and finding runs again."""

import shlex

import pytest
from support import wait_until
from support.ranks import HOLD


def git(project, *words):
    return project.spawn("git", "-c", "user.name=t", "-c", "user.email=t@example.org", *words).wait().expect(0).stdout


def test_the_files_of_a_run(project):
    project.shard("data/a.bin", 100)
    project.write("tracked.py", "old\n")
    git(project, "init", "-q")
    git(project, "add", "tracked.py")
    git(project, "commit", "-qm", "first")
    project.write("tracked.py", "new\n")
    project.write("untracked.py", "no newline")
    project.add_run("job", command="echo 'a b' ${rank}", ranks_per_node=2, data={"train": "data/*.bin"})
    project.ok("up", "job")

    run = project.run_dir()
    assert (run.parent.name, (run.parent / "latest").readlink().name) == ("log_job_runs", run.name)
    assert shlex.split((run / "command_rank1.txt").read_text()) == ["echo", "a b", "1"]
    assert (run / "shards.tsv").read_text().splitlines()[1].startswith("train\tdata/a.bin\t100\t1224\t")
    assert f"git_commit={git(project, 'rev-parse', 'HEAD')}" in (run / "host_launch_meta.txt").read_text()
    git(project, "stash", "-q")
    for name in ("untracked.py", "runs.toml"):
        (project.dir / name).unlink()
    git(project, "apply", run / "git.diff")
    assert [(project.dir / name).read_text() for name in ("tracked.py", "untracked.py")] == ["new\n", "no newline"]


@pytest.mark.long
def test_every_way_of_naming_a_run(project):
    project.add_run("job", command="echo ${word}", params={"word": "first"})
    project.ok("up", "job")
    first = project.run_dir()
    project.ok("up", "job", "--set", "word=moved", "--set", f"run_root={project.home}/elsewhere")
    project.ok("up", "job", "--set", "word=tagged", "--tag", "t")
    names = {(): "tagged", ("job",): "moved", ("job:t",): "tagged", (f"job/{first.name}",): "first", (first,): "first"}
    for name, word in names.items():
        assert project.ok("logs", *name).stdout == f"{word}\n"
    assert project.ok("logs", "job", env={"XDG_STATE_HOME": str(project.home / "other")}).stdout == "first\n"
    assert "Did you mean job?" in project.run("status", "jobb").expect(2).stderr
    assert len(project.ok("ps", "-a", "--json").json()) == 3
    assert project.ok("ps", "--json").json() == []


def test_with_several_live_runs_one_must_be_named(project):
    project.add_run("job", shell=HOLD)
    project.ok("up", "job", "-d", "--tag", "a")
    project.ok("up", "job", "-d", "--tag", "b")
    said = project.run("down").expect(2).stderr
    assert "job:a/" in said and "job:b/" in said
    project.ok("down", "job:b")
    assert project.status()["tag"] == "a"


def test_a_live_run_is_unharmed_by_an_edited_file(project):
    project.add_run("job", shell=HOLD)
    project.ok("up", "job", "-d")
    project.config("not toml at all")
    following = project.start("logs", "job", "-f")
    wait_until(lambda: following.stdout == "up\n")
    project.write("go")
    project.ok("wait", "job")
    following.wait().expect(0)


def test_two_names_in_one_run_root_keep_their_own_links(project):
    project.add_run("a", command="echo a", run_root="runs")
    project.add_run("b", command="echo b", run_root="runs")
    project.ok("up", "a")
    project.ok("up", "b")
    assert (project.dir / "runs/latest/rank0.log").read_text() == "a\n"
    assert project.status("a")["promoted"] and project.status("b")["promoted"]


def test_readers_import_nothing_heavy(project):
    project.add_run("job", shell=HOLD)
    project.ok("up", "job", "-d")
    for args in (["--help"], ["ps"], ["logs"], ["status"]):
        said = project.ok(*args, env={"PYTHONPROFILEIMPORTTIME": "1"}).stderr
        imported = {line.rpartition("|")[2].strip() for line in said.splitlines()}
        assert "click" in imported
        assert not imported & {"docker", "matplotlib", "rich", "pynvml"}


def test_the_newest_run_is_the_last_started_even_if_the_clock_steps_back(project):
    project.add_run("job", command="printenv TZ")
    project.ok("up", "job", env={"TZ": "EAST-9"})
    project.ok("up", "job", env={"TZ": "WEST+9"})
    assert project.ok("logs", "job").stdout == "WEST+9\n"
