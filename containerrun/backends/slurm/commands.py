"""Runs Slurm's commands to submit a job, ask after it and end it."""

import os
import re
import shutil
import subprocess
import time
from collections.abc import Container, Iterable, Mapping
from typing import NamedTuple

from containerrun.errors import Error, Refusal, Unreachable
from containerrun.nodes.task_files import carry_functions

WAITING = ("PENDING", "CONFIGURING", "REQUEUED", "REQUEUE_HOLD", "REQUEUE_FED", "RESV_DEL_HOLD", "SPECIAL_EXIT")
ENDED = (
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "TIMEOUT",
    "NODE_FAIL",
    "PREEMPTED",
    "BOOT_FAIL",
    "DEADLINE",
    "OUT_OF_MEMORY",
)
DOWN = re.compile(
    "Unable to contact slurm controller|Socket timed out|Connection timed out|Zero Bytes were transmitted"
    "|configuration source|Unable to process configuration|ClusterName needs to be specified"
    "|Communication connection failure|in standby mode|Connection refused"
)
_INSIDE_A_JOB = ("SLURM_JOB_ID", "SLURM_JOBID", "SLURM_NODELIST", "SLURMD_NODENAME")
_OF_THAT_JOB = re.compile(r"(SLURMD?|SRUN|PMIX?)_\w+")
_OF_THE_SITE = re.compile(r"SLURM_(CONF\w*|JWT|CLUSTERS|TIME_FORMAT)")
_OF_THIS_MACHINE = ("CUDA_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "GPU_DEVICE_ORDINAL")


def _for_new_job(environ: Mapping[str, str]) -> dict[str, str]:
    """The environment for sbatch. A job that is submitted from inside another must not take that one's request."""
    is_inside = any(name in environ for name in _INSIDE_A_JOB)
    kept = {
        name: value
        for name, value in environ.items()
        if name not in _OF_THIS_MACHINE
        and not (is_inside and _OF_THAT_JOB.fullmatch(name) and not _OF_THE_SITE.fullmatch(name))
    }
    return kept | carry_functions(environ)


def command(argv: list[str], stdin: str = "", without: Container[str] = ()) -> str:
    """Run one of Slurm's commands. A refusal is an Error in Slurm's own words."""
    # These would change what squeue prints, or hide jobs from it.
    environ = _for_new_job(os.environ) if argv[0] == "sbatch" else os.environ
    env = {name: value for name, value in environ.items() if not name.startswith(("SQUEUE_", "SCANCEL_"))}
    env = {name: value for name, value in env.items() if name not in without}
    try:
        done = subprocess.run(argv, input=os.fsencode(stdin), capture_output=True, timeout=120, env=env)
    except FileNotFoundError:
        raise Unreachable(f"slurm: there is no {argv[0]} here. Use a login node, or add --set slurm=false.") from None
    except subprocess.TimeoutExpired:
        raise Unreachable(f"slurm: {argv[0]} got no answer. Try again when `sinfo` works.") from None
    said = os.fsdecode(done.stderr).strip()
    if done.returncode and DOWN.search(said):
        raise Unreachable(f"slurm: Slurm does not answer ({said.splitlines()[-1]}). Try again when `sinfo` works.")
    if done.returncode:
        indented = "\n".join(f"    {line}" for line in said.splitlines())
        raise Refusal(f"slurm: {argv[0]} refused:\n{indented}").saying(said, done.returncode)
    return os.fsdecode(done.stdout)


def answers() -> bool:
    """Whether a controller is up. `scontrol ping` would also fail for a backup that is down."""
    try:
        command(["squeue", "-h", "-j", os.environ["SLURM_JOB_ID"], "-o", "%i"])
    except Unreachable:
        return not shutil.which("squeue")  # with no way to ask, it is for srun to say
    except Refusal:
        pass
    return True


def submit(script: str, without: Container[str], *, test_only: bool = False) -> str:
    """Submit the script, and return the job's id. `without` are variables that sbatch must not see."""
    try:
        output = command(["sbatch", "--test-only" if test_only else "--parsable"], script, without)
    except Refusal as error:
        raise error.reworded(
            f"{error}\nCorrect the run's [slurm] table; `plan`, with the same words, prints the batch script."
        ) from None
    # A site's wrapper may add lines, or not pass --parsable on.
    ids = re.findall(r"(?m)^(?:Submitted batch job )?(\d+)(?:;\S+)?$", output)
    if not (ids or test_only):
        raise Error(f"slurm: sbatch printed no job id, but {output.strip()[-200:]!r}. Look for the job with squeue.")
    return "".join(ids[-1:])


def in_allocation() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def is_this_job(job: str | None) -> bool:
    """Whether we are inside that job. An array's task has an id of its own, and is also known as JOB_INDEX."""
    in_array = "_".join(os.environ.get(name, "") for name in ("SLURM_ARRAY_JOB_ID", "SLURM_ARRAY_TASK_ID"))
    return job in (os.environ["SLURM_JOB_ID"], in_array)


def describe(job: str) -> dict[str, str]:
    """scontrol's fields, which come before any text of the user's that might imitate them."""
    # An array's last task has the array's own id, under which all its tasks are listed.
    rows = command(["scontrol", "-o", "show", "job", job])
    own = max(0, ("\n" + rows).find(f"\nJobId={job} "))
    return dict(reversed(re.findall(r"(?:^|\s)(\w+)=(\S*)", rows[own:].partition("\nJobId=")[0])))


def seconds_of(text: str) -> float | None:
    found = re.fullmatch(r"(?:(\d+)-)?(?:(\d+):)?(\d+):(\d+)", text)
    return (
        sum(int(n) * unit for n, unit in zip(found.groups("0"), (86400, 3600, 60, 1), strict=True)) if found else None
    )


def limit_and_used(fields: dict[str, str]) -> tuple[float | None, float | None]:
    """Read a job's time limit and the time that it has run, in seconds, from what `describe` gave."""
    return seconds_of(fields.get("TimeLimit", "")), seconds_of(fields.get("RunTime", ""))


def restarts() -> int:
    """Count the times that Slurm has started this job again."""
    return int(os.environ.get("SLURM_RESTART_COUNT", 0))


class Listed(NamedTuple):
    state: str
    reason: str
    uid: int
    name: str


class Queue:
    """What squeue says. One question covers all the jobs, and it is asked less often while nothing changes."""

    def __init__(self) -> None:
        self._wanted: set[str] = set()
        self._answer: dict[str, Listed] | Unreachable = {}
        self._next_at, self._pause = 0.0, 1.0

    def expect(self, jobs: Iterable[str]) -> None:
        if new := set(jobs) - self._wanted:
            self._wanted |= new
            self.hurry()

    def hurry(self) -> None:
        self._next_at, self._pause = 0.0, 1.0

    def _ask(self) -> dict[str, Listed] | Unreachable:
        jobs = ",".join(sorted({job.partition("_")[0] for job in self._wanted}))
        try:
            rows = command(["squeue", "-h", "--array", "-t", "all", "-j", jobs, "-o", "%A|%i|%T|%U|%r|%j"])
        except Error as error:
            return {} if isinstance(error, Refusal) and "Invalid job id" in error.said else Unreachable(str(error))
        found = re.findall(r"(?m)^(\d+)\|([\d_+]+)\|(\w+)\|(\d+)\|([^|\n]*)\|(.*)$", rows)
        return {job: Listed(state, why, int(uid), name) for *ids, state, uid, why, name in found for job in ids}

    def find(self, job: str) -> Listed | None:
        """None for a job that Slurm has forgotten."""
        self.expect([job])
        if time.monotonic() >= self._next_at:
            answer = self._ask()
            self._pause = min(30.0, self._pause * 1.5) if str(answer) == str(self._answer) else 1.0
            self._answer, self._next_at = answer, time.monotonic() + self._pause
        if isinstance(self._answer, Unreachable):
            raise self._answer
        return self._answer.get(job)
