"""What must hold after any fault. A violation is an AssertionError."""

import fcntl
import os
import re
import shutil
from pathlib import Path
from typing import Any

from support import wait_until

from chaos_suite import victims
from chaos_suite.faults import Blow
from chaos_suite.trainer import LAST_MODEL
from chaos_suite.trial import NAME, Trial

EXIT_CODES = {"succeeded": 0, "failed": 1, "lost": 1, "stopped": 130}
_CLAIMS = Path("/tmp/containerrun-gpus")
_BED_PROGRAMS = re.compile(
    r"(\S*/)?(tini -s|sleep infinity|flock -no|munged|cron|sshd|slurmd|dockerd|containerd |bindfs)|$"
)
_SLURMS_OWN = re.compile(r"process on \w+: slurmstepd|Slurm job ")
_TIDY_S = 90


def _summary(status: dict[str, Any]) -> dict[str, Any]:
    return {key: status[key] for key in ("id", "state", "attempt", "failure")}


def _status_from_files(trial: Trial, run_dir: Path) -> dict[str, Any]:
    """With no state directory and no runs.toml: the run directory is the whole record."""
    return trial.run("status", run_dir, "--json", cwd="/", env={"XDG_STATE_HOME": str(trial.project.bin)}).json()


def status_is_true(trial: Trial, blow: Blow) -> str:
    """The ending fits the fault, and every command tells the same one. Returns the state."""
    code = None if blow.cli_killed else trial.finish(trial.up).code
    if not (run_dirs := trial.run_dirs()):
        seen = {"state": "none", "code": code}
        assert blow.cli_killed or not list(trial.run_root.glob("[0-9l]*")), "a refused `up` left a folder or a link"
    else:
        assert len(run_dirs) == blow.runs, f"there are {len(run_dirs)} run directories"
        # Before `wait`, which completes the record.
        status = _status_from_files(trial, run_dirs[-1])
        waited = trial.run("wait", run_dirs[-1]).code
        if status["state"] not in EXIT_CODES and (blow.cli_killed or blow.runs > 1):
            status = _status_from_files(trial, run_dirs[-1])
        seen = {**status, **(status["failure"] or {})}
        wanted = EXIT_CODES.get(status["state"])
        assert waited == wanted and code in (None, wanted), f"`up` exits {code} and `wait` {waited}: {_summary(status)}"
        listed = [_summary(one) for one in trial.run("ps", "-a", "--json").json() if one["id"] == status["id"]]
        assert listed == [_summary(status)], f"`ps` says {listed}, and `status` {_summary(status)}"
    fits = any(all(seen.get(key) == value for key, value in ending.items()) for ending in blow.endings)
    assert fits, f"the ending is {_summary(seen) if run_dirs else seen}, and the fault allows {blow.endings}"
    if seen["state"] == "succeeded":
        weights_are_reached(trial, logged=trial.case.fault != "disk" and not blow.away)
    return str(seen["state"])


def weights_are_reached(trial: Trial, *, logged: bool) -> None:
    model = trial.path(LAST_MODEL, trial.nodes[0])
    assert model.exists() and model.read_bytes() == trial.reference.weights, "it succeeded without the right weights"
    for rank in trial.ranks if logged else ():
        assert trial.read(f"rank{rank}.log").endswith(trial.reference.last_line(rank)), f"rank {rank} did not finish"


def no_line_is_lost(trial: Trial, earlier: list[str]) -> list[str]:
    """The logs in the record hold what the nodes have, what they held earlier, and each step that was trained."""
    logs = [trial.read(f"rank{rank}.log") for rank in trial.ranks]
    for rank, log in enumerate(logs):
        assert log.startswith(earlier[rank]), f"rank {rank}'s log has lost its beginning"
        assert log == trial.printed(rank), f"rank {rank}'s log is not what it printed on its node"
    # The trainer never flushes stdout, but closes its own main.log just after it prints each step.
    steps = [int(step) + 1 for step in re.findall(r"s:(\d+) trl", trial.read("main.log", trial.nodes[0]))]
    missing = [step for step in steps if f"step {step:4}/" not in logs[0]]
    assert not missing, f"rank 0 trained steps {missing}, and their lines are not in its log"
    assert not steps or all("starting" in log for log in logs), "a rank trained, and its first line is not in its log"
    return logs


def _is_claimed(uuid: str) -> bool:
    try:
        descriptor = os.open(_CLAIMS / uuid, os.O_RDONLY)
    except FileNotFoundError:
        return False
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    finally:
        os.close(descriptor)
    return False


def _leftovers(trial: Trial, away: list[str]) -> list[str]:
    left = []
    for node in (node for node in trial.nodes if node.name not in away):
        # Whatever is not the bed's own, so that a process cannot hide by dropping its marks.
        commands = [" ".join(one.argv) for one in victims.processes(node)]
        left += [f"process on {node.name}: {command}" for command in commands if not _BED_PROGRAMS.match(command)]
        if trial.case.runtime == "docker":
            containers = trial.bed.docker(node.name).api.containers(all=True)
            left += [f"container on {node.name}: {one['Names'][0]}, {one['State']}" for one in containers]
        uuids = re.findall(r"GPU-\S+", node.path("/etc/testbed-gpus").read_text())
        left += [f"claim on {node.name}: {uuid}" for uuid in uuids if _is_claimed(uuid)]
    if all(map(_SLURMS_OWN.match, left)) and not away and len(trial.nodes) > 1:
        left += [f"process: {command}" for command in trial.project.processes().values()]
        if trial.case.place == "slurm":
            left += [f"Slurm job {job}" for job in trial.project.host.output("squeue", "-ho", "%i").split()]
    return left


def nothing_is_left(trial: Trial, away: list[str], *, slurm_is_behind: bool = False) -> None:
    def left() -> list[str]:
        return [what for what in _leftovers(trial, away) if not (slurm_is_behind and _SLURMS_OWN.match(what))]

    wait_until(lambda: not left(), lambda: f"these to go: {left()}", _TIDY_S)


def carry_checkpoints_over(trial: Trial) -> list[Path]:
    """Returns them, oldest first."""
    saved = sorted(trial.path("", trial.nodes[0]).glob("step_*.pt" if trial.is_torch else "DONE_*"))
    for done in saved if trial.unshared else ():
        # Only rank 0 writes these, so the user has to carry them over.
        for name in [done.name] if trial.is_torch else [done.name, done.name.replace("DONE", "model") + ".bin"]:
            shutil.copy2(done.with_name(name), trial.path(name, trial.nodes[1]))
    return saved


def went_on_from_the_newest(trial: Trial, saved: list[Path]) -> None:
    for newest in saved[-1:]:
        line = f"resuming from step {int(newest.stem.partition('_')[2])}\n"
        assert line in trial.read("rank0.log"), f"it did not continue from {newest.name}"


def resume_reaches_the_weights(trial: Trial, blow: Blow, state: str) -> None:
    saved = carry_checkpoints_over(trial)
    # A stop may arrive just as the last rank exits 0.
    had_trained = any(event["stage"] == "train" and event["succeeded"] for event in trial.events("stage_ended"))
    starts = len(trial.events("stage_started"))
    trial.run("up", NAME, "--resume").expect(0)
    assert len(trial.run_dirs()) == blow.runs, "--resume made another run directory"
    assert trial.events("ended")[-1]["state"] == "succeeded", "--resume exits 0, and the record does not say succeeded"
    weights_are_reached(trial, logged=state != "succeeded" or trial.case.fault != "disk")
    if state == "succeeded":
        assert not trial.events("resumed"), "a run that had succeeded was trained again"
    elif had_trained:
        assert len(trial.events("stage_started")) == starts, "a stage that had finished was started again"
    else:
        went_on_from_the_newest(trial, saved)


def check(trial: Trial, blow: Blow) -> str:
    """Returns the state in which the fault left the run."""
    at_the_fault = [trial.printed(rank) for rank in trial.ranks]
    state = status_is_true(trial, blow)
    nothing_is_left(trial, blow.away, slurm_is_behind=blow.slurm_is_behind)
    # A full disk takes no lines, and a node that is lost cannot send its own until it is back.
    could_log = trial.case.fault != "disk" and not (trial.case.fault == "lose-node" and trial.unshared)
    logs = no_line_is_lost(trial, at_the_fault) if could_log and not blow.cuts_a_log else at_the_fault
    blow.mend()
    resume_reaches_the_weights(trial, blow, state)
    nothing_is_left(trial, [])
    if (trial.case.fault != "disk" or trial.unshared) and not blow.cuts_a_log:
        no_line_is_lost(trial, logs)
    return state
