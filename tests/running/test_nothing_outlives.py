"""Processes that hide, limits with no driver, and cards that are no longer needed."""

import sys

import pytest
from support import CHECKOUT, wait_until
from support.ranks import UNTIL_GO, assert_failure, kill_driver

HIDES = """
import ctypes, os, signal, time
if os.fork() == 0:
    os.setsid()
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    fields = open("/proc/self/stat").read().rpartition(")")[2].split()
    ctypes.memset(int(fields[45]), 0, int(fields[48]) - int(fields[45]))  # its arguments and environment
    print("worker", os.getpid())
time.sleep(600)
"""


@pytest.mark.parametrize("ending", ["down", "supervisor killed"])
def test_a_worker_that_rewrites_its_environment_ends_with_the_run(project, ending):
    project.write("train.py", HIDES)
    project.add_run("job", command=[sys.executable, "train.py"], grace=0.1)
    project.ok("up", "job", "-d")
    project.wait_for_log("worker")
    worker = int(project.log().split()[1])
    if ending == "down":
        project.ok("down", "job")
    else:
        project.host.kill(-project.supervisor_pids()[0])
    try:
        wait_until(lambda: not project.host.is_running(worker), "the worker to end")
    finally:
        if project.host.is_running(worker):
            project.host.kill(worker)


@pytest.mark.cluster  # for its time
def test_a_stages_timeout_holds_with_no_driver(project):
    stages = [{"name": "train", "timeout": 3, "shell": "trap 'exit 0' TERM; echo $$; sleep 600 & wait"}]
    project.add_run("job", timeout="1h", stages=stages, grace=0.1)
    project.ok("up", "job", "-d")
    wait_until(lambda: project.log(stage="train"), "the rank")
    if project.host.is_running(project.driver_pid()):  # on a busy machine it has ended the run already
        kill_driver(project)
    project.assert_nothing_left()
    assert_failure(project, kind="timeout", message="stage train took over its timeout of 3s")


@pytest.mark.parametrize("hosts", [[], ["node2"]], ids=["here", "ssh"])
def test_the_cards_are_given_up_when_no_stage_that_is_left_uses_them(project, bed, hosts):
    upload = {"name": "upload", "background": True, "shell": f'{UNTIL_GO}; [ "$CR_ATTEMPT" = 2 ]'}
    stages = [upload, {"name": "train", "shell": "true"}]
    project.add_run("first", gpus=[6], hosts=hosts, stages=stages, retries=1, retry_delay=0)
    project.add_run("second", gpus=[6], hosts=hosts, shell="sleep 600")
    project.ok("up", "first", "-d")
    wait_until(lambda: project.events("gpus_given_up"), "the cards to be given up")
    project.ok("up", "second", "-d")
    project.write("go")
    project.ok("wait", "first")  # its retry needs no card
    assert project.status("second")["state"] == "running"


def test_a_full_tmp_is_refused(project, bed):
    project.add_run("job", gpus=1, shell="true")
    # The project is itself below /tmp, as the checkout may be, so both are mounted again over the small one.
    script = """
        exec 3<"$1" 4<"$2"; mount -t tmpfs -o size=4k full /tmp; mkdir -p "$1" "$2"
        mount --no-canonicalize --bind /proc/self/fd/3 "$1"; mount --no-canonicalize --bind /proc/self/fd/4 "$2"
        shift 2; echo >/tmp/filler; exec "$@"
    """
    within = ["unshare", "--mount", "sh", "-ec", script, "sh", project.root, CHECKOUT]
    done = project.spawn(*within, "containerrun", "up", "job").wait().expect(2)
    assert "/tmp is full. Make room there" in done.stderr
