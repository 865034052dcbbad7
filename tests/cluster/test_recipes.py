"""The recipes, typed as they stand, with stand-ins for the programs that are costly to start."""

import subprocess
import sys

import pytest
from support.manual import Reader


@pytest.fixture
def reader(project):
    return Reader(project)


def test_trl_and_lightning_get_their_words(project, reader):
    project.write("sft.yaml")
    project.write("train.py")
    for program in ("trl", "python"):
        project.script(project.bin / program, 'echo "$@" on "$CUDA_VISIBLE_DEVICES"')
    reader.follow("docs/recipes.md#trl-with-a-yaml-file")
    assert project.log() == "sft --config sft.yaml --learning_rate 2e-5 on 0\n"
    reader.follow("docs/recipes.md#lightning")
    assert project.log(1) == "train.py fit --trainer.max_epochs 4 on 0,1\n"


def test_nanogpt(project, reader):
    project.copy_standin("nanogpt")
    (project.dir / "config/tiny.py").rename(project.dir / "config/train_shakespeare_char.py")
    reader.follow("docs/recipes.md#nanogpt")
    saved = project.output("out-tiny/ckpt.pt", project.run_dir("chars:sweep.1"))
    assert (project.dir / "model/ckpt.pt").read_bytes() == saved.read_bytes()


def test_llmc(project, bed, reader):
    project.copy_demo()
    project.config("")
    project.shard("dev/data/fineweb10B/fineweb_train_000001.bin", 70_000)
    project.shard("dev/data/fineweb10B/fineweb_val_000000.bin", 40_000)
    bed.image("gcc", tag="nvidia/cuda:12.2.2-devel-ubuntu22.04")
    reader.swap = {"524_288": "32_768"}  # less for the stand-in to compute
    reader.follow("docs/recipes.md#llmc")
    assert project.status()["checkpoint"].endswith("model_00000002.bin")


def test_uv(project, reader):
    project.write("pyproject.toml", '[project]\nname = "proj"\nversion = "1"\nrequires-python = ">=3.10"')
    project.write("train.py", "import sys; print('in', sys.prefix)")
    project.env |= {"UV_OFFLINE": "1", "UV_NO_CONFIG": "1"}
    subprocess.run(["uv", "-q", "lock", "--python", sys.executable], cwd=project.dir, env=project.env, check=True)
    reader.follow("docs/recipes.md#a-uv-project")
    assert f"in {project.output('.venv')}\n" in project.log() and not (project.dir / ".venv").exists()
