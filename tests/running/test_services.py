"""Services, and evaluation at each checkpoint."""

import pytest
from support import wait_until
from support.ranks import AWAIT

from containerrun.logs.results import results_in

SERVER = {"name": "server", "service": True, "ready": "test -e up$CR_ATTEMPT"}


def said(project, kind="warning"):
    return "\n".join(event["message"] for event in project.events(kind))


def test_a_service_is_ready_first_is_restarted_by_a_retry_and_is_stopped_last(project):
    serve = """trap 'test -e trained && touch stopped; exit' TERM; echo ${stages.server.port} >port
        touch up$CR_ATTEMPT; await used$CR_ATTEMPT; [ $CR_ATTEMPT = 2 ] || exit 0; while sleep 0.1; do :; done"""
    train = """test -e up$CR_ATTEMPT; [ ${stages.server.host}:${stages.server.port} = 127.0.0.1:$(cat port) ]
        touch used$CR_ATTEMPT; [ $CR_ATTEMPT = 2 ] || sleep infinity; touch trained"""
    stages = [SERVER | {"shell": serve}, {"name": "train", "shell": train}]
    project.add_run("job", prelude=AWAIT, retries=1, retry_delay=0, stages=stages)
    assert "service server exited with code 0 while later stages needed it; retrying" in project.ok("up", "job").stderr
    assert project.output("stopped").exists()
    project.assert_nothing_left()


@pytest.mark.long
def test_down_stops_a_service_last_and_a_result_of_an_overwritten_checkpoint_is_left_out(project):
    serve = "trap 'test -e left && touch last' TERM; touch up1; sleep infinity & wait"
    train = """trap 'sleep 0.5; touch left; exit' TERM; save() { echo "step $1/3 loss 1.0"; echo $1 >model.bin; }
        save 1; await began; save 2; sleep infinity & wait"""
    evaluate = """touch began; until [ $(grep -c '"checkpoint", ' ${run_dir}/events.jsonl) -gt 1 ]; do sleep 0.05; done
        echo accuracy 0.$(cat ${checkpoint})"""
    score = {"name": "score", "on_checkpoint": True, "shell": evaluate}
    stages = [SERVER | {"shell": serve}, {"name": "train", "shell": train}, score]
    project.add_run("job", prelude=AWAIT, checkpoint_glob="model.bin", stages=stages)
    project.ok("up", "job", "-d")
    [measured] = wait_until(lambda: project.events("evaluated"))
    assert measured["metrics"] == {"accuracy": 0.2}
    assert "the trainer has saved over it meanwhile" in said(project)
    project.ok("down", "job")
    assert project.output("last").exists()
    assert "accuracy 0.2" in project.ok("status").stdout
    project.assert_nothing_left()


@pytest.mark.parametrize(
    ("ready", "timeout", "message"),
    [("echo refused; false", 1, "not ready within its timeout of 1s"), ("no-curl", 600, "cannot be tested")],
)
def test_a_service_that_is_never_ready_fails_the_run_with_its_log(project, ready, timeout, message):
    server = SERVER | {"shell": "touch up; echo loading weights; sleep infinity", "timeout": timeout}
    stages = [server | {"ready": f"await up; {ready}"}, {"name": "train", "command": "touch trained"}]
    project.add_run("job", prelude=AWAIT, stages=stages)
    printed = project.run("up", "job").expect(1).stderr
    assert message in printed
    assert "loading weights" in printed
    assert not project.output("trained").exists()
    project.assert_nothing_left()


def test_what_cannot_be_placed_is_refused_with_the_key(project):
    stages = [
        {"name": "early", "command": "echo ${stages.a.host}", "ready": "true"},
        {"name": "a", "service": True, "gpus": 1},
        {"name": "b", "service": True, "gpus": 1},
        {"name": "train", "launcher": "per-rank"},
        {"name": "c", "service": True, "own_node": True},
    ]
    project.add_run("job", gpus=2, command="true", stages=stages)
    printed = project.run("up", "job").expect(2).stderr
    assert "stages.train.gpus: the run has 2 GPUs, and a and b beside this stage would take 2" in printed
    for key in ("early.command", "early.ready", "c.service", "c.own_node"):
        assert f"stages.{key}: " in printed
    assert not project.run_dirs()


@pytest.mark.cluster
def test_checkpoints_are_evaluated_as_training_goes_on(project):
    train = """save() { echo "step $1/5 loss 1.0"; echo $1 >ckpt_$1.bin; }
        seen() { until grep -q "ckpt_$1" ${run_dir}/events.jsonl; do sleep 0.05; done; }
        save 1; await began1; save 2; await began2; save 3; seen 3; save 4; seen 4; rm ckpt_3.bin; save 5"""
    evaluate = """step=$(cat ${checkpoint}); touch began$step; [ $step != 1 ] || exit 9
        until grep -q '"stage_ended", "stage": "train"' ${run_dir}/events.jsonl; do sleep 0.05; done
        echo "accuracy 0.${checkpoint_step} f1=0.25\""""
    stages = [{"name": "train", "shell": train}, {"name": "score", "on_checkpoint": True, "shell": evaluate}]
    project.add_run("job", prelude=AWAIT, checkpoint_glob="ckpt_*.bin", objective="max accuracy", stages=stages)
    project.ok("up", "job")
    measured = [(event["step"], event["metrics"]) for event in project.events("evaluated")]
    assert measured == [(2, {"accuracy": 0.2, "f1": 0.25}), (5, {"accuracy": 0.5, "f1": 0.25})]
    assert "ckpt_1.bin: rank 0 of stage score exited with code 9" in said(project)
    assert "ckpt_3.bin: the trainer has removed it" in said(project)
    assert "ckpt_4.bin: it is behind" in said(project, "note")
    assert project.status()["stage"] == "train"
    project.assert_nothing_left()


@pytest.mark.parametrize(
    ("line", "found"),
    [
        ('{"eval_loss": 1.5, "exact_match": 0.25, "step": 40}', {"val_loss": 1.5, "exact_match": 0.25}),
        ("step 10 val accuracy 0.9 reward 3", {"val_accuracy": 0.9, "reward": 3}),
        ("pass@1: 41.5%, loss=2", {"pass@1": 41.5, "val_loss": 2}),
        ("Loaded 12 shards of /a/ckpt_2.5 in 1.5 s with torch 2.1.0 at 10:30", {}),
    ],
)
def test_an_evaluation_s_figures_are_read(line, found):
    assert results_in(line.encode()) == found
