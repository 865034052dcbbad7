"""Check containerrun on one or two of this machine's free GPUs, offline and in under 8 minutes.

One check writes to an illegal address on purpose. That leaves an Xid 31 or 13 in the kernel's log, and harms no card.
It exits 0 if no check failed, 1 if one did, and 2 if none could run.
"""

import argparse
import shutil
import signal
import sys
import tempfile
from pathlib import Path

from gpu_check.supplies import CONTAINER_RUNTIMES, Missing, load_containerrun
from gpu_check.workspace import Workspace


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/gpu-check", description=__doc__)
    parser.add_argument("--nvcc", metavar="PATH", help="the compiler, if it is in none of the usual places")
    parser.add_argument("--torch", metavar="PYTHON", help="a Python that has torch, if it is not on the PATH")
    for runtime in CONTAINER_RUNTIMES:
        parser.add_argument(f"--{runtime}", metavar="IMAGE", help=f"a local image, to check the cards under {runtime}")
    parser.add_argument("--wheels", metavar="FOLDER", type=Path, help="containerrun's dependencies, if not installed")
    parser.add_argument(
        "--keep", metavar="FOLDER", type=Path, help="a new folder for a copy of the runs and their logs"
    )
    parser.add_argument("--stall-timeout", metavar="LIMIT", default="auto", help="for the hang (default: auto)")
    options = parser.parse_args()
    if options.wheels and not any(options.wheels.glob("*.whl")):
        parser.error(f"--wheels: there is no .whl file in {options.wheels}")
    if options.keep and (options.keep.exists() or not options.keep.parent.is_dir()):
        parser.error(f"--keep: {options.keep} must be a new folder in one that exists")
    return options


def _check(options: argparse.Namespace, root: Path) -> int:
    if not shutil.which("nvidia-smi"):
        raise Missing("there is no nvidia-smi on the PATH. It needs an NVIDIA GPU, and its driver.")
    workspace = Workspace(root, load_containerrun(options.wheels, root / "packages"))
    from gpu_check.checks import run_all  # only now can it import containerrun

    try:
        return int(any(row.result == "FAILED" for row in run_all(workspace, options)))
    finally:
        if options.keep:
            shutil.copytree(workspace.folder, options.keep, symlinks=True)


def main() -> int:
    options = _options()
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="gpu-check-") as root:
            return _check(options, Path(root))
    except Missing as reason:
        print(f"gpu-check: {reason}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("gpu-check: interrupted", file=sys.stderr)
        return 130


sys.exit(main())
