"""Each promise on the README's first screen, with the very runs.toml that it shows."""

import subprocess
import sys

import pytest
from support import wait_until
from support.manual import Reader, blocks
from support.paths import SYSTEM_PATH
from support.unattended import silent

_, CONFIG, COMMANDS = blocks("README.md#containerrun")

# It saves slowly, in place, and by a relative path. A file beside the project tells it how to behave.
TRAIN = """
import os, subprocess, sys, time
lr, asked = sys.argv[2], lambda name: os.path.exists(f"{ROOT}/{name}")
print("card", os.environ["CUDA_VISIBLE_DEVICES"])
while asked("hold"):
    time.sleep(0.05)
import model
print("step 1/1 loss 1.0 val_loss", model.LOSS / float(lr))
if asked("crash"):
    raise ValueError("a bad batch")
if asked("hang"):
    time.sleep(1000)
with open("model.pkl", "w") as file:
    if asked("slow"):
        subprocess.Popen(["sleep", "1000"], start_new_session=True)
    while asked("slow"):
        print(" " * 9999, file=file, flush=True)
        print("saving")
        time.sleep(0.1)
    file.write(f"{model.LOSS} {lr}")
"""

LIGHTNING = """
import os, time, lightning, tiny
class Model(tiny.Model):
    def training_step(self, batch):
        print("trained", self.global_step + 1, flush=True)
        time.sleep(1 if os.environ["CR_ATTEMPT"] == "1" else 0)
        return super().training_step(batch)
lightning.Trainer(max_epochs=6, limit_val_batches=0, enable_progress_bar=False).fit(Model())
"""


@pytest.fixture
def project(project):
    assert CONFIG.text.count("\n") == 5
    project.config(CONFIG.text)
    project.write("train.py", f"ROOT = '{project.root}'{TRAIN}")
    project.write("model.py", "LOSS = 1")
    return project


def model(project, run_dir=None):
    return project.output("model.pkl", run_dir).read_text().strip()


def test_runs_take_a_good_card_keep_their_models_and_outlive_edits_and_the_terminal(project, bed, card):
    bed.gpus().set(0, pid=42)
    card("node1", 1, "ecc")
    project.write("model.pkl", "mine")
    *_, ranking = [Reader(project).type(line).expect(0) for line in COMMANDS.text.splitlines()]
    assert "card 2" in project.log(run_dir=project.run_dirs()[0])
    assert ranking.stdout.index("gpt:sweep.2") < ranking.stdout.index("gpt:sweep.1")

    hold = project.write(project.root / "hold")
    terminal = project.terminal("up", "gpt")
    wait_until(lambda: len(project.run_dirs()) == 4 and "card" in project.log(), "the second run")
    project.write("model.py", "LOSS = 2")
    project.hang_up(terminal)
    hold.unlink()
    project.ok("wait", "gpt")
    assert sorted(model(project, run) for run in project.run_dirs()) == ["1 1e-3", "1 1e-4", "1 3e-4", "1 3e-4"]
    assert (project.dir / "model.pkl").read_text() == "mine"


def test_a_crash_a_hang_and_a_stop(project):
    knob = project.write(project.root / "crash")
    project.run("up", "gpt").expect(1)
    assert "ValueError: a bad batch" in project.ok("status").stdout

    knob = knob.rename(project.root / "hang")
    project.run("up", "gpt", env={"CONTAINERRUN_TEST_MINUTE": "0.1"}).expect(1)
    assert project.status()["failure"]["kind"] == "stall"
    assert not any(gpu["holder"] for gpu in project.run("gpus", "--json").json()["gpus"])

    knob = knob.rename(project.root / "slow")
    project.ok("up", "gpt", "-d")
    project.wait_for_log("saving")
    down = project.start("down")
    wait_until(lambda: "stopping" in down.stderr, "the stop to begin")
    so_far = project.log().count("saving")
    wait_until(lambda: project.log().count("saving") > so_far + 30, "the save to go on")
    knob.unlink()
    down.wait().expect(0)
    assert model(project) == "1 3e-4"
    project.assert_nothing_left()


def test_cron_trains_for_a_change_and_keeps_the_good_model(project):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", project.dir / ".venv"], check=True)
    project.env["PATH"] = SYSTEM_PATH
    for _ in range(2):
        silent(project.run("up", "gpt", "--cron"))
    (good,) = project.run_dirs()

    project.write("model.py", "LOSS = 2")
    assert "promoted:      no" in project.ok("up", "gpt", "--cron").stderr
    assert (model(project), (project.dir / "log_gpt_runs/promoted").resolve()) == ("2 3e-4", good)


def test_lightning_loses_no_step_to_a_stop(project, bed):
    project.copy_standin("lightning")
    project.write("train.py", LIGHTNING)
    project.script(project.bin / "python", f'OMP_NUM_THREADS=1 exec {bed.torch}/bin/python "$@"')
    project.ok("up", "gpt", "-d")
    project.wait_for_log("trained 2")
    project.ok("down")
    project.ok("up", "gpt", "--resume")
    steps = [int(line.split()[1]) for line in project.log().splitlines() if line.startswith("trained")]
    assert steps == list(range(1, 61))
