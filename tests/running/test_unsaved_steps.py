"""A trainer that cannot be asked to save: what a stop loses, and `down --after-checkpoint`."""

import pytest
from support import wait_until

from containerrun.driver.checks.time_limit import lead_seconds
from containerrun.record.events import CheckpointSaved
from containerrun.status.unsaved import step_of

# It takes as many steps as the file `allowed` says, and saves every tenth.
TRAINER = """
step=$(cat "$CR_CHECKPOINT" 2>/dev/null || echo 0)
while sleep 0.02; do
    [ "$step" -lt "$(cat "$CR_RUN_DIR/allowed" 2>/dev/null || echo 3)" ] || continue
    echo "step $((step += 1))/1000 | loss 1.0"
    [ $((step % 10)) != 0 ] || echo "$step" >"$CR_RUN_DIR/step_$step.ckpt"
done
"""


@pytest.mark.long
def test_a_stop_says_what_it_loses_or_waits_for_the_next_checkpoint(project):
    project.script("train.sh", TRAINER)
    project.add_run("job", command="./train.sh", checkpoint_glob="${run_dir}/step_*.ckpt", resumes_itself=True)
    project.ok("up", "job", "-d")
    allowed = project.run_dirs()[-1] / "allowed"
    project.write(allowed, "10")
    wait_until(lambda: project.events("checkpoint"))
    project.write(allowed, "14")
    wait_until(lambda: project.status()["unsaved_steps"] == 4)
    assert "4 steps since the checkpoint" in project.ok("status").stdout
    assert "It lost 4 steps since the checkpoint." in project.ok("down").stderr

    project.ok("up", "job", "--resume", "-d")
    down = project.start("down", "--after-checkpoint")
    wait_until(lambda: "stops after its next checkpoint" in str(project.events("note")))
    assert project.status()["state"] == "running"
    project.write(allowed, "20")
    assert "lost" not in down.wait().expect(0).stderr
    status = project.status()
    assert (status["state"], status["progress"]["step"], status["unsaved_steps"]) == ("stopped", 20, 0)
    project.run("down", "--after-checkpoint", "--now").expect(2)


@pytest.mark.parametrize(
    ("step", "certain", "log_step", "expected"),
    [(40, True, None, 40), (40, False, 42, 40), (3, False, 300, None), (2048, False, 40, None), (None, False, 4, None)],
)
def test_a_number_in_a_name_is_a_step_only_if_the_log_agrees(step, certain, log_step, expected):
    assert step_of(CheckpointSaved("job", "path", step, 0, True, certain, log_step), 1.0) == expected


@pytest.mark.parametrize(
    ("step", "pause", "save", "whole", "expected"),
    [(5, 5, 100, 14400, 213), (1, 300, 10, 14400, 323), (1, 0, None, 14400, 155), (1, 0, 100, 60, 48)],
)
def test_the_lead_before_a_time_limit(step, pause, save, whole, expected):
    assert lead_seconds(step, pause, save, whole) == expected


def test_epochs_that_pass_between_two_looks_give_no_count(project):
    lines = [f"epoch {epoch} step {step} loss 2.5\n" for epoch in (1, 2, 3) for step in (5, 10)]
    project.write("lines.txt", "".join(lines))
    project.add_run("job", shell="cat lines.txt; exit 1")
    project.run("up", "job").expect(1)
    status = project.status()
    assert (status["progress"]["step"], status["unsaved_steps"]) == (10, None)
