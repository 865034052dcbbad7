"""`up --after` and `continue`: one run from another's checkpoint."""

import pytest
from support import wait_until
from support.ranks import WORKSPACE

UNTIL_GO = f"until [ -e {WORKSPACE}/go ]; do sleep 0.1; done"
SAVING = {"checkpoint_glob": "${run_dir}/step_*.txt", "keep": 1}


@pytest.mark.long
def test_a_run_waits_for_another_and_gets_its_checkpoint(project):
    save = 'echo "weights $CR_RUN_ID" >"$CR_RUN_DIR/step_7.txt"'
    project.add_run("train", shell=f'{UNTIL_GO}; [ "$CR_TAG" != bad ]; {save}', **SAVING)
    project.add_run("eval", shell='cat "${after.checkpoint}"')
    assert "Add --after RUN" in project.run("up", "eval").expect(2).stderr
    project.ok("up", "train", "-d")
    project.ok("up", "train:bad", "-d")
    project.ok("up", "eval", "-d", "--after", "train")
    project.ok("up", "eval:bad", "-d", "--after", "train:bad")
    train = project.run_dir("train")
    assert project.status("eval")["reason"] == f"waits for train/{train.name} to succeed"
    assert "circle: train -> eval -> train" in project.run("up", "train", "--after", "eval").expect(2).stderr

    project.write("go")
    project.ok("wait", "eval")
    assert f"weights {train.name}" in project.log(0, run_dir=project.run_dir("eval"))
    project.run("wait", "eval:bad").expect(130)
    assert "did not succeed (failed)" in project.status("eval:bad")["reason"]
    assert "--resume" in project.run("up", "eval", "--after", "train:bad").expect(2).stderr
    wait_until(lambda: not project.processes(), "the waiter to end")


def test_continue_takes_the_best_runs_checkpoint_code_and_settings(project):
    project.write(
        "train.sh",
        'echo "old code, x $1, from ${3:+$(cat "$3")}"; echo "accuracy 0.$1"; echo "x=$1" >"$CR_RUN_DIR/step_$2.txt"',
    )
    keys = {"params": {"x": 1, "steps": 5}, "resume_args": "${checkpoint}", "objective": "max accuracy"}
    project.add_run("job", command="sh train.sh ${x} ${steps}", **keys, **SAVING)
    project.ok("up", "job:t1", "--set", "x=8")
    project.ok("up", "job:t2", "--set", "x=3")
    project.write("train.sh", "exit 1")
    assert "old code, x 8, from x=8" in project.ok("continue", "job:t*", "--set", "steps=9").stdout
    assert project.status("job:continued")["checkpoint"].endswith("/step_9.txt")
    project.run("up", "job:none").expect(1)
    assert "has no checkpoint" in project.run("continue", "job:none").expect(2).stderr
