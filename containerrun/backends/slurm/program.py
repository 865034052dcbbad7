"""The copy of containerrun that a Slurm job runs, so that a reinstall or an upgrade cannot reach it.

Runs that were submitted by the same installation share one copy below their run_root, and each has a link to it.
"""

import hashlib
import os
import shutil
import sys
import time
from collections.abc import Iterator
from importlib.util import find_spec
from pathlib import Path

from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir

# What the driver and the node agents import. Anything else, such as an extra, is found where it was installed.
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


def _files(source: Path) -> list[Path]:
    """Also through links to folders, of which some installers make a package."""
    below = (Path(folder, name) for folder, _, names in os.walk(source, followlinks=True) for name in names)
    return [file for file in sorted(below) or [source] if file.is_file()]


def _fingerprint(sources: list[Path], main: str) -> str:
    stats = {file: file.stat() for source in sources for file in _files(source) if "__pycache__" not in file.parts}
    listing = [(str(file), stat.st_size, stat.st_mtime_ns) for file, stat in stats.items()]
    return hashlib.sha256(ascii((main, listing)).encode()).hexdigest()[:16]


def own_folder(run_root: str) -> Path:
    """This user's place for what several jobs share. Code is run from it, so it must be nobody else's."""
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


def _make(copy: Path, sources: list[Path], main: str) -> None:
    partial = copy.with_name(f"partial-{os.urandom(8).hex()}")
    try:
        (partial / "runs").mkdir(parents=True)
        # Not by copytree, which goes on after a full disk, and turns the errors into text.
        for source in sources:
            for file in _files(source):
                target = partial / file.relative_to(source.parent)
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(file, target)
        (partial / "__main__.py").write_text(main, encoding="utf-8")
        partial.rename(copy)
    except OSError:
        shutil.rmtree(partial, ignore_errors=True)
        if not copy.exists():  # otherwise another `up` was quicker
            raise


def _link(run: RunDir) -> Path:
    return run.private / "program"


def _is_in_use(copy: Path) -> bool:
    runs = [RunDir(link.resolve()) for link in (copy / "runs").iterdir()]
    # The time only keeps us clear of an `up` that is submitting at this moment.
    return time.time() - (copy / "runs").stat().st_mtime < _UNUSED_SECONDS or any(
        _link(run).resolve() == copy.resolve() and not read_history(run).closed for run in runs
    )


def _point(link: Path, target: Path) -> None:
    link.unlink(missing_ok=True)
    link.symlink_to(os.path.relpath(target.resolve(), link.parent.resolve()))


def freeze(runs: list[RunDir]) -> None:
    """Give these runs a copy of the containerrun that is running, and remove the copies that no run needs."""
    sources = list(_sources())
    main = _MAIN.format(path=[entry for entry in sys.path[1:] if os.path.isabs(entry)], executable=sys.executable)
    folder = own_folder(runs[0].plan.config.run_root)
    copy = folder / f"program-{_fingerprint(sources, main)}"
    if not copy.exists():
        _make(copy, sources, main)
    for run in runs:
        _point(copy / "runs" / run.plan.uid, run.path)
        _point(_link(run), copy)
    for other in folder.glob("program-*"):
        with passed_over(OSError, Error):
            if other != copy and not _is_in_use(other):
                shutil.rmtree(other)


def python() -> str:
    """The interpreter itself, which outlasts the virtual environments that are made from it."""
    return os.path.realpath(getattr(sys, "_base_executable", sys.executable))


def module_argv(run: RunDir, module: str) -> list[str]:
    """`python -m MODULE` for this run's job. One that an earlier release submitted has no copy."""
    return [python(), "-S", str(_link(run)), module] if _link(run).exists() else [sys.executable, "-m", module]
