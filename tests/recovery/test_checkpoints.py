"""Which checkpoint an attempt gets, and when it has got further."""

import os

import pytest
from support.ranks import HOLD, RESUMES, starts

from containerrun.checkpoints.rules import MOST_BLIND_RESETS


@pytest.mark.parametrize(("line", "attempts"), [("step 50/100 | loss 2.0", 2), ("", MOST_BLIND_RESETS + 1)])
def test_rewriting_one_file_is_not_retried_for_ever(project, line, attempts):
    shell = f'echo "{line}"; echo $CR_ATTEMPT >"$CR_RUN_DIR/ckpt_last"; exit 3'
    project.add_run("job", shell=shell, retries=1, **RESUMES)
    project.run("up", "job").expect(1)
    assert project.status()["attempt"] == attempts


@pytest.mark.parametrize("name", ["last-v1", "epoch=0$n-val_loss=0.$((9 - n))", "${n}00_bf16"])
def test_headway_resets_the_retries_whatever_the_digits_in_a_name(project, name):
    shell = f'n=$CR_ATTEMPT; echo "step ${{n}}00/400 | loss 1.0"; echo $n >"$CR_RUN_DIR/ckpt_{name}.pt"; [ $n = 4 ]'
    project.add_run("job", shell=f'echo "from $CR_CHECKPOINT_STEP"; {shell}', retries=1, **RESUMES)
    project.ok("up", "job")
    assert "bf16" not in name or ("from 100\n" in project.log() and "from 300\n" in project.log())


SAVES_FIVE = """
[ ! -e away ] || { cat away; exit 1; }
[ $# = 0 ] || exit 0
for n in 1 2 3 4 5; do echo "step $n/9 | loss 2.0"; echo $n >"$CR_RUN_DIR/ckpt_$n"; done
cp message away; exit 1
"""


@pytest.mark.long
def test_falling_back_goes_two_back_and_is_then_undone(project):
    project.write("message", "something else is wrong\n")
    project.add_run("job", shell=SAVES_FIVE, retries=6, **RESUMES)
    said = project.run("up", "job").expect(1).stderr
    assert starts(project) == ["", "ckpt_5", "ckpt_4", "ckpt_3", "ckpt_5", "ckpt_5", "ckpt_5"]
    assert "falling back to" in said and "the checkpoint was not the cause" in said
    assert project.status()["checkpoint"].endswith("ckpt_5")
    (project.run_dir() / "code/away").unlink()
    project.ok("up", "job", "--resume")
    assert starts(project)[-1] == "ckpt_5" and project.status()["checkpoint"].endswith("ckpt_5")


def test_status_names_the_checkpoint_that_the_next_attempt_would_take(project):
    project.write("message", "something else is wrong\n")
    project.add_run("job", shell=SAVES_FIVE, retries=1, **RESUMES)
    project.run("up", "job").expect(1)
    assert project.status()["checkpoint"].endswith("ckpt_4")
    (project.run_dirs()[0] / "ckpt_4").unlink()
    os.utime(project.run_dirs()[0] / "ckpt_1")
    assert project.status()["checkpoint"].endswith("ckpt_3")
    project.run("up", "job", "--resume").expect(1)
    assert starts(project)[2] == "ckpt_3"


@pytest.mark.parametrize("message", ["No space left on device", "OSError: [Errno 116] Stale file handle: /data/x.bin"])
def test_a_known_cause_costs_no_checkpoint(project, message):
    project.write("message", message + "\n")
    project.add_run("job", shell=SAVES_FIVE, retries=2, **RESUMES)
    project.run("up", "job").expect(1)
    assert starts(project) == ["", "ckpt_5", "ckpt_5"]


SHARED = """
mkdir -p out; [ $# = 0 ] || { echo "loaded $(cat "$1")"; exit 0; }
touch "began_$CR_TAG"; until [ -e "began_$CR_PEER" ]; do sleep 0.02; done
echo "$CR_TAG" >"out/ckpt_$CR_FILE"; touch "saved_$CR_TAG"; until [ -e "saved_$CR_PEER" ]; do sleep 0.02; done; exit 1
"""


def up_in_shared_folder(project, tag, file, peer):
    return project.start("up", f"job:{tag}", "--set", f"file={file}", "--set", f"peer={peer}", "--overwrite")


@pytest.fixture
def shared(project):
    keys = RESUMES | {"checkpoint_glob": "out/ckpt_*", "snapshot": False}
    project.add_run("job", shell=SHARED, params={"file": "", "peer": ""}, **keys)
    return project


def test_a_resume_takes_nothing_that_a_later_run_wrote(shared):
    for tag, file in [("a", "100"), ("b", "300"), ("c", "300")]:
        up_in_shared_folder(shared, tag, file, tag).wait().expect(1)
    assert "loaded a" in shared.ok("up", "job:a", "--resume").stdout
    assert "has been written again" in shared.run("up", "job:b", "--resume").expect(2).stderr


def test_a_resume_cannot_tell_between_two_runs_that_wrote_at_once(shared):
    for up in [up_in_shared_folder(shared, *words) for words in [("a", "100", "b"), ("b", "300", "a")]]:
        up.wait().expect(1)
    said = shared.run("up", "job:a", "--resume").expect(2).stderr
    assert "cannot tell whose" in said and "job:b" in said


def test_a_folder_is_whole_only_with_what_it_requires(project):
    shell = (
        'cd "$CR_RUN_DIR"; [ $# = 0 ] || exit 0; mkdir ckpt_1 ckpt_2; echo >ckpt_1/state; echo >ckpt_2/model; exit 1'
    )
    project.add_run("job", shell=shell, retries=1, checkpoint_requires=["state"], **RESUMES)
    project.ok("up", "job")
    assert starts(project) == ["", "ckpt_1"]


@pytest.mark.parametrize(
    "keys",
    [
        {"command": "sh train.sh ${from}", "params": {"from": "${start}", "start": "${checkpoint}"}},
        {"command": "sh train.sh ${'' if not checkpoint else checkpoint}"},
        {"shell": 'sh train.sh "$CR_FROM"', "params": {"from": "${checkpoint}"}},
        {"command": "sh train.sh"},
        {"command": "sh outer.sh"},
    ],
    ids=["param", "expression", "a param's variable", "variable", "variable, out of sight"],
)
def test_a_checkpoint_reaches_the_trainer_however_it_is_asked_for(project, keys):
    project.write("outer.sh", "sh train.sh")
    variable = "$CR_CHECKPOINT" if "params" not in keys and "$" not in keys["command"] else "$1"
    project.write("train.sh", f'echo "from {variable}"; echo >"$CR_RUN_DIR/ckpt_7"; [ "$CR_ATTEMPT" = 2 ]')
    project.add_run("job", retries=1, retry_delay=0, checkpoint_glob="${run_dir}/ckpt_*", **keys)
    project.ok("up", "job")
    assert project.log().splitlines() == ["from ", f"from {project.run_dirs()[0]}/ckpt_7"]


def test_a_later_stage_gets_an_earlier_ones_checkpoint(project):
    saves = '[ -e nothing ] || for n in 9 10; do echo "step $n" >"$CR_RUN_DIR/ckpt_$n"; done'
    stages = [
        {"name": "pre-train", "shell": saves, "checkpoint_glob": "${run_dir}/ckpt_*"},
        {"name": "test", "command": "cat ${model}"},
    ]
    project.add_run("job", stages=stages, params={"model": "${stages.pre-train.checkpoint}"})
    assert "cat ${stages.pre-train.checkpoint}" in project.ok("plan", "job").stdout
    project.ok("up", "job")
    assert project.log(stage="test") == "step 10\n"
    project.write("nothing")
    project.run("up", "job").expect(1)
    assert project.status()["failure"].items() >= {"kind": "start", "stage": "test"}.items()
    project.add_run("wrong", stages=stages[::-1], params={"model": "${stages.pre-train.checkpoint}"})
    assert "known only after stage pre-train" in project.run("plan", "wrong").expect(2).stderr


@pytest.mark.long
def test_nodes_started_by_hand_resume_together_or_not_at_all(project):
    shell = '[ $# = 0 ] || exit 0; mkdir -p "$CR_OUT"; [ $RANK = 1 ] || echo >"$CR_OUT/ckpt_1"; touch "$CR_NAME$RANK"'
    shell += '; until [ -e "${CR_NAME}0" ] && [ -e "${CR_NAME}1" ]; do sleep 0.02; done; exit 1'
    keys = RESUMES | {
        "shell": shell.replace(
            "mkdir", 'touch "up$CR_NAME$RANK"; until [ -e "up${CR_NAME}1" ]; do sleep 0.02; done; mkdir'
        )
    }
    keys |= {"nodes": 2, "master_addr": "127.0.0.1", "checkpoint_glob": "${out}/ckpt_*", "snapshot": False}
    for name, out, code in [("apart", "${run_dir}", 2), ("common", "out", 0)]:
        project.add_run(name, params={"out": out}, **keys)
        for share in [project.start("up", name, "--node-rank", node) for node in (0, 1)]:
            share.wait().expect(1)
        for node in (0, 1):
            project.run("up", name, "--node-rank", node, "--resume").expect(code)


@pytest.mark.on("login")
def test_two_stars_and_wholeness_hold_on_a_host_that_shares_nothing(project, bed):
    shell = """
    [ $# = 0 ] || exit 0
    mkdir -p "$CR_RUN_DIR/a/b" "$CR_RUN_DIR/.hidden"; cd "$CR_RUN_DIR"
    echo >ckpt_1; echo >a/b/ckpt_2; printf 'PK\\3\\4torn' >a/b/ckpt_3; echo >.hidden/ckpt_4; exit 1
    """
    project.add_run(
        "job", hosts=["node1"], shell=shell, retries=1, **RESUMES | {"checkpoint_glob": "${run_dir}/**/ckpt_*"}
    )
    bed.make_private("node1", project.dir)
    project.ok("up", "job")
    assert starts(project) == ["", "ckpt_2"]


def test_a_log_that_counts_within_an_epoch_still_shows_headway(project):
    shell = (
        'n=$CR_ATTEMPT; echo "Epoch [$n/4], Step [600/600], Loss: 0.2"; echo $n >"$CR_RUN_DIR/ckpt_last"; [ $n = 4 ]'
    )
    project.add_run("job", shell=shell, retries=1, **RESUMES)
    project.ok("up", "job")


def test_a_folder_outside_the_run_stays_its_own_when_a_file_is_added(project):
    shell = "[ $# = 0 ] || exit 0; for n in 1 2; do mkdir -p out/ckpt_$n; echo >out/ckpt_$n/model; done; exit 1"
    project.add_run("job", shell=shell, shared=["out"], **RESUMES | {"checkpoint_glob": "out/ckpt_*"})
    project.run("up", "job").expect(1)
    project.write("out/ckpt_2/eval.json")
    project.ok("up", "job", "--resume")
    assert starts(project) == ["", "ckpt_2"]


def test_a_stages_checkpoint_that_a_later_stage_overwrote_is_not_passed_on(project):
    saves = {"checkpoint_glob": "${run_dir}/last.pt", "shell": 'sleep 0.02; echo "$0" >"$CR_RUN_DIR/last.pt"'}
    reads = {"name": "test", "command": "cat ${stages.pre.checkpoint}"}
    project.add_run("job", stages=[{"name": "pre", **saves}, {"name": "tune", **saves}, reads])
    assert "stage tune has written over" in project.run("up", "job").expect(1).stderr


def test_status_names_a_checkpoint_that_was_saved_with_no_driver(project):
    project.add_run("job", shell=f'{HOLD}; echo >"$CR_RUN_DIR/ckpt_3"; exit 1', **RESUMES)
    project.ok("up", "job", "-d")
    project.host.kill(project.driver_pid())
    project.write("go")
    assert project.wait_for_state("failed")["checkpoint"].endswith("ckpt_3")


def test_a_summary_of_wandbs_after_the_error_does_not_hide_it(project):
    lines = ["step 9 loss 2.0", "torch.OutOfMemoryError: CUDA out of memory.", "wandb:          train/loss 2.0"]
    project.add_run("job", shell="printf '%s\\n' " + " ".join(map(repr, lines)) + "; exit 1", retries=2, retry_delay=0)
    project.run("up", "job").expect(1)
    assert (project.status()["attempt"], project.status()["failure"]["cause"]) == (1, "gpu-memory")
