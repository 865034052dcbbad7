"""`init`, its templates and the JSON Schema."""

import json
import shutil

import jsonschema
import pytest
from support import CHECKOUT

from containerrun.cli.commands.init import TEMPLATES
from containerrun.config.file import parse_toml, read_config
from containerrun.config.json_schema import json_schema

FOLDER = CHECKOUT / "containerrun/templates"
VALIDATOR = jsonschema.Draft7Validator(json.loads((FOLDER / "runs.schema.json").read_text()))


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_plans_once_its_inputs_exist(project, template):
    run = TEMPLATES[template].run
    assert f"containerrun up {run}" in project.ok("init", template).stderr
    text = (project.dir / "runs.toml").read_text()
    assert (project.dir / text.splitlines()[0].removeprefix("#:schema ")).is_file()
    # The keys that are offered in comments must be right too.
    offered = [line[2:] if line.startswith("# ") and line.split()[2:3] == ["="] else line for line in text.splitlines()]
    VALIDATOR.validate(parse_toml("\n".join(offered)))
    if template in ("llmc", "nightly"):
        project.write("Makefile")
        project.model("gpt2_124M_bf16.bin", "BF16")
        for pattern in (parse_toml(text)["runs"][run]["data"][split] for split in ("train", "val")):
            project.shard(pattern.replace("*", "1"), 600_000)
    for script in (
        "prepare.py",
        "train.py",
        "evaluate.py",
        "config/train_shakespeare_char.py",
        "scripts/base_train.py",
    ):
        project.write(script)
    settled = ["--set", "data.settle=false"] * (template == "nightly")
    settled += ["--set=kubernetes=false", "--set=nodes=1", "--set=gpus=0"] * (template == "kubernetes")  # no cluster
    assert project.run("plan", run, *settled, "--json").json()["stages"][0]["commands"]


def test_init_never_overwrites(project):
    project.write("Makefile", "mine")
    project.write("llmc", "a file where a folder would go")
    before = files(project.dir)
    refusal = project.run("init").expect(2).stderr
    assert "Makefile, llmc already exist" in refusal and all(name in refusal for name in TEMPLATES)
    assert "Did you mean slurm?" in project.run("init", "slrum").expect(2).stderr
    assert files(project.dir) == before

    (project.dir / "runs.toml").symlink_to("elsewhere")
    project.run("init", "slurm").expect(2)
    assert files(project.dir) == before


def test_init_keeps_a_gitignore_and_copies_no_build_products(project):
    package = project.root / "copy/containerrun"
    shutil.copytree(CHECKOUT / "containerrun", package)
    for junk in ("train_gpt2cu", "log_demo_runs/1/plan.json", "llmc/__pycache__/x.pyc", ".containerrun-build.lock"):
        project.write(package / "templates/demo" / junk, "junk")
    project.write(package / "templates/demo/proof", "of which package was used")
    project.write(".gitignore", "mine")
    project.ok("init", "demo", env={"PYTHONPATH": str(package.parent)})
    written = files(project.dir)
    assert written[".gitignore"] == b"mine" and {"proof", "llmc/train.c"} < written.keys()
    assert b"junk" not in written.values()


def test_the_shipped_schema_is_current(project):
    renew = "python -m containerrun.config.json_schema > containerrun/templates/runs.schema.json"
    assert project.run("init", "--schema").json() == json_schema(), f"renew it: {renew}"
    jsonschema.Draft7Validator.check_schema(json_schema())
    assert not files(project.dir)


@pytest.mark.parametrize(
    "file", [CHECKOUT / "runs.toml", *sorted(FOLDER.glob("*/runs.toml"))], ids=lambda f: f.parent.name
)
def test_the_schema_accepts_our_files(file):
    VALIDATOR.validate(read_config(file))


@pytest.mark.parametrize(
    ("line", "sound"),
    [
        ("runtime = \"${env.RUNTIME or 'host'}\"", True),
        ('data = { epochs = "${rounds}" }', True),
        ("slurm = false", True),
        ('runtime = "dokcer"', False),
        ("gpu = 2", False),
        ("data = { epoch = 2 }", False),
        ("retries = [1]", False),
        ('stages = [{ command = "true" }]', False),
    ],
)
def test_the_schema_tells_sound_keys_from_mistakes(line, sound):
    assert VALIDATOR.is_valid(parse_toml(f"[runs.job]\n{line}")) == sound
