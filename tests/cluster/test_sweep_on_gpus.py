"""Sweeps over simulated GPUs, and under Slurm."""

import re
import signal

import pytest
from support import wait_until
from support.screen import Screen

TRAIN = """
for step in 1 2 3 4 5; do
    echo "step $step/10 loss 1.0"; echo "val loss $CR_LR.$((9 - step))"
done
until [ -e "$GO" ]; do sleep 0.1; done
echo "step 10/10 loss 1.0"; echo "val loss $CR_LR.0"
"""


def by_tag(project):
    return {run["tag"]: run for run in project.ok("ps", "-a", "--json").json()}


def test_losers_make_way_and_stay_stopped(project):
    project.script("train.sh", TRAIN)
    env = {"GO": str(project.root / "go")}
    project.add_run("job", gpus=1, gpu_pool=[0, 1, 2, 3], command="./train.sh", params={"lr": 0}, env=env)
    words = ("sweep", "job", "lr=1,2,3,9,0", "--stop-losers")
    screen = Screen(project.terminal(*words, columns=160))
    screen.shows(
        r"^sweep\.4 +9 +stopped +5/10 .* a loser: its best val loss by step 5 was 9\.4", r"^sweep\.5 \* +0 +running"
    )
    project.write(project.root / "go")
    screen.shows(r"^sweep\.5 \* +0 +succeeded +10/10", "job:sweep: .*succeeded.*stopped")
    assert "median of 3 other trials was 2.4" in by_tag(project)["sweep.4"]["reason"]
    assert "0 trials queued" in project.ok(*words).stderr
    project.assert_nothing_left()


def test_the_same_failure_at_the_start_calls_off_the_rest(project):
    project.add_run("job", shell='echo "no module for $CR_LR" >&2; exit 1', params={"lr": 0})
    assert "no module for 1" in project.run("sweep", "job", "lr=1,2,3,4,5").expect(1).stderr
    runs = by_tag(project)
    assert [runs[f"sweep.{n}"]["state"] for n in range(1, 6)] == ["failed"] * 3 + ["stopped"] * 2
    assert "3 trials failed at their start" in runs["sweep.5"]["reason"]
    project.assert_nothing_left()


@pytest.mark.on("login")
def test_under_slurm_a_sweep_is_one_array(project):
    project.script("train.sh", TRAIN)
    env = {"GO": str(project.root / "go")}
    project.add_run("job", gpus=1, command="./train.sh", params={"lr": 0}, env=env, slurm={"time": "10m"})
    project.run("sweep", "job", "gpus=1,2").expect(2)
    assert project.run_dirs() == []
    project.ok("sweep", "job", "lr=2,1", "-d")
    project.script("train.sh", "exit 1")
    assert len({run["slurm_job"].partition("_")[0] for run in by_tag(project).values()}) == 1
    project.write(project.root / "go")
    project.ok("wait", "job:sweep.*")
    assert [row["params"] for row in project.ok("compare", "--json").json()] == [{"lr": 1}, {"lr": 2}]
    wait_until(lambda: not project.processes(), "the jobs to end")


def test_a_flat_loser_is_stopped_and_the_table_shows_what_it_was_resumed_with(project):
    lines = 'for step in 1 2 3 4 5; do echo "step $step/10 loss 1.0 val_loss $CR_LR"; done'
    project.add_run("job", shell=f'{lines}; [ "$CR_LR" != 9 ] || sleep 600', params={"lr": 0})
    words = ("sweep", "job", "lr=1,2,3,9", "--stop-losers")
    assert "a loser: its best val loss by step 5 was 9" in project.ok(*words).stdout
    project.ok("up", "job:sweep.4", "--resume", "--allow-changes", "--set", "lr=0.5")
    assert re.search(r"sweep\.4 \* +0\.5 +succeeded", project.ok(*words).stdout)


def test_a_trial_that_lost_its_driver_keeps_its_slot(project):
    wait = f'echo "start $CR_LR" >>{project.root}/order; until [ -e {project.root}/go ]; do sleep 0.1; done'
    project.add_run("job", shell=f'echo up; {wait}; echo "end $CR_LR" >>{project.root}/order', params={"lr": 0})
    project.ok("sweep", "job", "lr=1,2", "-d")
    project.wait_for_log("up", run_dir=(first := project.run_dir("job:sweep.1")))
    project.host.kill(project.driver_pid(first), signal.SIGKILL)
    waiting = project.start("wait", "job:sweep.1")
    wait_until(lambda: len(project.events("driver", first)) == 2, "its adoption")
    assert by_tag(project)["sweep.2"]["state"] == "queued"
    project.write(project.root / "go")
    waiting.wait().expect(0)
    project.ok("wait", "job:sweep.2")
    assert (project.root / "order").read_text().splitlines() == ["start 1", "end 1", "start 2", "end 2"]
