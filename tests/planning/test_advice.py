"""Commands as people paste them, and what `plan` says of them."""

import pytest


def warnings(project, **keys):
    project.add_run("job", **keys)
    return "\n".join(project.ok("plan", "job", "--json").json()["warnings"])


GLOB = {"checkpoint_glob": "${run_dir}/*.pt"}


@pytest.mark.parametrize(
    ("keys", "why"),
    [
        ({"command": "true", "resume_args": "${checkpoint}"}, "no checkpoints are known"),
        ({"command": "true", **GLOB}, "not told of a checkpoint"),
        ({"shell": "true", "resume_args": "${checkpoint}", **GLOB}, 'Add "$@"'),
        ({"command": "true ${checkpoint or 'none'}", **GLOB}, None),
    ],
)
def test_plan_warns_when_a_retry_would_start_from_step_0(project, keys, why):
    said = warnings(project, retries=1, **keys)
    assert "a retry would start from step 0" in said and why in said if why else said == ""


def test_launcher_args_survive_a_launcher_that_is_a_placeholder(project):
    project.write("train.py")
    stages = [{"name": "train", "launcher": "${how}", "command": "train.py"}]
    project.add_run("job", stages=stages, launcher_args="--tee 3", params={"how": "torchrun"})
    assert "--tee" in project.ok("plan", "job", "--json").json()["stages"][0]["launcher_commands"][0]
    project.ok("plan", "job", "--set", "how=once")


def test_plan_names_the_likely_trainer_and_shows_what_one_assumes(project):
    project.write(
        "train.py", "from transformers import Trainer, TrainingArguments, HfArgumentParser\nTrainer().train()\n"
    )
    assert warnings(project, command="python3 train.py --output_dir ${run_dir}", retries=1) == ""
    assert "assumed: this looks like hf" in project.ok("plan", "job").stdout
    shown = project.ok("plan", "job", "--set", "trainer=hf", "--set", "env.WANDB_RESUME=must").stdout
    assert "assumed: checkpoints in ${run_dir}" in shown and "assumed: WANDB_RUN_ID=" in shown
    assert "assumed: WANDB_RESUME" not in shown
