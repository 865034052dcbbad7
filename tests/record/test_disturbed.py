"""A record that is truncated, moved, copied, another user's, or started from inside a rank."""

import os
import shutil

import pytest
from support.ranks import HOLD

from containerrun.logs.files import Follower, read_end


def rotate(log):
    log.rename(log.with_suffix(".1"))
    log.touch()


@pytest.mark.parametrize("disturb", [lambda log: log.write_bytes(b""), lambda log: log.unlink(), rotate])
@pytest.mark.parametrize("later", [b"b\n", b"longer than all before\n"])
def test_a_log_is_followed_through(tmp_path, disturb, later):
    log = tmp_path / "rank0.log"
    with log.open("ab", buffering=0) as rank:
        rank.write(b"before\n")
        follower = Follower(log)
        assert follower.read() == b"before\n"
        disturb(log)
        rank.write(later)
        assert (follower.read(), follower.read()) == (later, b"")
        assert read_end(log, 100).endswith(later)
    log.unlink(missing_ok=True)
    log.write_bytes(b"the next attempt\n")
    assert follower.read() == b"the next attempt\n"


def test_a_log_that_is_sent_again_whole_is_not_read_twice(tmp_path):
    (log := tmp_path / "rank0.log").write_bytes(b"one\n")
    (follower := Follower(log)).read()
    log.unlink()
    log.write_bytes(b"one\ntwo\n")
    assert follower.read() == b"two\n"


def test_a_copy_cannot_stop_the_original(project):
    project.add_run("job", shell=HOLD, on_failure="touch hook")
    project.ok("up", "job", "-d")
    project.wait_for_log("up")
    (original,) = project.run_dirs()
    copy = shutil.copytree(original, project.root / "copy" / original.name, ignore=shutil.ignore_patterns("*fifo*"))
    said = project.ok("down", str(copy)).stderr
    assert "Nothing was stopped" in said and f"containerrun down {original}" in said
    assert str(original) in project.status(str(copy))["reason"]
    project.write("go")
    project.ok("wait", "job")
    assert not (project.dir / "hook").exists()


def test_resume_never_starts_from_scratch_beside_a_run_that_it_cannot_continue(project):
    project.add_run("job", command="false")
    project.run("up", "job").expect(1)
    (run,) = project.run_dirs()
    moved = project.dir.rename(project.root / "moved")
    said = project.run("up", "job", "--resume", cwd=moved).expect(2).stderr
    moved.rename(project.dir)
    assert f"was started from {project.dir}/runs.toml" in said
    for name in ("events.jsonl", "plan.json"):
        (run / name).write_text("")
        assert str(run / name) in project.run("up", "job", "--resume").expect(2).stderr
    shutil.rmtree(run)


@pytest.mark.long
def test_a_run_started_from_inside_a_rank_outlives_it(project):
    project.add_run("outer", command=[str(project.program), "up", "inner", "-d"])
    project.add_run("inner", shell=HOLD)
    project.ok("up", "outer")
    project.write("go")
    project.ok("wait", "inner")


@pytest.mark.cluster
def test_root_leaves_a_hook_to_its_owner(project):
    project.add_run("job", shell=f"{HOLD}; exit 3", on_failure="id -un >>hook")
    project.ok("up", "job", "-d")
    project.wait_for_log("up")
    run = project.run_dir()
    project.host.kill(project.driver_pid())
    project.write("go")
    project.wait_for_state("failed")
    project.host.output("chown", "-R", "alice", run)
    project.ok("down", str(run))
    assert not (project.dir / "hook").exists()
    project.host.output("chown", "-R", "root", run)
    project.run("wait", "job").expect(1)
    assert (project.dir / "hook").read_text() == "root\n"


@pytest.mark.on("node1", user="alice")
def test_another_users_link_in_a_sticky_run_root_is_refused_before_the_run(project, bed):
    project.add_run("job", command="true", run_root="runs")
    project.ok("up", "job")
    (root := project.dir / "runs").chmod(0o1777)
    for path in (root, root / "latest"):
        os.lchown(path, bed.host("node1", "bob").account.pw_uid, -1)
    assert f"{root}/latest is another user's" in project.run("up", "job").expect(2).stderr
    assert len(project.run_dirs()) == 1
    project.ok("up", "job", "--tag", "mine")
