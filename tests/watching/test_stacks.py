"""`stacks`, and the culprit of a stall, with real processes."""

import re
import subprocess
import sys

import pytest

from containerrun.trainers.hooked import hook_files

RANKS = """
    import os, signal, socket, sitecustomize, time
    assert sitecustomize.MINE and os.open(os.devnull, os.O_RDONLY) == 3
    signal.signal(signal.SIGUSR1, lambda *_: None)
    mine, _theirs = socket.socketpair()
    def load():
        time.sleep(600)
    print("ready")
    load() if os.environ["RANK"] == "1" else mine.recv(1)
"""


def test_stacks_groups_the_ranks_and_leaves_them_running(project):
    project.write("mine/sitecustomize.py", "MINE = True")
    project.write("träin.py", RANKS.lstrip("\n"))
    command = [sys.executable, "träin.py"]
    project.add_run("job", command=command, ranks_per_node=3, stall_timeout="auto", env={"PYTHONPATH": "mine"})
    project.ok("up", "job", "-d")
    for rank in range(3):
        project.wait_for_log("ready", rank)
    found = project.ok("stacks", "--json").json()
    assert found["groups"] == [{"ranks": [1], "where": "träin.py:6"}, {"ranks": [0, 2], "where": "träin.py:8"}]
    assert found["culprit"] == {"rank": 1, "where": "träin.py:6"}
    assert project.status()["state"] == "running"
    assert [project.log(rank) for rank in range(3)] == ["ready\n"] * 3
    project.ok("down", "job")
    assert "has ended" in project.run("stacks").expect(2).stderr


def test_a_stopped_rank_of_any_program_is_named(project):
    shell = '[ "$RANK" != 1 ] || kill -STOP $$; sleep 600'
    project.add_run("job", shell=shell, ranks_per_node=2, stall_timeout=1, grace=0.1)
    project.run("up", "job").expect(1)
    failure = project.status()["failure"]
    assert (failure["kind"], failure["rank"], failure["where"], failure["log"]) == ("stall", 1, None, "rank1.log")
    stored = project.run_dir() / ".containerrun/attempt1/train/stacks.txt"
    assert str(stored) in failure["hint"]
    assert re.search(r"rank 0 \(sleep is sleeping.*rank 1: a signal has stopped it", stored.read_text(), re.S)
    project.assert_nothing_left()


@pytest.mark.parametrize("broken", [False, True], ids=["no folder to write to", "hooks that cannot be compiled"])
def test_a_fault_of_ours_does_not_reach_the_program(tmp_path, broken):
    files = hook_files("stacks") | ({"containerrun_hooks/start.py": "not python"} if broken else {})
    for name, text in {**files, "mine/sitecustomize.py": "print('mine')"}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    env = {"PYTHONPATH": f"{tmp_path}:{tmp_path}/mine", "CONTAINERRUN_STACKS": f"{tmp_path}/gone", "CR_RANK": "0"}
    done = subprocess.run([sys.executable, "-c", "print('ran')"], env=env, capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "mine\nran\n", "")
