"""A script with no `trainer` key gets its checkpoint from the hook. A small stand-in plays transformers here."""

import sys

import pytest

LIBRARY = """
import json, os
from types import SimpleNamespace

class Trainer:
    def __init__(self, folder, files=("model.safetensors", "optimizer.pt"), dies=True):
        self.folder, self.files, self.dies, self.callbacks = folder, files, dies, []
        self.add_callback, self.is_world_process_zero = self.callbacks.append, lambda: True
        self.callback_handler, self.args = self, SimpleNamespace(output_dir=folder)

    def train(self, resume_from_checkpoint=None):
        print(self.folder, "from", resume_from_checkpoint and os.path.basename(resume_from_checkpoint))
        step = 20 if resume_from_checkpoint else 10
        os.makedirs(saved := f"{self.folder}/checkpoint-{step}", exist_ok=True)
        for name in (*self.files, "trainer_state.json"):
            with open(f"{saved}/{name}", "w") as file:
                json.dump({"global_step": step}, file)
        for callback in self.callbacks:
            args = SimpleNamespace(should_save=True, output_dir=self.folder)
            callback.on_save(args, SimpleNamespace(global_step=step), None)
        assert not self.dies or os.environ["CR_ATTEMPT"] != "1"
"""
ONCE = "Trainer('a').train()"
SKIPS = """
if not os.path.exists("a"):
    Trainer("a", dies=False).train()
    raise MemoryError
Trainer("b").train()
"""


def add(project, script, **keys):
    project.write("transformers/__init__.py")
    project.write("transformers/trainer.py", LIBRARY)
    project.write("mine.py", f"import os\nfrom transformers.trainer import Trainer\n{script}")
    project.write("train.py", "import mine")  # nothing in it shows a trainer
    project.add_run("job", **{"shell": f"{sys.executable} train.py", "retries": 1, "retry_delay": 0} | keys)


def trainings(project):
    return [line for line in project.log().splitlines() if line[:7] in ("a from ", "b from ")]


@pytest.mark.parametrize(
    ("script", "keys", "retry", "warning"),
    [
        (f"{ONCE}; Trainer('b').train()", {}, ["a from checkpoint-10", "b from None"], ""),
        ("Trainer('a', dies=False).train(); Trainer('b').train()", {}, ["a from None", "b from None"], "than once"),
        ("Trainer('a', files=['model.safetensors']).train()", {}, ["a from None"], "lacks the optimizer"),
        (SKIPS, {}, ["a from None", "b from None"], ""),
        (ONCE, {"trainer": "generic"}, ["a from None"], "set_aside"),
    ],
    ids=["the first", "the second", "only weights", "a finished one is skipped", "turned off"],
)
def test_which_training_gets_the_checkpoint(project, script, keys, retry, warning):
    add(project, script, **keys)
    project.ok("up", "job")
    assert trainings(project)[-len(retry) :] == retry
    warnings = " ".join(event["message"] for event in project.events("warning"))
    assert warning in warnings if warning else not warnings


def test_a_resume_gives_it_to_the_first_program_only(project):
    shell = f"for NAME in a b; do NAME=$NAME {sys.executable} train.py; done"
    add(project, "Trainer(os.environ['NAME']).train()", shell=shell, retries=0)
    project.run("up", "job").expect(1)
    assert project.status()["checkpoint"].endswith("/a/checkpoint-10")
    assert "starts over" not in project.ok("up", "job", "--resume").stderr
    assert trainings(project) == ["a from None", "a from checkpoint-10", "b from None"]
