"""Of several trainings in one stage, the last gives the model, and none is given another's checkpoint."""

import argparse

import pytest

from containerrun.trainers.in_rank import training

# As much of torch as the hooks look at. tests/cluster/slow_own_loops.py has the same with the real one.
OPTIMIZER = """
    hooks = []
    register_optimizer_step_post_hook = hooks.append

    class Optimizer:
        state = {}
        def __init__(self): pass
        def load_state_dict(self): pass
        def add_param_group(self): pass
        def step(self): hooks[0](self)
    register_optimizer_step_pre_hook = lambda hook: None
"""
SERIALIZATION = """
    def save(state, f):
        with open(f, "w") as file:
            file.write(state)
    def _open_file_like(): pass
"""
TRAIN = """
    import sys
    from torch.optim.optimizer import Optimizer
    from torch.serialization import save

    optimizer = Optimizer()
    for _ in range(int(sys.argv[2])):
        optimizer.step()
    save(sys.argv[1], f"{sys.argv[1]}.pt")
"""


def test_the_model_is_the_last_programs_though_an_earlier_one_took_more_steps(project):
    for name, text in {"__init__": "", "optim/optimizer": OPTIMIZER, "serialization": SERIALIZATION}.items():
        project.write(f"torch/{name}.py", text)
    project.write("train.py", TRAIN)
    project.add_run("train", shell="python3 train.py base_model 50\npython3 train.py tuned 5")
    project.ok("up", "train")

    assert project.status()["checkpoint"].endswith("/tuned.pt")
    assert (project.run_dirs()[-1].parent / "promoted_model.pt").read_text() == "tuned"


@pytest.mark.parametrize("is_an_argument", [False, True])
def test_a_finished_folds_checkpoint_goes_only_to_that_fold(tmp_path, monkeypatch, is_an_argument):
    monkeypatch.setattr(training, "_FOLDER", str(tmp_path))
    monkeypatch.setenv(training.GIVE_CHECKPOINT, "1")
    monkeypatch.setenv("CR_CHECKPOINT", checkpoint := f"{tmp_path}/version_0/last.ckpt")

    def fit(attempt, number):
        monkeypatch.setattr(training, "count", 0)
        monkeypatch.setattr(training, "_ATTEMPT", attempt)
        fold, args = (0, argparse.Namespace(fold=number)) if is_an_argument else (number, None)  # noqa: RUF059
        return training.begin("lightning", None)

    fit("1", 0)
    training.note("ended", "lightning", f"{tmp_path}/version_0")
    assert fit("2", 0) == checkpoint
    assert fit("2", 1) == ""
