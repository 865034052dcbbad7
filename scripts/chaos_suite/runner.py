"""Running one case on a rig, and keeping the evidence if it fails."""

import shutil
import subprocess
import time
import traceback
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from chaos_suite import bad_cards, checks, faults, several_runs, slow_faults, victims
from chaos_suite.cases import Case
from chaos_suite.rig import Rig
from chaos_suite.trainer import Trainer
from chaos_suite.trial import Trial


class Report(NamedTuple):
    case: Case
    seconds: float
    landed: bool
    state: str
    violation: str


def _keep_evidence(trial: Trial, folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    for node in trial.nodes:
        trial.note(f"on {node.name}:\n" + "\n".join(" ".join(one.argv)[:200] for one in victims.processes(node)))
    (folder / "diary.txt").write_text("\n".join([str(trial.case), *trial.diary, ""]))
    copies = {"runs": trial.run_root, "runs.toml": trial.project.dir / "runs.toml"}
    copies |= {f"runs-{node.name}": node.path(trial.run_root) for node in trial.nodes if trial.unshared}
    copies |= {f"{log.parent.name}-{log.name}": log for log in trial.bed.folder.glob("*/*d.log")}
    for name, source in copies.items():
        # The run may still be changing, so a file that vanishes is no error.
        subprocess.run(["cp", "-a", source, folder / name], stderr=subprocess.DEVNULL)


def _strike_and_check(trial: Trial) -> tuple[bool, str]:
    """Whether the fault landed, and the state in which it left the run."""
    if scenario := several_runs.SCENARIOS.get(trial.case.fault):
        return scenario(trial)
    trial.set_up()
    blow = (faults.STRIKES | slow_faults.STRIKES | bad_cards.STRIKES)[trial.case.fault](trial)
    return blow.landed, checks.check(trial, blow)


def run_case(case: Case, rig: Rig, reference: Trainer, evidence: Path) -> Report:
    """After a violation the rig is not cleared, and must be replaced."""
    began, trial = time.monotonic(), Trial(case, rig, reference)
    landed, state, violation = True, "", ""
    try:
        landed, state = _strike_and_check(trial)
        trial.mounts.close()
        rig.clear()
    except Exception as error:
        violation = str(error) if isinstance(error, AssertionError) else f"the check itself failed: {error!r}"
        trial.note(traceback.format_exc())
        _keep_evidence(trial, evidence / f"case-{case.seed}-{case.number}")
        with suppress(Exception):  # taking the bed down ends what is left
            trial.mounts.close()
    return Report(case, time.monotonic() - began, landed, state, violation)
