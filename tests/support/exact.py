"""Runs tests/standins/exact, which compares a resumed training of Hugging Face or Lightning with an undisturbed one."""

import os
import subprocess
from pathlib import Path

from containerrun.trainers.hooked import hook_files
from support import wait_until
from support.paths import SYSTEM_PATH

_TRIALS = Path(__file__).parents[1] / "standins/exact/trials.py"


def assert_exact(bed, folder, ranks, cases):
    for name, text in hook_files().items():
        (folder / "hooks" / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / "hooks" / name).write_text(text)
    env = os.environ | {"PYTHONPATH": str(folder / "hooks"), "OMP_NUM_THREADS": "1", "PYTHONDONTWRITEBYTECODE": "1"}
    argv = [f"{bed.torch}/bin/python", _TRIALS, folder, str(ranks), *cases]
    result = subprocess.run(argv, env=env, capture_output=True, text=True, check=False)
    assert result.stdout.splitlines() == [f"{case} ok" for case in cases], result.stderr


def start_slowly(project, bed, case, **keys):
    """Starts a run whose steps are slow until the file that is returned is removed."""
    project.copy_standin("exact")
    slow = project.dir / "slow"
    project.write("slow", "")
    env = {"PATH": f"{bed.torch}/bin:{SYSTEM_PATH}", "OMP_NUM_THREADS": "1", "SLOW": str(slow)}
    project.add_run("job", command=f"python train.py {case}", env=env, gpus=0, **keys)
    project.ok("up", "job", "-d")
    return slow


def wait_for_checkpoints(project, count):
    wait_until(lambda: len(project.events("checkpoint")) >= count, timeout_s=180)
