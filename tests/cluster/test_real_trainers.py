"""Hugging Face and Lightning, with the real libraries, tiny and on the CPU. Most runs have no `trainer` key."""

import re

import pytest
from support.paths import SYSTEM_PATH

from containerrun.logs.reports import Reports
from containerrun.record.layout import RunDir

pytestmark = pytest.mark.on("login")

HF = (
    "python with_parser.py --use_cpu --max_steps 20 --save_steps 5 --logging_steps 1 --eval_strategy steps "
    "--eval_steps 5 --learning_rate 0.01 --lr_scheduler_type constant"
)
CLI = "python with_cli.py fit --trainer.max_epochs 4"
UNVERSIONED = " --trainer.default_root_dir ${run_dir} --trainer.logger false"
_UNDISTURBED = {}


@pytest.fixture
def add(project, bed):
    def add_run(library, command, **keys):
        project.copy_standin(library)
        env = {"PATH": f"{bed.torch}/bin:{SYSTEM_PATH}", "OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1"}
        keys = {"gpus": 0} | keys
        project.add_run("job", command=command, env=env, grace="1s", retries=1, retry_delay=0, **keys)

    return add_run


def fault(text):
    return "--set", f"env.FAULT={text}"


def weights(project, world_size):
    size, digest = re.findall(r"done: world size (\d+), weights (\w+)", project.log())[-1]
    assert int(size) == world_size
    return digest


def assert_finished(project, steps, attempts):
    status = project.status()
    progress = status["progress"]
    assert (status["state"], status["attempt"]) == ("succeeded", attempts)
    assert (progress["step"], progress["total"]) == (steps, steps)
    assert 0 < progress["loss"] < 2 and 0 < progress["val_loss"] < 2


def resumed_steps(project):
    return [event.get("checkpoint_step") for event in project.events("stage_started") if event.get("checkpoint")]


def first_step(project, attempt):
    run = RunDir(project.run_dir())
    return Reports(run.reports(attempt, run.plan.stages[0].name, 0), "progress").read()[0]["step"]


def undisturbed(project, trainer):
    """The weights of 20 steps on two ranks. A launcher or a style of script does not change them."""
    if trainer not in _UNDISTURBED:
        project.ok("up", "job")
        assert_finished(project, 20, attempts=1)
        _UNDISTURBED[trainer] = weights(project, 2)
    return _UNDISTURBED[trainer]


@pytest.mark.parametrize(
    ("trainer", "command", "keys", "what"),
    [
        ("hf", HF, {"launcher": "torchrun", "ranks_per_node": 2}, "kill:13"),
        ("hf", HF, {"ranks_per_node": 2, "trainer": "hf"}, "save:15"),
        ("lightning", CLI, {"launcher": "torchrun", "ranks_per_node": 2}, "kill:13"),
        ("lightning", CLI + UNVERSIONED, {"ranks_per_node": 2, "trainer": "lightning"}, "save:15"),
        ("lightning", "python plain.py --devices 2", {"launcher": "per-node"}, "kill:13"),
        ("lightning", "python plain.py", {"nodes": 2, "ranks_per_node": 1, "slurm": {}}, "kill:13"),
    ],
    ids=["hf-rank", "hf-save", "lightning-rank", "lightning-save", "lightning-own-ranks", "lightning-slurm"],
)
def test_a_kill_ends_with_an_undisturbed_runs_weights(project, add, trainer, command, keys, what):
    add(trainer, command, **keys)
    expected = undisturbed(project, trainer)
    project.ok("up", "job", *fault(what))
    assert_finished(project, 20, attempts=2)
    assert resumed_steps(project) == [10]
    assert weights(project, 2) == expected
    project.assert_nothing_left()


@pytest.mark.parametrize(("words", "ranks"), [("", 2), ("--devices 2", 1)], ids=["ours", "its-own"])
def test_lightning_has_two_ranks_in_one_slurm_task(project, add, words, ranks):
    add("lightning", f"python plain.py {words}", ranks_per_node=ranks, slurm={})
    project.ok("up", "job")
    assert_finished(project, 20, attempts=1)
    weights(project, 2)


@pytest.mark.parametrize(
    ("trainer", "command", "steps", "longer"),
    [("hf", HF, 20, ["--max_steps", 40]), ("lightning", CLI, 40, ["--trainer.max_epochs", 8])],
    ids=["hf", "lightning"],
)
def test_a_masked_batch_is_promoted_and_extended_but_nan_weights_fail(project, add, trainer, command, steps, longer):
    add(trainer, command)
    project.ok("up", "job", *fault(f"masked:{steps}"))
    good = project.status()
    assert good["promoted"]

    project.run("up", "job", *fault(f"nan:{steps - 1}")).expect(1)
    dead = project.status()
    assert (dead["failure"]["kind"], dead["promoted"]) == ("nan", False)

    project.ok("up", "job", "--from-checkpoint", good["checkpoint"], "--", *longer)
    assert_finished(project, 2 * steps, attempts=1)
    assert first_step(project, 1) == steps + 1
    weights(project, 1)


def test_hf_resumes_a_script_that_takes_no_arguments(project, bed, add):
    container = {"runtime": "docker", "image": bed.image("python"), "mounts": [f"{bed.torch}:{bed.torch}:ro"]}
    add("hf", "python in_code.py", hosts=["node1"], **container)
    project.write("results/checkpoint-500/trainer_state.json", '{"global_step": 500}')  # another run's
    project.ok("up", "job", *fault("kill:13"))
    assert resumed_steps(project) == [10]
    assert project.status()["checkpoint"] == f"{project.run_dir()}/code/results/checkpoint-20"
    assert (first_step(project, 2), "containerrun" in project.log()) == (11, False)
    assert "containerrun" not in (project.run_dir() / "code/results/checkpoint-20/trainer_state.json").read_text()


def test_lightning_with_hydra_goes_on_after_sigterm(project, add):
    add("lightning", "python with_hydra.py +epochs=4")
    project.ok("up", "job", *fault("term:23"))
    assert_finished(project, 40, attempts=2)
    assert resumed_steps(project) == [20]
    best = next(project.run_dir().glob("code/kept/epoch=03-val_loss=*.ckpt"))
    assert b"containerrun_hooks" not in best.read_bytes()
    project.ok("up", "job", "--from-checkpoint", best, "--", "++epochs=5")
    assert_finished(project, 50, attempts=1)


def test_a_script_that_ignores_the_flag_fails(project, add):
    add("hf", HF, trainer="hf", resume_args="--resume_from_checkpoint ${checkpoint}")
    project.run("up", "job", *fault("kill:13"), "--set", "env.IGNORE_CHECKPOINT=yes").expect(1)
    assert project.status()["failure"]["cause"] == "not-resumed"
