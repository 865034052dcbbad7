"""Gives runs with `runs_per_gpu` a job to share: one of the user's that has room, or a new one."""

import math
import os
import re
from pathlib import Path
from shlex import join

import msgspec
from msgspec.structs import replace

from containerrun.backends.slurm import commands as slurm
from containerrun.backends.slurm import seats, site
from containerrun.backends.slurm.batch_script import directives, overriding_variables, request_of, script_text
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.plan.model import Plan
from containerrun.record import events, release
from containerrun.record.layout import RunDir, size_of, write_whole
from containerrun.record.privacy import make_state_folder, secret_mark

_JOB = "containerrun.backends.slurm.shared_job"
_OF_THE_TERMINAL = re.compile(r"_|(OLD)?PWD|SHLVL|COLUMNS|LINES|TERM|(SSH|XDG_SESSION|TMUX)\w*")
_MOST_TIME_USED = 0.05
"""A run joins a job only if it will have nearly all the time that it asked for."""


def _open_jobs(plan: Plan) -> Path:
    """Name the list of the jobs that the run may join: it will get their resources, and their environment."""
    request = request_of(plan, "", name="any")
    environment = sorted(item for item in os.environ.items() if not _OF_THE_TERMINAL.fullmatch(item[0]))
    kind = site.cluster_name(), request, plan.config.runs_per_gpu, environment
    return make_state_folder() / "shared-jobs" / secret_mark(ascii(kind)).lstrip(".")


def _has_time(job: events.Submitted) -> bool:
    listed = slurm.Queue().find(job.job)
    if not listed or listed.uid != os.getuid() or listed.state not in ("PENDING", "RUNNING"):
        return False
    fields = slurm.describe(job.job)
    limit, used = slurm.limit_and_used(fields)
    return (used or 0) <= _MOST_TIME_USED * (limit or math.inf) and fields.get("PreemptTime", "None") == "None"


def _join(run: RunDir) -> events.Submitted | None:
    for note in sorted(_open_jobs(run.plan).glob("*.json"), key=lambda note: note.stem.zfill(12)):
        with passed_over(OSError, Error, msgspec.DecodeError):
            job = msgspec.json.decode(note.read_bytes(), type=events.Submitted)
            if not _has_time(job):
                note.unlink()
            elif seat := seats.join(Path(job.seat).parent, run, run.plan.config.runs_per_gpu):
                return replace(job, seat=str(seat), slurm_log_size=size_of(run.slurm_log))
    return None


def _submit(groups: list[list[RunDir]], name: str, array: str) -> list[events.Submitted]:
    """Submit a job for each group of runs."""
    runs = [run for group in groups for run in group]
    top, cluster = seats.new_folder(runs), site.cluster_name()
    request = request_of(runs[0].plan, str(top), name)
    if request["--output"] == str(top).replace("%", "%%"):
        request["--output"] = f"{request['--output']}/{'%a' if array else 0}/{seats.LOG}"
        request["--open-mode"] = "truncate"
    request |= {"--array": array} if array else {}
    argv = release.lasting_argv(runs[0], _JOB)
    task = '"$SLURM_ARRAY_TASK_ID"' if array else "0"
    script = script_text(directives(request), [f"exec {join([*argv, str(top)])}/{task}"])
    places = [(index, seat) for index, group in enumerate(groups) for seat in seats.fill(top / str(index), group)]
    for run in runs:
        write_whole(run.batch_script, script)
    sizes, name = [size_of(run.slurm_log) for run in runs], request["--job-name"] or ""
    job = slurm.submit(script, overriding_variables(script))
    return [
        events.Submitted(f"{job}_{index}" if array else job, size, cluster, name, os.getuid(), str(seat))
        for (index, seat), size in zip(places, sizes, strict=True)
    ]


def submit_one(run: RunDir) -> events.Submitted:
    if joined := _join(run):
        return joined
    [job] = _submit([[run]], "", "")
    with passed_over(OSError):
        (folder := _open_jobs(run.plan)).mkdir(parents=True, exist_ok=True)
        write_whole(folder / f"{job.job}.json", msgspec.json.encode(job).decode())
    return job


def submit_trials(runs: list[RunDir], parallel: int | None) -> list[events.Submitted]:
    """Submit an array of as few jobs as will hold the trials, evenly filled and in their order."""
    each = min(run.plan.config.runs_per_gpu for run in runs)
    jobs_at_once = math.ceil((parallel or 0) / each)
    count = math.ceil(len(runs) / (parallel // jobs_at_once if parallel else each))
    groups = [runs[index * len(runs) // count : (index + 1) * len(runs) // count] for index in range(count)]
    return _submit(groups, runs[0].plan.name, f"0-{count - 1}" + f"%{jobs_at_once}" * bool(parallel))


def cancel_if_unused(job: str, folder: Path) -> None:
    """Take a job that waits out of the queue once all its runs have been stopped. One that runs ends by itself."""
    taken = list(seats.taken(folder))
    if not any(seats.is_in_use(*one) for one in taken) and seats.close(folder, len(taken)):
        slurm.command(["scancel", "--state=PENDING", job])


def room_in_allocation(plan: Plan) -> int:
    """Count the runs like this one that the cards of the user's own allocation can take at a time."""
    config, cards = plan.config, os.environ.get("SLURM_GPUS_ON_NODE", "")
    assert isinstance(config.gpus, int)
    if not cards.isdecimal():  # the shell of salloc is not on a node
        with passed_over(Error):
            fields = slurm.describe(os.environ["SLURM_JOB_ID"])
            asked = re.search(r"gpu(?::[^:,=]+)??[:=](\d+)(?:,|$)", fields.get("TresPerNode", ""))
            cards = asked[1] if asked else ""
    return max(1, int(cards) // config.gpus if cards.isdecimal() else 1) * config.runs_per_gpu
