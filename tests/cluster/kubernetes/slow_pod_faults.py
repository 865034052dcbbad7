"""What can happen to a run's pods. Replacing one takes ten seconds and more, so CI does not collect this."""

import os
import signal
from pathlib import Path

import pytest
from support import wait_until
from support.mounted import mounted_project

ABSENT = {"key": "node.kubernetes.io/unreachable", "operator": "Exists", "effect": "NoExecute", "tolerationSeconds": 5}
SAVES_WHEN_TOLD = 'trap "sleep 2; echo saved; exit 0" TERM; echo "attempt $CR_ATTEMPT"; while :; do sleep 0.2; done'


@pytest.fixture
def project(kube):
    with mounted_project(kube) as project:
        yield project


def wait_for(condition, what):
    wait_until(condition, what, timeout_s=240)


def wait_for_attempt(project, number):
    wait_for(lambda: all(f"attempt {number}" in project.log(rank) for rank in (0, 1)), f"attempt {number}")


def running_pod(kube, index):
    pods = kube.pods(f"batch.kubernetes.io/job-completion-index={index}")
    return next(
        pod for pod in pods if pod["status"]["phase"] == "Running" and "deletionTimestamp" not in pod["metadata"]
    )


def pids_in(pod, word):
    """The processes of that pod, as this machine numbers them, that have the word in their command."""
    found = []
    for folder in Path("/proc").glob("[0-9]*"):
        try:
            if pod["metadata"]["uid"] in (folder / "cgroup").read_text() and word in (folder / "cmdline").read_text():
                found.append(int(folder.name))
        except OSError:
            continue
    assert found
    return found


def send(number, pids):
    for pid in pids:
        os.kill(pid, number)


def reasons(project):
    return [event["reason"] for event in project.events("requeued")]


def test_any_pod_may_be_evicted_and_no_retry_is_used(project, kube):
    project.add_run("job", gpus=8, shell=SAVES_WHEN_TOLD)
    project.ok("up", "job", "-d")
    wait_for_attempt(project, 1)
    kube.drain(node := running_pod(kube, 0)["spec"]["nodeName"])
    wait_for(lambda: "pod 0 is not placed" in (project.status()["reason"] or ""), "the reason")
    assert project.status()["state"] == "queued"
    kube.kubectl("uncordon", node)
    wait_for_attempt(project, 2)
    kube.kubectl("delete", "pod", running_pod(kube, 1)["metadata"]["name"])
    wait_for_attempt(project, 3)
    assert [reason[:5] + reason[-12:] for reason in reasons(project)] == ["pod 0 was evicted", "pod 1 was evicted"]
    project.ok("down", "job")
    assert [project.log(rank).count("saved") for rank in (0, 1)] == [3, 3]
    assert project.status()["state"] == "stopped"
    kube.assert_nothing_left()


def test_a_frozen_driver_that_has_been_replaced_writes_nothing(project, kube):
    table = project.defaults["kubernetes"] | {"tolerations": [ABSENT]}
    project.add_run("job", gpus=4, kubernetes=table, shell=SAVES_WHEN_TOLD)
    project.ok("up", "job", "-d")
    wait_for_attempt(project, 1)
    first = running_pod(kube, 0)
    driver, keeper = pids_in(first, "driver.batch"), pids_in(first, "kubernetes.pod")
    send(signal.SIGSTOP, driver + keeper)
    kube.cut(first["spec"]["nodeName"])
    wait_for(lambda: "does not answer" in (project.status()["reason"] or ""), "the node to be missed")
    wait_for_attempt(project, 2)
    before = project.events()
    send(signal.SIGCONT, driver)
    wait_for(lambda: not Path(f"/proc/{driver[0]}/cmdline").read_text(), "the old driver to end")
    send(signal.SIGCONT, keeper)
    wait_for(lambda: not Path(f"/proc/{keeper[0]}").exists(), "the old pod to end")
    assert {event["event"] for event in project.events()[len(before) :]} <= {"ranks_started"}
    assert project.status()["state"] == "running"


def test_a_killed_container_costs_a_retry_and_a_killed_driver_none(project, kube):
    project.add_run("job", gpus=0, retries=1, retry_delay=0, shell=SAVES_WHEN_TOLD)
    project.ok("up", "job", "-d")
    wait_for_attempt(project, 1)
    send(signal.SIGKILL, pids_in(running_pod(kube, 0), "driver.batch"))
    wait_for_attempt(project, 2)
    send(signal.SIGKILL, [min(pids_in(running_pod(kube, 0), "agent.sh"))])  # as cgroup v2 does, with too little memory
    wait_for_attempt(project, 4)
    send(signal.SIGKILL, [min(pids_in(running_pod(kube, 1), "agent.sh"))])
    project.run("wait", "job").expect(1)
    assert (project.status()["failure"]["kind"], project.status()["failure"]["node"]) == ("oom", 1)
    kube.assert_nothing_left()


def test_a_rank_that_uses_too_much_memory(project):
    table = project.defaults["kubernetes"] | {"memory": "64Mi"}
    project.add_run("job", nodes=1, gpus=0, kubernetes=table, command="dd if=/dev/zero of=/dev/null bs=900M")
    project.run("up", "job").expect(1)
    assert project.status()["failure"]["kind"] == "oom"


def test_a_half_placed_run_starts_no_rank_and_gives_its_cards_back(project, kube):
    project.add_run("job", nodes=3, gpus=8, node_timeout="8s", shell="echo started")
    project.ok("up", "job", "-d")
    wait_for(lambda: "Insufficient nvidia.com/gpu" in (project.status()["reason"] or ""), "the reason")
    wait_for(lambda: project.status()["state"] == "failed", "it to give up")
    assert "not all placed" in project.status()["failure"]["message"]
    assert not project.events("attempt")
    assert "removed Job" in project.ok("prune").stdout
    kube.assert_nothing_left()


def test_what_cannot_start_says_why(project, kube):
    project.add_run("image", nodes=1, image="No Such:Image", command="true")
    assert "cannot be pulled" in project.run("up", "image").expect(1).stderr
    table = project.defaults["kubernetes"] | {"driver_image": project.defaults["image"]}
    project.add_run("driver", nodes=1, kubernetes=table, command="true")
    assert "driver_image" in project.run("up", "driver").expect(1).stderr
    kube.assert_nothing_left()


def test_a_sweep_runs_one_trial_at_a_time(project, kube):
    shell = f"mkdir {kube.volume}/turn; sleep 3; echo ${{n}}; rmdir {kube.volume}/turn"
    project.add_run("job", nodes=1, gpus=1, params={"n": 0}, sweep={"grid": {"n": [1, 2]}}, shell=shell)
    project.ok("sweep", "job", "--parallel", "1")
    assert sorted(project.log(run_dir=run) for run in project.run_dirs()) == ["1\n", "2\n"]
    project.ok("down", "job:*")
    kube.assert_nothing_left()


def test_a_resume_with_new_code_is_a_new_job(project, kube):
    project.write("train.sh", "exit 3")
    project.add_run("job", nodes=1, gpus=0, command="sh train.sh")
    project.run("up", "job").expect(1)
    project.write("train.sh", "echo mended")
    project.ok("up", "job", "--resume", "--new-code")
    assert project.log() == "mended\n"
    kube.assert_nothing_left()
