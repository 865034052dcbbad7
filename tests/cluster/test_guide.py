"""The guide, typed as it stands. test_notify.py and kubernetes/test_from_outside.py have the other two examples."""

import re
from pathlib import Path

import pytest
from support import wait_until
from support.manual import Reader
from support.slurm import slurm


@pytest.fixture
def reader(project):
    reader = Reader(project)
    reader.catch_up()
    return reader


def steps(project, run_dir=None):
    return [int(step) for step in re.findall(r"(?m)^step (\d+)/", project.log(run_dir=run_dir))]


def best(ranking):
    return re.search(r"\w+:[\w.]+", ranking.stdout)[0]


def test_a_first_run(new_project):
    project = new_project()
    reader = Reader(project)
    reader.follow("docs/guide/1-first-run.md#start-with-a-script")
    reader.follow("docs/guide/1-first-run.md#run-it")

    reader.hold()
    reader.before = {"containerrun logs": lambda: project.wait_for_log("step 1/"), "containerrun wait": reader.release}
    _, live, log, _, status = reader.follow("docs/guide/1-first-run.md#leave-it-and-come-back")
    assert "running" in live.stdout and "val_loss" in log.stdout and "succeeded" in status.stdout

    listing, fetched = reader.follow("docs/guide/1-first-run.md#find-the-model")
    first, second = (project.output("out/step_200.pkl", run).read_bytes() for run in project.run_dirs())
    assert "step_200.pkl" in listing.stdout and not (project.dir / "out").exists()
    assert first != second == (project.dir / fetched.stdout.strip()).read_bytes()

    _, report, quick = reader.follow("docs/guide/1-first-run.md#look-at-the-curves")
    assert "<svg" in Path(report.stdout.strip()).read_text() and "step 20/20" in quick.stdout


def test_my_trainer(project, bed):
    reader = Reader(project)
    reader.follow("docs/guide/1-first-run.md#start-with-a-script")
    reader.follow("docs/guide/2-my-trainer.md#tell-it-how-to-resume")
    reader.hold()
    reader.before = {
        "containerrun save": lambda: project.wait_for_log("step 2/"),
        "containerrun up fit --r": reader.release,
    }
    _, saved, *_ = reader.follow("docs/guide/2-my-trainer.md#stop-without-losing-a-step")
    assert Path(saved.stdout.strip()).is_file() and steps(project) == list(range(1, 601))

    *_, second_rank = reader.follow("docs/guide/2-my-trainer.md#give-it-gpus")
    assert "step 200/200" in second_rank.stdout

    bed.image("python", tag="python:3.12-slim")
    *_, version = reader.follow("docs/guide/2-my-trainer.md#run-it-in-docker")
    assert version.stdout.startswith("Python 3") and project.events("image")

    reader.follow("docs/guide/2-my-trainer.md#pass-it-secrets")
    assert project.spawn("grep", "-rE", "your-(hub|wandb)", "log_private_runs", project.home).wait().code == 1

    _, scores = reader.follow("docs/guide/2-my-trainer.md#add-stages")
    assert f"accuracy {project.status('staged')['progress']['metrics']['accuracy']:.4f}" in scores.stdout
    assert (project.run_dirs()[-1] / "final.pkl").read_bytes() == project.output("out/step_200.pkl").read_bytes()

    reader.follow("docs/guide/2-my-trainer.md#run-a-server-beside-it")
    assert "GET /" in project.log(stage="server")
    project.assert_nothing_left()


def test_sweeps(project, reader):
    *_, ranking = reader.follow("docs/guide/3-sweeps.md#queue-runs-for-the-gpus")
    assert best(ranking) == "tune:fast" and "ten times the rate" in ranking.stdout
    reader.follow("docs/guide/3-sweeps.md#sweep-a-grid")
    (table,) = reader.follow("docs/guide/3-sweeps.md#say-what-is-best")
    assert "sweep.2 *" in table.stdout and "accuracy" in table.stdout
    reader.follow("docs/guide/3-sweeps.md#average-over-seeds")

    earlier = len(project.run_dirs())
    reader.follow("docs/guide/3-sweeps.md#search-a-range")
    assert len(project.run_dirs()) == earlier + 6

    reader.follow("docs/guide/3-sweeps.md#train-the-winner-further")
    assert steps(project, project.run_dir("tune:continued")) == list(range(201, 401))

    reader.hold()
    reader.before = {"containerrun wait": reader.release}
    *_, grade = reader.follow("docs/guide/3-sweeps.md#start-one-run-after-another")
    assert grade.stdout.startswith("accuracy 0.")


@pytest.mark.on("node2", user="alice")
def test_a_laptop_and_slurm_with_a_preemption(project, reader):
    reader.swap = {"gpubox": "login", "/scratch/me": str(project.root / "scratch"), "-m venv": "-m venv --without-pip"}
    _, log, _ = reader.follow("docs/guide/4-a-cluster.md#work-from-your-laptop")
    assert "step 200/200" in log.stdout and (project.dir / "results/step_200.pkl").is_file()
    reader.follow("docs/guide/4-a-cluster.md#keep-data-and-packages-on-the-host")
    run_dir = project.run_dir("remote")
    assert (run_dir / "code/data").is_dir() and "/.venv/" in (run_dir / "packages.txt").read_text()

    def logged():
        return re.findall(r"(?m)^step (\d+)/", project.ok("logs", "batch").stdout)

    def preempt():
        wait_until(lambda: len(logged()) > 1, "two steps")
        slurm(project, "sbatch", "--wait", "-o", "/dev/null", "-p", "urgent", "-N2", "--gres=gpu:8", "--wrap", "true")
        reader.release()

    reader.hold()
    reader.before = {"containerrun wait": preempt}
    plan, *_ = reader.follow("docs/guide/4-a-cluster.md#submit-to-slurm")
    assert "#SBATCH" in plan.stdout and project.status("batch")["attempt"] == 2
    assert logged() == [str(step) for step in range(1, 201)]
    _, ranking, fetched = reader.follow("docs/guide/4-a-cluster.md#a-sweep-as-a-job-array")
    model = Path(project.status(best(ranking))["checkpoint"])
    assert (project.dir / fetched.stdout.strip()).read_bytes() == model.read_bytes()


@pytest.mark.on("login")
def test_hosts(reader):
    *_, last_rank = reader.follow("docs/guide/4-a-cluster.md#span-machines-over-ssh")
    assert "step 200/200" in last_rank.stdout


def test_unattended(project, reader):
    script = (project.dir / "train.py").read_text()
    project.write("train.py", f"{script}    assert step < 70 or done\n")
    reader.follow("docs/guide/5-unattended.md#retry-after-a-failure")
    assert steps(project) == [*range(1, 71), *range(51, 201)]

    project.write("train.py", script)
    project.script(project.bin / "mail", 'echo "$@" >mail.args; cat >mail.body')
    (project.bin / "containerrun").symlink_to(project.program)  # as pipx has it, with no other Python on the PATH
    project.env["PATH"] = f"{project.bin}:/usr/bin:/bin"
    _, listed, first, second, _ = reader.follow("docs/guide/5-unattended.md#train-every-night")
    assert "nightly" in listed.stdout and len(project.run_dirs()) == 2
    assert first.stdout + first.stderr + second.stdout + second.stderr == ""

    (links,) = reader.follow("docs/guide/5-unattended.md#keep-the-better-model")
    assert "step_200.pkl" in links.stdout
    project.run("up", "nightly", "--cron", "--set", "lr=oops", "--set", "retries=0").expect(1)
    assert (project.dir / "mail.args").read_text() == "-s nightly: failed me@example.com\n"
    assert "code 2" in (project.dir / "mail.body").read_text()

    reader.follow("docs/guide/5-unattended.md#keep-the-disk-from-filling")
    assert len(list(project.dir.glob("log_*/2*/code/out/*.pkl"))) == 8


def test_when_it_fails(project, reader):
    (refusal,) = reader.follow("docs/guide/6-when-it-fails.md#before-it-starts", code=2)
    assert "rl" in refusal.stderr and not project.run_dirs()
    reader.follow("docs/guide/6-when-it-fails.md#read-the-failure", code=1)
    reader.follow("docs/guide/6-when-it-fails.md#mend-it-and-go-on")
    assert steps(project) == [*range(1, 121), *range(101, 201)]
    mended = project.status()["progress"]
    assert mended["val_loss"] == 1.17  # as the first page shows it
    (debugged,) = reader.follow("docs/guide/6-when-it-fails.md#use-a-debugger")
    assert "step 5/5" in debugged.stdout and len(project.run_dirs()) == 1

    reader.hold()
    reader.before = {"containerrun stacks": lambda: [project.wait_for_log("step 1/", rank) for rank in (0, 1)]}
    _, stacks, _ = reader.follow("docs/guide/6-when-it-fails.md#find-a-hang")
    assert "at train.py:" in stacks.stdout
    reader.release()

    _, differences = reader.follow("docs/guide/6-when-it-fails.md#explain-a-different-result")
    assert "seed" in differences.stdout and project.status("fit:rerun")["progress"] != mended
