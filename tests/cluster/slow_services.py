"""Services and evaluations in containers, over ssh, under Slurm and with no driver. Too slow for CI."""

import pytest
from support import wait_until

AWAIT = 'await() { until [ -e "$1" ]; do sleep 0.05; done; }'
SERVE = "echo cards $CR_GPU_UUIDS on $(uname -n); exec python3 -m http.server ${stages.server.port}"
GET = """python3 -c 'import sys, urllib.request as r; r.urlopen(sys.argv[1])' \
    http://${stages.server.host}:${stages.server.port}"""
TRAIN = f"""{GET}; echo cards $CR_GPU_UUIDS on $(uname -n) world $WORLD_SIZE; [ $RANK = 0 ] || exit 0
    for step in 1 2 3; do echo "step $step/3 loss 1.0"; echo $step >ckpt_$step.bin
    [ $step = 3 ] || await seen$step; done"""
SCORE = (
    """echo cards $CR_GPU_UUIDS; step=$(cat ${checkpoint}); touch seen$step; [ $step != 2 ]; echo accuracy 0.$step"""
)
PLACES = {
    "host": {},
    "docker": {"runtime": "docker"},
    "ssh": {"hosts": ["node1", "node2"]},
    "ssh-own-disks": {"hosts": ["node1", "node2"]},
    "ssh-docker": {"hosts": ["node1", "node2"], "runtime": "docker"},
    "slurm": {"nodes": 2, "slurm": {"time": "10"}},
    "slurm-docker": {"nodes": 2, "slurm": {"time": "10"}, "runtime": "docker"},
}


def log_of(project, stage):
    return project.ok("logs", "--stage", stage).stdout


def cards(project, stage):
    return set(log_of(project, stage).partition("cards ")[2].split()[0].split(","))


@pytest.mark.parametrize("place", PLACES)
def test_a_server_a_trainer_and_an_evaluation_have_their_own_cards(new_project, bed, place):
    keys = dict(PLACES[place])
    is_spread = place not in ("host", "docker")
    project = new_project("login" if is_spread else "node1", "alice")
    keys |= {"image": bed.image("python")} if "docker" in place else {}
    if "own-disks" in place:
        keys["run_root"] = str(project.root / "runs")
        project.host.run("mkdir", keys["run_root"])
        for host in keys["hosts"]:
            bed.make_private(host, project.root / "runs")
    stages = [
        {"name": "server", "service": True, "gpus": 4 if is_spread else 1, "shell": SERVE, "ready": GET},
        {"name": "train", "launcher": "per-rank", "shell": TRAIN},
        {"name": "score", "on_checkpoint": True, "gpus": 1, "shell": SCORE},
    ]
    project.add_run("job", gpus=4, prelude=AWAIT, checkpoint_glob="ckpt_*.bin", timeout=200, stages=stages, **keys)
    project.ok("up", "job")
    shares = [cards(project, stage["name"]) for stage in stages]
    assert list(map(len, shares)) == ([4, 3, 1] if is_spread else [1, 2, 1])
    assert len(set().union(*shares)) == sum(map(len, shares))
    assert f"on node1 world {len(shares[1])}" in log_of(project, "train")
    assert f"on node{1 + is_spread}" in log_of(project, "server")
    measured = project.events("evaluated", run_dir=project.run_dir())
    assert [(event["step"], event["metrics"]) for event in measured] == [(1, {"accuracy": 0.1}), (3, {"accuracy": 0.3})]
    project.assert_nothing_left()


def with_dead_driver(project, train):
    project.env["CONTAINERRUN_TEST_MINUTE"] = "2"
    stages = [
        {"name": "server", "service": True, "shell": "sleep infinity", "timeout": 5},
        {
            "name": "train",
            "shell": f"echo 1 >ckpt_1.bin; await $CONTAINERRUN_WORKSPACE/go; {train}",
            "stall_timeout": False,
        },
        {"name": "score", "on_checkpoint": True, "shell": "echo began; await $CONTAINERRUN_WORKSPACE/go; echo f1 0.5"},
    ]
    project.add_run("job", prelude=AWAIT, checkpoint_glob="ckpt_*.bin", stages=stages)
    project.ok("up", "job", "-d")
    wait_until(lambda: "began" in project.run("logs", "--stage", "score").stdout)
    project.host.kill(project.driver_pid())


def test_a_new_driver_takes_over_both(project):
    with_dead_driver(project, "echo 2 >ckpt_2.bin")
    waiting = project.start("wait")
    wait_until(lambda: len(project.events("driver")) == 2)
    project.write("go")
    waiting.wait().expect(0)
    assert [event["step"] for event in project.events("evaluated")] == [1, 2]
    assert len(project.events("service")) == 1
    project.assert_nothing_left()


def test_with_no_driver_a_service_ends_after_its_clients_and_a_resume_evaluates_the_last(project):
    with_dead_driver(project, "echo 2 >ckpt_2.bin")
    project.write("go")
    project.wait_for_state("lost")
    project.assert_nothing_left()
    project.ok("up", "job", "--resume")
    assert project.events("evaluated")[-1]["step"] == 2
    project.assert_nothing_left()


@pytest.mark.parametrize(
    ("place", "death", "said"),
    [
        ("host", "exit 0", "exited with code 0"),
        ("docker", "exit 3", "exited with code 3"),
        ("docker", "", "was killed"),
        ("ssh", "exit 3", "exited with code 3"),
    ],
)
def test_with_no_driver_a_dead_service_stops_the_training(project, bed, place, death, said):
    project.env["CONTAINERRUN_TEST_MINUTE"] = "6"
    server = {"name": "server", "service": True, "own_node": place == "ssh", "timeout": 60}
    stages = [
        server | {"shell": f"await $CONTAINERRUN_WORKSPACE/go; {death}"},
        {"name": "train", "shell": "echo began; sleep infinity", "stall_timeout": False},
    ]
    image = {"image": bed.image("gcc")} if place == "docker" else {}
    project.add_run("job", prelude=AWAIT, stages=stages, **PLACES[place], **image)
    project.ok("up", "job", "-d")
    wait_until(lambda: "began" in project.run("logs", "--stage", "train").stdout)
    project.host.kill(project.driver_pid())
    if death:
        project.write("go")
    else:
        next(one for one in bed.docker("node1").containers.list() if "server" in one.name).kill()
    project.wait_for_state("failed")
    failure = project.status()["failure"]
    assert (failure["stage"], said in failure["message"]) == ("server", True)
    project.assert_nothing_left()


@pytest.mark.parametrize("limit", ["timeout", "stall_timeout"])
def test_a_hung_evaluation_and_an_idle_service_end_nothing_and_the_service_is_stopped_last(project, limit):
    project.env["CONTAINERRUN_TEST_MINUTE"] = "2"
    loop = "while sleep 0.2; do echo alive; done"
    stages = [
        {"name": "server", "service": True, "shell": "trap 'test -e left && touch last' TERM; sleep infinity & wait"},
        {"name": "score", "on_checkpoint": True, "shell": "sleep infinity", limit: 1},
        {"name": "train", "shell": f"trap 'sleep 1; touch left; exit' TERM; echo 1 >ckpt_1.bin; {loop}"},
    ]
    project.add_run("job", checkpoint_glob="ckpt_*.bin", stall_timeout=3, stages=stages)
    project.ok("up", "job", "-d")
    wait_until(lambda: any("stage score failed" in event["message"] for event in project.events("warning")))
    assert project.status()["state"] == "running"
    project.host.run("kill", str(project.driver_pid()))
    project.wait_for_state("stopped")
    assert project.output("last").exists()
    project.assert_nothing_left()
