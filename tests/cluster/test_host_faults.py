"""Faults across `hosts`. node2 has its own copy of the workspace, so a cut leaves no path to it."""

import re

import pytest
from support import wait_until
from support.ranks import AWAIT, assert_failure

pytestmark = pytest.mark.on("login")

HOLD = f'{AWAIT}; echo "ready $CR_ATTEMPT"; await go; echo finished'


class Pair:
    def __init__(self, project, bed):
        self.project, self.private = project, bed.make_private("node2", project.dir)

    def start(self, stage=None, **keys):
        self.project.add_run("job", hosts=["node1", "node2"], **keys)
        self.project.ok("up", "job", "-d")
        for rank in (0, 1):
            self.project.wait_for_log("ready 1", rank, stage=stage)

    def touch(self, name):
        for folder in (self.project.dir, self.private):
            (folder / name).touch()


@pytest.fixture
def pair(project, bed):
    return Pair(project, bed)


def assert_failed(project, **expected):
    project.run("wait").expect(1)
    assert_failure(project, **expected)


def test_a_brief_cut_harms_nothing(project, bed, pair):
    pair.start(shell=HOLD)
    bed.cut("node2")
    project.wait_for_state("unreachable")
    pair.touch("go")
    bed.reconnect("node2")
    project.ok("wait")
    assert [project.log(rank) for rank in (0, 1)] == ["ready 1\nfinished\n"] * 2
    project.assert_nothing_left()


def test_a_cut_between_stages_is_waited_out(project, bed, pair, runtime):
    stages = [
        {"name": "first", "shell": "echo ready 1"},
        {"name": "alone", "launcher": "once", "shell": HOLD},
        {"name": "last", "shell": "echo once only"},
    ]
    pair.start("first", stages=stages)
    project.wait_for_log("ready", stage="alone")
    bed.cut("node2")
    pair.touch("go")
    project.wait_for_state("unreachable")
    bed.reconnect("node2")
    project.ok("wait")
    assert project.log(1, stage="last") == "once only\n"
    project.assert_nothing_left()


@pytest.mark.parametrize("hang_up", ["before", "after"])
def test_a_connection_that_drops_at_the_start_starts_the_job_once(project, pair, hang_up):
    """This ssh loses the connection just before or after it has passed on the first request to start a job."""
    passed_on = '{ printf "%s\\n" "$line"; sed -u "/^printf/q"; }' if hang_up == "after" else "true"
    project.script(
        project.bin / "ssh",
        f"""
        case "$*" in *'node2 sh') ;; *) exec /usr/bin/ssh "$@" ;; esac
        while IFS= read -r line; do
            case $line in *setsid*supervise.sh*) mkdir {project.root}/dropped 2>/dev/null && {passed_on} && exit ;; esac
            printf '%s\\n' "$line"
        done | /usr/bin/ssh "$@" | while IFS= read -r line; do
            [ -e {project.root}/dropped ] && mkdir {project.root}/unheard 2>/dev/null && cat >/dev/null && exit
            printf '%s\\n' "$line"
        done
        mkdir -p {project.root}/unheard
        """,
    )
    pair.start(shell=HOLD)
    pair.touch("go")
    project.ok("wait")
    assert (project.root / "dropped").exists()
    assert project.log(1) == "ready 1\nfinished\n"


def test_a_node_cut_off_for_good_is_lost_and_cleared_before_the_resume(project, bed, pair, runtime):
    pair.start(shell=HOLD, gpus=1, node_timeout="15s")
    bed.cut("node2")
    assert_failed(project, kind="node_lost", node=1)
    project.assert_nothing_left(ignore="node2")
    assert "node2 cannot be reached" in project.events("warning")[-1]["message"]
    bed.reconnect("node2")
    project.ok("up", "job", "--resume", "-d")
    project.wait_for_log("ready 2", rank=1)
    pair.touch("go")
    project.ok("wait")
    assert project.log(1) == "ready 1\nready 2\nfinished\n"
    project.assert_nothing_left()


def test_a_node_that_is_powered_off_is_lost_and_the_run_retries(project, bed, pair):
    pair.start(shell=HOLD, retries=1, retry_delay="0s")
    bed.power_off("node2")
    project.wait_for_state("unreachable")
    bed.power_on("node2")
    project.wait_for_log("ready 2", rank=1)
    failure = project.events("attempt_ended")[0]["failure"]
    assert (failure["kind"], failure["node"]) == ("node_lost", 1)
    bed.power_off("node2")
    project.ok("down")
    assert project.status()["state"] == "stopped"
    project.assert_nothing_left(ignore="node2")


def test_a_killed_dockerd_spares_the_stage_but_not_the_next(project, bed, pair):
    stages = [{"name": "first", "shell": HOLD}, {"name": "second", "shell": "sleep infinity"}]
    pair.start("first", runtime="docker", image=bed.image("gcc"), stages=stages)
    bed.kill_docker("node2")
    pair.touch("go")
    assert_failed(project, kind="start", stage="second", node=1)
    assert "Docker on node2 does not answer" in project.status()["failure"]["message"]
    assert project.log(1, stage="first") == "ready 1\nfinished\n"
    bed.start_docker("node2")
    project.assert_nothing_left()


def test_a_background_stage_fails_on_node_1(project, pair):
    download = f'{AWAIT}; await go; [ "$NODE_RANK" = 0 ] || exit 3; sleep infinity'
    train = {"name": "train", "shell": "echo ready 1; sleep infinity"}
    pair.start("train", stages=[{"name": "download", "background": True, "shell": download}, train])
    pair.touch("go")
    assert_failed(project, stage="download", node=1, exit_code=3)
    project.assert_nothing_left()


def test_down_in_the_middle_of_a_stage(project, pair):
    stages = [
        {"name": "download", "background": True, "shell": "sleep infinity"},
        {"name": "train", "shell": f"trap 'echo saved; exit' TERM; {HOLD}"},
        {"name": "report", "shell": "true"},
    ]
    pair.start("train", stages=stages)
    project.ok("down")
    assert (project.status()["state"], project.status()["stage"]) == ("stopped", "train")
    assert re.search(r"saved\n$", project.log(1, stage="train"))
    project.assert_nothing_left()


@pytest.mark.parametrize("ending", ["finishes", "down"])
def test_a_killed_driver(project, pair, ending):
    pair.start(shell=HOLD)
    project.host.kill(driver := project.driver_pid())
    wait_until(lambda: not project.host.is_running(driver))
    assert project.status()["state"] == "running"
    if ending == "down":
        project.ok("down")
        assert project.status()["state"] == "stopped"
    else:
        pair.touch("go")
        project.ok("wait")
        assert project.log(1) == "ready 1\nfinished\n"
    project.assert_nothing_left()


def test_a_killed_supervisor_blames_no_rank_and_loses_no_line(project, bed, pair):
    pair.start(shell='echo "ready 1"; while :; do echo more; sleep 0.001; done')
    [job] = [event for event in project.events("job_started") if event["node"] == 1]
    bed.host("node2").kill(job["process"]["pid"])
    assert_failed(project, kind="signal", node=1, rank=None)
    project.assert_nothing_left()
    log = project.run_dir() / "rank1.log"
    assert log.read_text() == bed.host("node2").path(log).read_text()
