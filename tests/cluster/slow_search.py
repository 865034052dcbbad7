"""A TPE search in each place that a run can be, and through `down`, a power cut and a wrong objective."""

from pathlib import Path

import pytest
from support import wait_until

TRAIN = """
until [ -e "$GO" ] || [ "${CR_TAG#*.}" -lt 5 ]; do sleep 0.1; done
sleep "0.$(($$ % 9))"
echo "step 1/1 loss 1.0"; echo "got $1 $X."; echo "accuracy $1"
"""
PLACES = {"host": {}, "ssh": {"hosts": ["node2"]}, "slurm": {"slurm": {"partition": "main"}}}


def add_search(project, objective="max accuracy", **keys):
    project.script("train.sh", TRAIN)
    sweep = {"search": "tpe", "count": 8, "seed": 3, "space": {"x": "log(1e-5, 1)"}}
    env = {"X": "${x}", "GO": "go/go"}
    project.write("go/keep")
    keys |= {"params": {"x": 0}, "env": env, "shared": ["go"], "objective": objective, "sweep": sweep}
    project.add_run("job", gpus=1, command="sh train.sh ${x}", **keys)


def values(project, name="sweep"):
    found = {}
    for run in project.ok("compare", f"job:{name}.*", "--json").json():
        assert run["state"] == "succeeded" and not project.events("warning", project.dir / run["run_dir"])
        log = project.ok("logs", f"job:{run['tag']}").stdout
        argument, variable = log.partition("got ")[2].partition(".\n")[0].split()
        assert float(argument) == float(variable) == run["params"]["x"]
        found[int(run["tag"].partition(".")[2])] = argument
    return found


def fifth_runs(project):
    wait_until(lambda: "running" in project.ok("ps", "job:sweep.5").stdout)


@pytest.mark.parametrize("place", [*PLACES, "docker", "apptainer"])
def test_stopped_and_taken_up_again_it_is_the_same_as_in_one_go(project, bed, place):
    keys = PLACES.get(place, {"runtime": place})
    if place not in PLACES:
        keys["image"] = bed.image("busybox") if place == "docker" else str(bed.apptainer())
    add_search(project, **keys)
    project.ok("sweep", "job", "-d", "--parallel", "2", "--count", "7")
    fifth_runs(project)
    project.ok("down", "job:sweep.*")
    project.assert_nothing_left()
    project.write("go/go")
    project.start("sweep", "job", "--parallel", "2").wait(200).expect(0)
    project.start("sweep", "job", "--parallel", "2", "--name", "whole").wait(200).expect(0)
    assert values(project) == values(project, "whole") and len(set(values(project).values())) == 8
    ranked = [run["params"]["x"] for run in project.ok("compare", "job:whole.*", "--json").json()]
    assert ranked == sorted(ranked, reverse=True)
    if place != "slurm":  # the last has chosen its values before it took a card
        kinds = [event["event"] for event in project.events(run_dir=project.run_dir("job:whole.8"))]
        assert kinds.count("trial") == 2 and "trial" not in kinds[kinds.index("driver") :]
    project.assert_nothing_left()


def test_it_goes_on_after_a_power_cut(project, bed):
    add_search(project)
    project.ok("sweep", "job", "-d", "--parallel", "1")
    fifth_runs(project)
    bed.power_off("node1")
    for run in project.run_dirs():  # the bed's /dev/shm outlasts a power cut, unlike a machine's
        Path(project.events("queued", run)[0]["entry"]).unlink(missing_ok=True)
    bed.power_on("node1")
    project.write("go/go")
    assert "4 trials queued, 4 done" in project.start("sweep", "job", "--parallel", "1").wait(200).expect(0).stderr
    assert len(set(values(project).values())) == 8


def test_an_objective_that_no_trial_gives_ends_it(project):
    add_search(project, objective="max reward")
    assert "no run has given reward" in project.start("sweep", "job", "--parallel", "1").wait(200).expect(2).stderr
    assert [run["state"] for run in project.ok("ps", "-a", "--json").json()].count("stopped") == 4
    project.write("go/go")
    project.start("sweep", "job", "--parallel", "1", "--set", "objective=max accuracy").wait(200).expect(0)
    assert len(set(values(project).values())) == 8


@pytest.mark.on("login")  # as root, since alice has no Optuna to send
def test_from_another_machine(project):
    add_search(project, on="node1", remote_workspace=str(project.root / "box"))
    project.write(project.root / "box/go/go")
    project.start("sweep", "job", "--count", "6", "--parallel", "2").wait(250).expect(0)
    assert "random values" not in project.ok("status", "job:sweep.6").stdout
    assert len({run["params"]["x"] for run in project.ok("compare", "job:sweep.*", "--json").json()}) == 6
