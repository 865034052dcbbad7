"""Evaluation of a script's own pickles, with no `checkpoint_glob`."""

TRAIN = """\
import pickle
for name in ("model_config", "final_results", "epoch_7"):
    with open(f"{name}.pkl", "wb") as file:
        pickle.dump([1], file)
"""


def test_the_model_is_evaluated_and_nothing_else(project):
    project.write("train.py", TRAIN)
    stages = [
        {"name": "train", "command": "python3 train.py"},
        {"name": "score", "on_checkpoint": True, "command": "ls ${checkpoint}"},
    ]
    project.add_run("job", stages=stages)
    project.ok("up", "job")
    assert [event["checkpoint"].rpartition("/")[2] for event in project.events("evaluated")] == ["epoch_7.pkl"]
