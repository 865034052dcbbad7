"""Which Python a run on the host gets, and that the user's own environment stays as it is."""

import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest

from containerrun.nodes.python_choice import installs

UV = shutil.which("uv", path=Path(sys.executable).parent) or shutil.which("uv")
PROJECT = """
[project]
name = "model"
version = "0.1"
[build-system]
requires = []
build-backend = "backend"
backend-path = ["."]
"""
# The smallest build backend for an editable install, so that no network is needed.
BACKEND = """
import os, zipfile

def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    name, info = "model-0.1-py3-none-any.whl", "model-0.1.dist-info"
    with zipfile.ZipFile(os.path.join(wheel_directory, name), "w") as wheel:
        wheel.writestr("model.pth", os.path.abspath("src") + "\\n")
        wheel.writestr(info + "/METADATA", "Metadata-Version: 2.1\\nName: model\\nVersion: 0.1\\n")
        wheel.writestr(info + "/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\nTag: py3-none-any\\n")
        wheel.writestr(info + "/RECORD", "")
    return name
"""
WHERE = "import model, os, sys; print('got', os.path.realpath(sys.prefix), model.__file__)"


def make_environment(folder, package):
    venv.create(folder, symlinks=True)
    (next(folder.glob("lib/*/site-packages")) / f"{package}-1.2.dist-info").mkdir()


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path: path.read_bytes() for path in files if not path.is_symlink()}


def got(project):
    return next(line.split()[1:] for line in project.log().splitlines() if line.startswith("got "))


@pytest.fixture
def package(project):
    project.write("pyproject.toml", PROJECT)
    project.write("backend.py", BACKEND)
    project.write("src/model/__init__.py")
    project.write("train.py", WHERE)
    project.env.pop("VIRTUAL_ENV", None)
    return project


@pytest.mark.parametrize(
    ("line", "kind"),
    [
        ("uv -q sync --extra gpu", "uv"),
        ("python3 -m venv .venv", "uv"),
        ("uv pip install -e .", "pip"),
        ("python -m pip -q install -r requirements.txt", "pip"),
        ("uv run train.py --sync", ""),
        ("pip list", ""),
    ],
)
def test_lines_that_install(line, kind):
    assert installs(line) == kind


def test_the_workspaces_environment_is_used_unless_another_is_chosen(project):
    project.env.pop("VIRTUAL_ENV", None)
    other = project.root / "other"
    make_environment(project.dir / ".venv", "ours")
    make_environment(other, "theirs")
    project.write("tool", f"#!{other}/bin/python\n")
    (project.dir / "tool").chmod(0o755)
    stages = [
        {"name": "plain", "command": "python3 -c pass"},
        {"name": "path", "command": "python3 -c pass", "env": {"PATH": f"{other}/bin:${{env.PATH}}"}},
        {"name": "first-line", "shell": "python3 -c pass; ./tool"},
    ]
    project.add_run("job", stages=stages)

    def listed(**env):
        project.ok("up", "job", env=env)
        return [
            (project.run_dirs()[-1] / "stages" / s["name"] / "packages.txt").read_text().split()[4:] for s in stages
        ]

    assert listed(CONDA_PREFIX="/conda", CONDA_DEFAULT_ENV="base") == [["ours==1.2"], ["theirs==1.2"], ["theirs==1.2"]]
    assert listed(VIRTUAL_ENV=str(other), PATH=f"{other}/bin:{project.env['PATH']}")[0] == ["theirs==1.2"]
    assert project.ok("shell", "job", "--", "sh", "-c", "echo $VIRTUAL_ENV").stdout == f"{project.dir}/.venv\n"


@pytest.mark.skipif(not UV, reason="needs uv")
def test_uv_never_changes_the_users_environment(package):
    project, theirs = package, package.dir / ".venv"
    (project.bin / "uv").symlink_to(UV)
    project.env |= {"UV_OFFLINE": "1", "UV_PYTHON": sys.executable, "UV_NO_CONFIG": "1"}
    subprocess.run([UV, "sync", "-q"], cwd=project.dir, env=project.env, check=True)
    project.env.pop("UV_PYTHON")
    before = contents(theirs)

    def up(**keys):
        project.config("")
        project.add_run("job", **keys)
        project.ok("up", "job")
        prefix, module = got(project)
        assert module == f"{project.run_dirs()[-1]}/code/src/model/__init__.py"
        return prefix.replace(str(project.run_dirs()[-1]), "RUN")

    assert up(command="uv run train.py") == str(theirs)
    assert up(shell="uv sync; . .venv/bin/activate; python train.py") == "RUN/code/.venv"
    project.write("hidden.py", "import subprocess; subprocess.run(['uv', 'sync'], check=True)")
    project.add_run("hidden", command="python hidden.py")
    assert "CONTAINERRUN_OWN_VENV" in project.run("up", "hidden").expect(1).stdout
    assert contents(theirs) == before

    shutil.rmtree(theirs)
    project.env["UV_PYTHON"] = sys.executable
    assert up(command="python train.py") == "RUN/code/.venv" and not theirs.exists()


@pytest.mark.long
def test_pip_installs_in_a_copy(package):
    project, theirs = package, package.dir / ".venv"
    venv.create(theirs, symlinks=True)
    wheel = next(Path(venv.__file__).parents[1].glob("ensurepip/_bundled/pip*.whl"), None)
    wheel = wheel or next(Path("/usr/share/python-wheels").glob("pip*.whl"))
    shutil.unpack_archive(wheel, next(theirs.glob("lib/*/site-packages")), "zip")
    project.write(theirs / "bin/pip", f"#!{theirs}/bin/python\nimport runpy; runpy.run_module('pip', None, '__main__')")
    (theirs / "bin/pip").chmod(0o755)
    flags, before = "--no-index --no-build-isolation --disable-pip-version-check -q -e .", contents(theirs)
    project.add_run("job", shell=f"pip install {flags}; python train.py")
    project.ok("up", "job")
    code = project.run_dirs()[-1] / "code"
    assert got(project) == [f"{code}/.venv", f"{code}/src/model/__init__.py"]
    project.write("hidden.py", f"import os; raise SystemExit(bool(os.system('pip install {flags}')))")
    project.add_run("hidden", command="python hidden.py")
    assert "CONTAINERRUN_OWN_VENV" in project.run("up", "hidden").expect(1).stdout
    assert contents(theirs) == before
