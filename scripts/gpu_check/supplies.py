"""Finding what the checks need, on a machine where nothing can be downloaded."""

import glob
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import time
import zipfile
from importlib import import_module
from pathlib import Path

from gpu_check.results import Skipped

CHECKOUT = Path(__file__).parents[2]
CONTAINER_RUNTIMES = ("docker", "apptainer", "enroot")
_MODULES = ("click", "cronsim", "docker", "dotenv", "msgspec", "pynvml", "rich", "simpleeval")
_ABOUT_TORCH = """
import torch, torch.distributed as dist
print("torch", torch.__version__, dist.is_available() and dist.is_nccl_available() and torch.cuda.is_available())
"""


class Missing(Exception):
    """Without this, no check can run."""


def capture(*argv: str | Path, seconds: float = 30, env: dict[str, str] | None = None) -> tuple[int, str]:
    """The exit code and all the output. A program that cannot start or does not end gives -1."""
    try:
        done = subprocess.run(
            argv, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=seconds, env=env
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        return -1, str(error)
    return done.returncode, done.stdout.decode(errors="replace").strip()


def _can_import(module: str) -> bool:
    try:
        import_module(module)
    except ImportError:
        return False
    return True


def _download_command() -> str:
    listed = (CHECKOUT / "pyproject.toml").read_text().partition("\ndependencies = [")[2].partition("\n]")[0]
    platforms = [f"--platform=manylinux{kind}_{platform.machine()}" for kind in ("2014", "_2_28")]
    target = ["--only-binary=:all:", "--python-version={}.{}".format(*sys.version_info), *platforms]
    return shlex.join(["pip", "download", "-d", "wheels", *target, *re.findall(r'(?m)^ *"([^";]+)', listed)])


def load_containerrun(wheels: Path | None, folder: Path) -> list[str]:
    """Make the checkout's containerrun importable, unpacking `wheels` into `folder`. Returns its search path."""
    for wheel in wheels.glob("*.whl") if wheels else ():
        try:
            with zipfile.ZipFile(wheel) as archive:
                archive.extractall(folder)
        except (OSError, zipfile.BadZipFile) as error:
            raise Missing(f"--wheels: cannot unpack {wheel}: {error}. Download it again.") from None
    path = [str(CHECKOUT), *([str(folder)] if wheels else [])]
    sys.path[:0] = path
    modules = _MODULES + ("tomli",) * (sys.version_info < (3, 11))
    if lacking := [module for module in modules if not _can_import(module)]:
        raise Missing(
            f"{sys.executable} lacks these modules, which containerrun needs: {', '.join(lacking)}.\n"
            "With a network, run `scripts/setup report` first. Without one, run this on a machine that has one:\n\n"
            f"    {_download_command()}\n\n"
            "Then copy that folder here, and run `scripts/gpu-check --wheels wheels`, which installs nothing."
        )
    return path


def find_nvcc(given: str | None, driver_cuda: str) -> tuple[str, str]:
    """Its path and release. One that is too new for the driver comes last."""
    homes = [*filter(None, map(os.environ.get, ("CUDA_HOME", "CUDA_PATH"))), *sorted(glob.glob("/usr/local/cuda*"))]
    names = [given] if given else ["nvcc", *(f"{home}/bin/nvcc" for home in [*homes, "/opt/cuda"])]
    found = [
        (os.path.abspath(path), release[1])
        for path in filter(None, map(shutil.which, names))
        if (release := re.search(r"release (\d+\.\d+)", capture(path, "--version")[1]))
    ]
    if not found:
        where = f"{given} is no nvcc" if given else "there is no nvcc on the PATH, in $CUDA_HOME or in /usr/local/cuda*"
        raise Skipped(f"{where}. Install the CUDA toolkit or load its module, or give --nvcc PATH")
    return min(found, key=lambda nvcc: int(float(nvcc[1])) > int(float(driver_cuda)))


def find_torch(given: str | None, seconds: float, *, needs_cuda: bool) -> tuple[str, str]:
    """A Python that has torch, and torch's version."""
    problem = f"{given} cannot import torch" if given else "no Python on the PATH can import torch"
    deadline = time.monotonic() + seconds
    for python in dict.fromkeys(filter(None, map(shutil.which, [given] if given else ["python3", "python"]))):
        code, said = capture(python, "-c", _ABOUT_TORCH, seconds=max(1, deadline - time.monotonic()))
        if code == -1:
            problem = f"{python} did not import torch within {seconds:.0f}s"
        elif about := re.search(r"(?m)^torch (\S+) (True|False)$", said):
            if about[2] == "True" or not needs_cuda:
                return os.path.abspath(python), about[1]  # not resolved: a link's place picks the virtual environment
            problem = f"torch {about[1]} of {python} has no NCCL, or cannot use this driver"
    raise Skipped(f"{problem}. Activate an environment that has torch for CUDA, or give --torch PYTHON")
