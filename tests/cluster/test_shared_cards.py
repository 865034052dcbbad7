"""`runs_per_gpu`, with simulated cards."""

from collections import Counter

from support import wait_until
from support.ranks import WORKSPACE

SHELL = f'echo "port $MASTER_PORT"; : "$x"; until [ -e {WORKSPACE}/go ]; do sleep 0.1; done'


def running(project):
    runs = [run for run in project.run_dirs() if project.events("ranks_started", run)]
    return {run: project.events("gpus", run)[0]["indexes"][0] for run in runs}


def test_one_users_runs_share_cards_evenly_here_and_over_ssh(new_project):
    alice, bob = new_project("node1", "alice"), new_project("node1", "bob")
    for project in (alice, bob):
        project.add_run("job", gpus=1, gpu_pool=[0, 1, 2], runs_per_gpu=2, params={"x": 0}, shell=SHELL)
    bob.ok("up", "job", "-d")
    alice.ok("up", "job", "-d", "--tag", "a")
    alice.ok("up", "job", "-d", "--tag", "b", "--set", 'hosts=["node1"]')
    alice.ok("up", "job", "-d", "--tag", "c", "--set", 'hosts=["node1"]')
    assert list(running(alice).values()) == [1, 2, 1]
    alice.run("up", "job", "--tag", "alone", "--set", "runs_per_gpu=1").expect(75)

    alice.ok("sweep", "job", "-d", "x=1,2")
    wait_until(lambda: len(running(alice)) == 4, "a trial to take the last seat")
    alice.run("up", "job", "--tag", "d", "--set", 'hosts=["node1"]').expect(75)
    assert Counter(running(alice).values()) == {1: 2, 2: 2}
    alice.write("go"), bob.write("go")
    alice.ok("wait", "job:*")
    assert len({alice.log(0, run_dir=run) for run in list(running(alice))[:4]}) == 4
