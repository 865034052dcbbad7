"""Keeps a copy of the installed containerrun for runs that start later, so that an upgrade cannot reach them.

The runs of one installation share a copy, and each has a link to it. It is in the state folder, or for a batch job
below run_root, which its nodes see. A driver that starts at once needs none: it is a fork, with its modules loaded.
"""

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.record import index
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.record.privacy import make_state_folder

# What the waiter, the driver and the node agents import. Anything else is found where it was installed.
_MODULES = (
    *("containerrun", "msgspec", "simpleeval", "dotenv", "pynvml", "tomli", "cronsim", "typing_extensions"),
    *("docker", "requests", "urllib3", "idna", "certifi", "charset_normalizer"),
)
_MAIN = """\
import runpy, sys
sys.path[1:] = {path!r}
sys.executable = {executable!r}
del sys.argv[0]
runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
"""
_UNUSED_SECONDS = 3600


def _sources() -> Iterator[Path]:
    for spec in filter(None, map(find_spec, _MODULES)):
        if spec.origin:
            yield Path(spec.origin).parent if spec.submodule_search_locations else Path(spec.origin)


def files_of(source: Path) -> list[Path]:
    """List a module's files, also through links to folders, of which some installers make a package."""
    below = (Path(folder, name) for folder, _, names in os.walk(source, followlinks=True) for name in names)
    return [file for file in sorted(below) or [source] if file.is_file()]


def _main() -> str:
    return _MAIN.format(path=[entry for entry in sys.path[1:] if os.path.isabs(entry)], executable=sys.executable)


@cache
def _name() -> str:
    """Name this installation by its files, since an edit leaves the version as it is. A copy gets the same name."""
    listing = []
    for source in _sources():
        for file in files_of(source):
            if "__pycache__" not in file.parts:
                stat = file.stat()
                listing.append((str(file).removeprefix(str(source.parent)), stat.st_size, stat.st_mtime_ns))
    return f"program-{hashlib.sha256(ascii((_main(), listing)).encode()).hexdigest()[:16]}"


def own_folder(run_root: str) -> Path:
    """Make this user's folder for what several jobs share. Code is run from it, so it must be nobody else's."""
    folder = Path(run_root, f".slurm-{os.getuid()}")
    folder.mkdir(mode=0o755, exist_ok=True)
    mine = folder.with_name(f".slurm-{os.urandom(8).hex()}")
    mine.touch(exist_ok=False)  # a file server may know us by another uid
    owner = mine.stat().st_uid
    mine.unlink()
    if folder.lstat().st_uid != owner:
        raise Error(f"run_root: {folder} is another user's. Have it removed, or choose another run_root.")
    (folder / ".gitignore").write_text("*\n")
    return folder


def _make(copy: Path) -> None:
    partial = copy.with_name(f"partial-{os.urandom(8).hex()}")
    try:
        (partial / "runs").mkdir(parents=True)
        # Not by copytree, which goes on after a full disk, and turns the errors into text.
        for source in _sources():
            files = files_of(source)
            if os.statvfs(partial).f_flag & os.ST_NOEXEC and any(file.suffix == ".so" for file in files):
                continue  # it could not be loaded from here, and is found where it was installed
            for file in files:
                target = partial / file.relative_to(source.parent)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, target)
        (partial / "__main__.py").write_text(_main(), encoding="utf-8")
        partial.rename(copy)
    except OSError:
        shutil.rmtree(partial, ignore_errors=True)
        if not copy.exists():  # otherwise another `up` was quicker
            raise


def _link(run: RunDir) -> Path:
    return run.private / "program"


def _point(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))


def _has_batch_job(copy: Path) -> bool:
    runs = (RunDir(link.resolve()) for link in (copy / "runs").iterdir())
    return any(_link(run).resolve() == copy.resolve() and not read_history(run).closed for run in runs)


def _has_open_run(copy: Path) -> bool:
    """Tell whether a run needs the copy. It asks the index, since the run's own file server may hang."""
    return any(map(index.is_open, index.listing(copy / "runs")))


def _keep_in(folder: Path, runs: list[RunDir], is_in_use: Callable[[Path], bool]) -> None:
    if not (copy := folder / _name()).exists():
        _make(copy)
    for run in runs:
        _point(copy / "runs" / run.plan.uid, run.path)
        _point(_link(run), copy)
    for other in folder.glob("program-*"):
        with passed_over(OSError, Error):
            # The time only keeps us clear of an `up` that is submitting at this moment.
            is_recent = time.time() - (other / "runs").stat().st_mtime < _UNUSED_SECONDS
            if other != copy and not is_recent and not is_in_use(other):
                shutil.rmtree(other)


def keep(runs: list[RunDir]) -> str:
    """Give these runs a copy of the containerrun that is running, and return its name. Unused copies are removed."""
    if runs[0].plan.is_batch_job:
        _keep_in(own_folder(runs[0].plan.config.run_root), runs, _has_batch_job)
    else:
        for run in runs:
            _link(run).unlink(missing_ok=True)  # a resumed run may have another release's
        with passed_over(OSError):  # with no room for a copy, they use the installation
            _keep_in(make_state_folder() / "releases", runs, _has_open_run)
    return _name()


def python() -> str:
    """Return the interpreter itself, which outlasts the virtual environments that are made from it."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def module_argv(run: RunDir, module: str) -> list[str]:
    """Return the command that runs a module from the run's copy, or from the installation if it has none."""
    return [python(), "-S", str(_link(run)), module] if _link(run).exists() else [sys.executable, "-m", module]


def lasting_argv(run: RunDir, module: str) -> list[str]:
    """Return that command for a process that may outlive the run, and so must not start by a link in its directory."""
    words = module_argv(run, module)
    return [os.path.realpath(word) if Path(word).is_relative_to(run.path) else word for word in words]
