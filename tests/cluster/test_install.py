"""Installed outside the checkout. This reaches pip's own index, for the dependencies."""

import subprocess
import sys

import pytest
from support import CHECKOUT


def run(*argv):
    subprocess.run(list(map(str, argv)), check=True)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs(new_project, source):
    project = new_project()
    venv = project.root / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    package = f"git+file://{CHECKOUT}"
    if source == "wheel":
        run(*pip, "wheel", "--no-deps", "--wheel-dir", project.root, CHECKOUT)
        (package,) = project.root.glob("*.whl")
    run(*pip, "--python", venv / "bin/python", "install", "--constraint", CHECKOUT / "constraints.txt", package)

    project.program = venv / "bin/containerrun"
    project.ok("init", "demo")
    losses = [line.split()[-1] for line in project.ok("up", "demo").stdout.splitlines() if line.startswith("val loss")]
    assert float(losses[-1]) < float(losses[0]) / 4
    assert "rank 1 of 2" in project.ok("logs", "--rank", "1").stdout
