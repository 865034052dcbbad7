"""Which success is promoted with no promote_if, what counts as an early end, and what `keep` spares."""

import shutil

import pytest
from support.unattended import silent

from containerrun.config.objective import Objective
from containerrun.plan.promote_if import default_objection, initial_score

# Its arguments are its last step, its validation loss and its exit code.
TRAINS = 'echo "step $1/100 loss 1 val_loss $2"; [ "$2" = none ] || echo "$2" > model.pt; exit "${3:-0}"'


@pytest.mark.parametrize(
    ("own", "theirs", "warm", "early", "why"),
    [
        ({"val_loss": 2.2}, {"val_loss": 2.0}, False, "", None),
        ({"val_loss": 2.21}, {"val_loss": 2.0}, False, "", "over a tenth"),
        ({"val_loss": -1.9}, {"val_loss": -2.0}, False, "", None),
        ({"val_loss": -1.7}, {"val_loss": -2.0}, False, "", "over a tenth"),
        ({"val_loss": 3.0, "initial_val_loss": 3.1}, {"val_loss": 2.0}, True, "", None),
        ({"val_loss": 3.0, "initial_val_loss": 9.0}, {"val_loss": 2.0}, False, "", "over a tenth"),
        ({"val_loss": 3.0, "initial_val_loss": 3.0}, {"val_loss": 2.0}, True, "", "over a tenth"),
        ({"val_loss": 2.0}, {"val_loss": 2.0}, False, "early", None),
        ({"val_loss": 2.01}, {"val_loss": 2.0}, False, "early", "ended early"),
        ({"loss": 1.0}, {"val_loss": 2.0}, False, "early", "ended early"),
        ({"loss": 1.0}, {"val_loss": 2.0}, False, "", None),
        ({"loss": 1.0}, None, False, "early", None),
        ({"loss": None}, None, False, "", "NaN"),
    ],
)
def test_the_default_rule(own, theirs, warm, early, why):
    before = (warm and initial_score([own], Objective())) or (theirs and theirs["val_loss"])
    found = default_objection([own], Objective(), own.get("val_loss"), before, ended_early=early * bool(theirs))
    assert why in found if why else found is None


@pytest.mark.long
def test_only_a_total_that_is_certain_shows_an_early_end(project):
    bar = "\r{}{}%|#| {}/100 [00:01<00:09, 1it/s, loss=2]"
    logs = {
        "".join(f"step {n}/100 loss 2\n" for n in (1, 2, 3)): True,
        "".join(f"epoch {n // 10} step {n}/100 loss 2\n" for n in range(30)): True,
        "".join(bar.format("", n, n) for n in range(30)): True,
        "".join(bar.format("Epoch 0: ", n, n) for n in range(30)): False,
        "".join(bar.format("", n % 100, n % 100) for n in range(230)): False,
        "step 0/100 loss 3\nstep 50/100 loss 2\n": False,
    }
    project.add_run("job", shell='cat "$1"')
    for log, expected in logs.items():
        said = project.ok("up", "job", "--", project.write("log", log)).stderr
        assert ("ended early:" in said) == expected, log
        if expected:
            assert project.status()["ended_early"]


def test_a_newcomers_models_are_judged_and_spared(project):
    project.write("pretrained.pt", "not the run's own")
    project.add_run("job", shell=TRAINS, keep=1)
    link = project.dir / "log_job_runs/promoted"

    def night(*words, code=0):
        before = set(project.run_dirs())
        result = project.run("up", "job", "--cron", *words).expect(code)
        return result, (set(project.run_dirs()) - before).pop()

    result, best = night("--", "100", "2.0")
    silent(result)
    assert "over a tenth worse" in night("--", "100", "7.5")[0].stderr
    assert "it wrote no checkpoint" in night("--", "100", "none")[0].stderr
    assert link.resolve() == best
    _, worse = night("--set", "promote_if=always", "--", "100", "9")
    _, crashed = night("--", "90", "8", "1", code=1)
    night("--", "1", "none", "1", code=1)
    _, newest = night("--", "2", "none", "1", code=1)
    assert link.resolve() == worse and set(project.run_dirs()) == {best, worse, crashed, newest}

    shutil.rmtree(worse)
    assert "which is gone" in night("--", "100", "50")[0].stderr


def test_keep_spares_a_run_whose_upload_failed(project):
    project.add_run("job", shell=TRAINS, keep=1, on_success="[ -e bucket ] || { touch bucket; false; }")
    for loss in "321":
        project.ok("up", "job", "--", "100", loss)
    assert [(run / "code/model.pt").read_text() for run in project.run_dirs()] == ["3\n", "1\n"]


@pytest.mark.long
def test_training_the_promoted_run_again_leaves_its_model_until_it_is_judged(project):
    loss = project.root / "loss"
    fit = f'echo "val_loss $(cat {loss})"; cp {loss} "$CR_RUN_DIR/model.pt"'
    stages = [{"name": "fit", "shell": fit, "checkpoint_glob": "${run_dir}/model.pt"}, {"name": "end", "shell": "true"}]
    project.add_run("job", stages=stages)
    model = project.dir / "log_job_runs/promoted_model.pt"
    again = ("--resume", "--from-stage", "fit")
    for value, words, promoted in (("2", (), "2"), ("9", again, "2"), ("8", again, "2"), ("1", again, "1")):
        loss.write_text(value)
        project.ok("up", "job", *words)
        assert (model.read_text(), project.status()["promoted"]) == (promoted, value == promoted)
    assert model.resolve() == project.run_dirs()[0] / "model.pt"


def test_a_model_under_any_name_is_spared_and_stays_promoted(project):
    project.add_run("job", shell='[ "$1" = none ] || echo "$1" > clf.pkl; echo {} > results.json', keep=1)
    project.ok("up", "job", "--", "good")
    said = project.ok("up", "job", "--", "none").stderr
    assert "it wrote no checkpoint" in said and "code/clf.pkl, which may be a model" in said
    assert (project.dir / "log_job_runs/promoted/code/clf.pkl").read_text() == "good\n"
