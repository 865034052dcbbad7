"""The trials of healing that are too slow for CI. pytest takes this file only when it is named. GPUs are simulated."""

import os
import signal

import pytest
from support import wait_until
from support.healing import PATIENCE_S, add_training, failures, meet_each_hang, undisturbed_weights, weights
from support.ranks import HOLD, kill_driver, wait_for_new_driver

pytestmark = [pytest.mark.on("login"), pytest.mark.timeout(2 * PATIENCE_S)]


@pytest.mark.parametrize(("nodes", "kind"), [("one node", "docker"), ("two nodes", "docker"), ("one node", "host")])
def test_each_hang_is_named(project, new_project, bed, nodes, kind):
    assert meet_each_hang(project, bed, nodes, kind) == undisturbed_weights(new_project, bed)


def wait_for_step(project, step):
    wait_until(lambda: f"step {step}/" in project.log(), f"step {step}", PATIENCE_S)


def cards(project):
    return [(event["host"], event["indexes"]) for event in project.events("gpus")]


def meet_a_bad_card(project, bed, card, kind):
    """Xid 31 comes with the first attempt's crash, and Xid 79 in the middle of the second."""
    add_training(project, bed, kind, gpus=4, retries=2, env={"FAULTS": "sleep sleep"}, metrics_interval=1)
    running = project.start("up", "job", on="node1")
    wait_for_step(project, 2)
    card("node1", 0, "xid=31")
    rank = project.ok("stacks", "--json", on="node1").json()["ranks"][0]
    project.ok("exec", "job", "--", "sh", "-c", f"kill -ABRT {rank['pid']}", on="node1")
    wait_for_step(project, 4)
    card("node1", 1, "xid=79")
    running.wait(PATIENCE_S).expect(0)
    own, fault = failures(project)
    assert "GPU 0 reported Xid 31" in own["message"] and not own.get("gpu")
    assert (fault["cause"], fault["gpu"]) == ("gpu-fault", bed.gpus()[1].uuid)
    assert cards(project) == [("node1", [0, 1, 2, 3])] * 2 + [("node1", [0, 4, 2, 3])]
    found = weights(project)
    project.ok("up", "job", "--set", "shell=exit", on="node1")
    assert cards(project) == [("node1", [0, 2, 3, 4])]
    return found


def meet_a_lost_host(project, bed, card, kind):
    keys = {"hosts": ["node2"], "spare_hosts": ["node1"], "node_timeout": 10}
    add_training(project, bed, kind, gpus=4, retries=1, env={"FAULTS": "sleep"}, **keys)
    running = project.start("up", "job")
    wait_for_step(project, 2)
    bed.power_off("node2")
    running.wait(PATIENCE_S).expect(0)
    assert [host for host, _ in cards(project)] == ["node2", "node1"]
    return weights(project)


def meet_a_bad_node_under_slurm(project, bed, card, kind):
    add_training(project, bed, kind, gpus=4, retries=1, env={"FAULTS": "sleep"}, slurm={"partition": "main"})
    running = project.start("up", "job")
    wait_for_step(project, 2)
    ((host, indexes),) = cards(project)
    card(host, indexes[1], "xid=79")
    running.wait(PATIENCE_S).expect(0)
    assert "Xid 79" in project.events("requeued")[0]["reason"] and cards(project)[-1][0] != host
    return weights(project)


@pytest.mark.parametrize(("fault", "kind"), [("card", "docker"), ("host", "host"), ("slurm", "host"), ("card", "host")])
def test_the_retry_goes_elsewhere(project, new_project, bed, card, fault, kind):
    meet = {"card": meet_a_bad_card, "host": meet_a_lost_host, "slurm": meet_a_bad_node_under_slurm}[fault]
    assert meet(project, bed, card, kind) == undisturbed_weights(new_project, bed)


def test_auto_ends_a_hang_and_no_long_pause(project, bed):
    """Each has a run of its own, since one long pause raises the limit for the next."""
    project.copy_standin("hanging")
    pauses = ["start", "evaluation", "save", "compile", "hang"]
    for pause in pauses:
        command = [f"{bed.torch}/bin/python", "pausing.py", pause]
        env = {"TORCHINDUCTOR_CACHE_DIR": str(project.home / "inductor")}
        project.add_run(pause, command=command, ranks_per_node=2, stall_timeout="auto", env=env)
    for running in [project.start("up", pause) for pause in pauses]:
        running.wait(PATIENCE_S)
    states = {pause: project.status(pause)["state"] for pause in pauses}
    assert states == dict.fromkeys(pauses, "succeeded") | {"hang": "failed"}
    failure = project.status("hang")["failure"]
    assert (failure["kind"], failure["rank"]) == ("stall", 0)


def test_another_host_adopts_only_when_the_old_driver_is_dead(project, bed):
    project.add_run("job", hosts=["node2"], shell=HOLD, on_success="uname -n >>calls")
    project.ok("up", "job", "-d")
    project.wait_for_log("up")
    project.host.kill(frozen := project.driver_pid(), signal.SIGSTOP)
    refused = project.start("wait", "job", on="node1")
    wait_until(lambda: "is still there" in refused.stderr, "the refusal")
    assert project.driver_pid() == frozen

    kill_driver(project)
    waiting = [project.start("wait", "job", on=host) for host in ("node1", "node2")]
    wait_for_new_driver(project, frozen)
    project.write("go")
    for running in [refused, *waiting]:
        running.wait().expect(0)
    assert (len(project.events("driver")), project.status()["attempt"]) == (2, 1)
    assert (project.dir / "calls").read_text() in ("node1\n", "node2\n")


@pytest.mark.on("node1")
def test_a_driver_in_a_container_with_the_machines_name_is_never_doubled(project):
    """Its pid means nothing outside. While it beats it is left alone, and if it was frozen it gives way."""
    project.add_run("job", hosts=["node2"], shell=HOLD, on_success="echo called >>calls")
    inside = f"{project.program} up job -d; until [ -e leave ]; do sleep 0.2; done"
    project.spawn("unshare", "--pid", "--fork", "--mount-proc", "--kill-child", "sh", "-c", inside)
    project.wait_for_log("up")
    assert "is still there" in project.run("up", "job", "--cron").stderr
    (old,) = (pid for pid, command in project.processes().items() if "up job -d" in command and "until" not in command)

    os.kill(old, signal.SIGSTOP)
    project.ok("up", "job", "--cron")
    assert len(project.events("driver")) == 2
    os.kill(old, signal.SIGCONT)
    wait_until(lambda: old not in project.processes(), "the old driver to give way")
    project.write("go")
    project.ok("wait", "job")
    assert (project.status()["attempt"], (project.dir / "calls").read_text()) == (1, "called\n")
