"""A misspelled objective is pointed out while the first run trains, and before the next starts."""

import pytest
from support import wait_until

from containerrun.config.objective import Objective
from containerrun.status.objective_name import near_miss


@pytest.mark.parametrize(
    ("stated", "names", "meant"),
    [
        ("acuracy", ["loss", "eval_accuracy"], "eval_accuracy"),
        ("accuracy", ["val/acc"], "val/acc"),
        ("val_accuracy", ["train_accuracy", "acc"], None),  # the validation may come later
        ("top1_accuracy", ["top5_accuracy"], None),
        ("reward", ["reward_std", "lr"], None),
        ("bleu", ["loss"], None),
    ],
)
def test_only_a_near_spelling_is_doubted(stated, names, meant):
    assert near_miss(Objective(stated), names) == meant


@pytest.mark.cluster
def test_it_is_said_during_the_first_trial_and_before_the_next_start(project):
    shell = f"echo step 1/2 loss 1.0 accuracy 0.${{n}}; until [ -e {project.root}/go ]; do sleep 0.1; done"
    project.add_run("job", shell=shell, params={"n": 1}, objective="max acuracy")
    sweep = project.start("sweep", "job", "n=1")
    wait_until(lambda: "nothing has given acuracy so far. Did you mean accuracy?" in sweep.stderr)
    (project.root / "go").touch()
    sweep.wait().expect(2)
    assert "no earlier run has given acuracy. There are: " in project.ok("plan", "job").stderr
    assert "objective" not in project.ok("plan", "job", "--set", "objective=max accuracy").stderr
