"""Slurm jobs that runs share, through stops, kills, requeues and limits. Too slow for CI."""

from collections import Counter

import pytest
from support import wait_until
from support.ranks import WORKSPACE
from support.slurm import add_demo, job_state, slurm, submit, wait_for_checkpoint, wait_for_job

pytestmark = pytest.mark.on("login", user="alice")
UNTIL_GO = f": $x; echo ready; until [ -e {WORKSPACE}/go ]; do sleep 0.3; done"
SHARED = {"gpus": 1, "runs_per_gpu": 3, "params": {"x": 0}}


def await_ranks(project, count):
    wait_until(lambda: sum("ready" in project.log(0, run) for run in project.run_dirs()) == count, "the ranks")


def test_a_job_that_waits_is_joined_and_leaves_the_queue_with_its_last_run(project, new_project):
    bob = new_project("login", "bob")
    for each in (project, bob):
        each.add_run("job", slurm={"options": ["--hold"], "memory": "1G"}, shell=UNTIL_GO, **SHARED)
    project.add_run("other", extends="job")
    job = submit(project, "job:a")
    assert slurm(project, "squeue", "-h", "-j", job, "-o", "%C %m") == "3 3G"
    assert submit(bob, "job") != job
    lone = submit(project, "job:env", env={"SEED": "2"})
    assert lone != job
    assert [submit(project, name) == job for name in ("job:b", "other", "job:c")] == [True, True, False]
    project.ok("down", "job:env")
    wait_for_job(project, lone, "CANCELLED")
    project.ok("down", "job:a")
    project.ok("rm", "job:a", "--force")
    project.ok("down", "job:b")
    assert (job_state(project, job), project.status("other")["state"]) == ("PENDING", "queued")
    assert submit(project, "job:b", "--resume") == job
    project.write("go")
    slurm(project, "scontrol", "release", job)
    project.ok("wait", "job:b"), project.ok("wait", "other")
    assert project.status("job:b")["attempt"] == 1
    wait_for_job(project, job, "COMPLETED")


def test_a_sweep_in_containers_has_true_endings_after_a_killed_driver_and_a_cancel(project, bed):
    keys = {"runtime": "docker", "image": bed.image("gcc"), "shell": f'[ "$x" != 4 ]; {UNTIL_GO}'}
    project.add_run("job", slurm={}, **keys, **SHARED)
    project.ok("sweep", "job", "-d", "x=1,2,3,4,5")
    await_ranks(project, 4)
    project.run("wait", "job:sweep.4").expect(1)
    cards = Counter(project.events("gpus", run)[0]["uuids"][0] for run in project.run_dirs())
    assert sorted(cards.values()) == [2, 3]
    first = project.run_dir("job:sweep.1")
    bed.host(project.events("gpus", first)[0]["host"], "alice").kill(project.driver_pid(first))
    wait_until(lambda: project.status("job:sweep.1")["state"] in ("lost", "failed"), "the killed one to end")
    slurm(project, "scancel", project.status("job:sweep.3")["slurm_job"])
    project.run("wait", "job:sweep.3").expect(130), project.run("wait", "job:sweep.5").expect(130)
    project.write("go")
    project.ok("wait", "job:sweep.2")
    project.assert_nothing_left()


def test_all_save_before_the_job_is_requeued_at_its_time_limit(project, bed):
    project.copy_demo()
    add_demo(project, "job", gpus=1, runs_per_gpu=2, slurm={"time": "1", "requeue": True, "options": ["--hold"]})
    [job] = {submit(project, name, "--set", "data.epochs=3") for name in ("job:a", "job:b")}
    slurm(project, "scontrol", "release", job)
    wait_for_job(project, job, "RUNNING")
    wait_until(lambda: job_state(project, job) == "PENDING", "the requeue", timeout_s=90)
    assert [project.status(name)["state"] for name in ("job:a", "job:b")] == ["queued", "queued"]
    project.ok("down", "job:a")
    bed.host("login", "root").output("scontrol", "update", f"JobId={job}", "StartTime=now")
    project.ok("wait", "job:b")
    assert [project.status(name)["attempt"] for name in ("job:a", "job:b")] == [1, 2]


@pytest.mark.parametrize("partition", ["main", "warning"])
def test_all_go_on_after_a_preemption(project, bed, partition):
    project.copy_demo()
    add_demo(project, "job", gpus=1, runs_per_gpu=2, slurm={"partition": partition, "requeue": True})
    [job] = {submit(project, name) for name in ("job:a", "job:b")}
    wait_for_checkpoint(project, "job:a"), wait_for_checkpoint(project, "job:b")
    slurm(project, "sbatch", "-p", "urgent", "-N2", "--gres=gpu:8", "--wrap", "true")
    wait_for_job(project, job, "PENDING")
    bed.host("login", "root").output("scontrol", "update", f"JobId={job}", "StartTime=now")
    project.ok("wait", "job:*")
    assert [project.status(name)["attempt"] for name in ("job:a", "job:b")] == [2, 2]


def test_a_run_waits_for_one_in_a_shared_job_whose_other_run_fails(project):
    project.add_run("job", slurm={}, shell=f'{UNTIL_GO}; [ "$CR_TAG" != bad ]', **SHARED)
    project.add_run("eval", slurm={}, command="true")
    assert submit(project, "job:good") == submit(project, "job:bad")
    submit(project, "eval:good", "--after", "job:good"), submit(project, "eval:bad", "--after", "job:bad")
    project.write("go")
    project.ok("wait", "eval:good")
    project.run("wait", "eval:bad").expect(130)


def test_a_sweep_fills_the_cards_of_an_allocation_evenly(project):
    project.add_run("job", slurm={}, shell=UNTIL_GO, **SHARED | {"runs_per_gpu": 2})
    shell = project.spawn("salloc", "--gres=gpu:2", "containerrun", "sweep", "job", "x=1,2,3,4,5")
    await_ranks(project, 4)
    cards = Counter(event["uuids"][0] for run in project.run_dirs() for event in project.events("gpus", run))
    assert list(cards.values()) == [2, 2]
    project.write("go")
    shell.wait().expect(0)
