"""The batch script, as `plan` shows it on a machine without Slurm."""

import sys
from pathlib import Path

import pytest
from support import CHECKOUT

RECORDED = CHECKOUT / "tests/recorded"
EVERY_KEY = {
    "partition": "gpu",
    "account": "lab",
    "qos": "high",
    "time": "36h",
    "cpus_per_node": 96,
    "memory": "512G",
    "constraint": "a100|h100",
    "requeue": True,
    "signal": "USR2@5m",
    "options": ["--gres=gpu:a100:8", "--exclusive", "-x", "node[3-4]", '--comment it\'s "#1" \\ $HOME'],
}


def script_of(project):
    return project.ok("plan", "job", "--json").json()["batch_script"]


@pytest.mark.parametrize(("nodes", "slurm"), [(1, {}), (2, {"partition": "llmc", "requeue": False}), (64, EVERY_KEY)])
def test_the_script_is_the_recorded_one(project, nodes, slurm):
    project.add_run("job", nodes=nodes, gpus=8, command="train", slurm=slurm)
    script = script_of(project).replace(str(project.dir), "/project")
    python = script.splitlines()[-1].split()[1]
    assert Path(python).parent == Path(sys.executable).parent
    assert script.replace(python, "/venv/bin/python") == (RECORDED / f"nodes{nodes}.sbatch").read_text()


def test_plan_prints_a_script_that_can_be_pasted(project):
    project.add_run("job", command="train", slurm={})
    assert "\n" + script_of(project) in project.ok("plan", "job").stdout


def test_options_displace_ours_and_stay_one_flag_each(project):
    options = ["-pother", "--gpus=2", "--mem-per-gpu 8G", "-H --wrap=true", "-J", "hetjob"]
    project.add_run("job", gpus=2, command="train", slurm={"partition": "gpu", "memory": "1G", "options": options})
    directives = [line.removeprefix("#SBATCH ") for line in script_of(project).splitlines() if "#SBATCH" in line]
    theirs = ["--partition=other", "--gpus=2", "--mem-per-gpu=8G", "--hold=--wrap=true", "--job-name=hetjob"]
    assert sorted(set(directives) & set(theirs)) == sorted(theirs)
    assert not [line for line in directives if line.startswith(("--gres", "--mem=", "--partition=gpu"))]


def test_a_line_break_in_any_value_is_refused_by_name(project):
    keys, text = ("partition", "account", "qos", "time", "memory", "constraint", "signal"), "a\n#SBATCH --exclusive"
    project.add_run("job", command="train", slurm=dict.fromkeys(keys, text) | {"options": [f"--comment={text}"]})
    said = project.run("plan", "job").expect(2).stderr
    assert [key for key in (*keys, "options") if f"slurm.{key}" not in said] == []


@pytest.mark.parametrize("option", ["--wra=touch made", "-a 1-4", "hetjob", "-Z"])
def test_an_option_that_is_not_for_one_job_is_refused(project, option):
    project.add_run("job", command="train", slurm={"options": [option]})
    assert "slurm.options" in project.run("plan", "job").expect(2).stderr


def test_up_without_slurm_says_so_and_makes_nothing(project):
    project.add_run("job", command="true", slurm={})
    assert "slurm:" in project.run("up", "job").expect(69).stderr
    assert project.run_dirs() == []


@pytest.mark.parametrize(
    ("option", "more"), [("-N{}", "nodes"), ("--gres=gpu:a100:{}", "gpus"), ("--gpus-per-node={}", "gpus")]
)
def test_an_option_may_not_ask_for_less_than_the_run_needs(project, option, more):
    for count in (1, 2, 3):
        project.add_run(f"job{count}", command="train", nodes=2, gpus=2, slurm={"options": [option.format(count)]})
    assert f"asks for 1, and `{more}` is 2" in project.run("plan", "job1").expect(2).stderr
    assert project.ok("plan", "job2", "--json").json()["warnings"] == []
    assert "the rest will be idle" in project.ok("plan", "job3", "--json").json()["warnings"][0]


def test_standalone_is_refused_on_several_nodes(project):
    project.add_run("job", nodes=2, launcher="torchrun", launcher_args="--standalone", command="-m train", slurm={})
    assert "launcher_args: --standalone is for one node" in project.run("plan", "job").expect(2).stderr
    project.ok("plan", "job", "--set", "nodes=1")
