"""Copies the last attempt's models aside, before an attempt that starts over can save over them."""

import glob
import os
import re
from collections import defaultdict
from itertools import islice
from shlex import join, quote

from containerrun.checkpoints.choosing import Checkpoints
from containerrun.checkpoints.reported import seen_saves
from containerrun.checkpoints.saves import written_models
from containerrun.config.schema import Stage
from containerrun.errors import Error, NoUsableCheckpoint, Unreachable
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.plan.model import trainer_of
from containerrun.plan.paths import is_within
from containerrun.record import events
from containerrun.record.history import History
from containerrun.record.layout import RunDir
from containerrun.record.steps import read_marks
from containerrun.trainers.base import Checkpoint
from containerrun.trainers.files import File, Files
from containerrun.trainers.wholeness import is_whole

# A shard's or a rank's number names a part of one save, and any other number tells saves apart.
_NUMBER = re.compile(
    r"(\d+[-_]of[-_]\d+|(?:rank|shard|part|rng_state|fold|seed)[-_=]?\d+|__\d+_\d+|(?<=\d_)\d{5}\b)|\d+"
)
_COPY_SECONDS = 4 * 3600
_WAYS_ON = "Make room and resume, or set resumes_itself = true if the script goes on from its own checkpoint."


def newest_of_each_series(models: list[File], files: Files) -> list[File]:
    """Picks from `models`, oldest first. best.pt and last.pt are two series; step_10.pt and step_20.pt are one."""
    series = defaultdict(list)
    for file in models:
        series[_NUMBER.sub(lambda number: number[1] or "#", file.path)].append(file)
    newest: list[File] = []
    for members in series.values():
        whole = list(islice((file for file in reversed(members) if is_whole(file, files) is not False), 2))
        # Unless its format proves the last one whole, the one before it is taken too.
        newest += whole[:1] if whole and is_whole(whole[0], files) else whole
    return newest


def _place(run: RunDir, attempt: int | str, path: str) -> str:
    return f"{run.set_aside}/attempt{attempt}/{path.removeprefix(f'{run.path}/').removeprefix('code/').lstrip('/')}"


def _has_copy(run: RunDir, file: File, files: Files) -> bool:
    """Tells whether the file was set aside already, before an attempt that then saved nothing."""
    pattern = glob.escape(_place(run, "\0", file.path)).replace("\0", "*")
    return any(copy.size == file.size and abs(copy.modified - file.modified) < 1e-3 for copy in files.glob(pattern))


def _parts_of(checkpoint: Checkpoint, files: Files) -> list[File]:
    patterns = [glob.escape(path) + below for path in checkpoint.files for below in ("", "/**")]
    return [file for pattern in patterns for file in files.glob(pattern)]


def _without_copy(run: RunDir, found: list[File], files: Files) -> list[File]:
    by_path = {file.path: file for file in found if not file.is_folder}
    return [file for file in by_path.values() if not _has_copy(run, file, files)]


def _at_risk(run: RunDir, history: History, stage: Stage, checkpoints: Checkpoints, machine: Machine) -> list[File]:
    models = newest_of_each_series(written_models(run, history, stage, machine, if_in_doubt=True), machine)
    models += [file for checkpoint in checkpoints.own()[-1:] for file in _parts_of(checkpoint, machine)]
    return _without_copy(run, models, machine)


def _check_room(run: RunDir, machine: Machine, files: list[File]) -> None:
    needed = sum(file.size for file in files)
    free = machine.sh(f"df -Pk {quote(str(run.path))} 2>/dev/null | awk 'END {{ print $4 }}'").strip()
    if free.isdecimal() and int(free) * 1024 < needed:
        raise NoUsableCheckpoint(
            f"the next attempt could save over {files[-1].path}, and {run.path} has no room for a copy, which takes "
            f"{-(-needed >> 20):,} MiB. {_WAYS_ON}"
        )


def _check_saves_are_seen(run: RunDir, history: History, stage: Stage, machines: list[Machine]) -> None:
    """Refuses to start from step 0 only because the checkpoint is on another host's disk."""
    saves = [save.path for save in seen_saves(run, stage, machines[0]) if not save.path.endswith("/")]
    elsewhere = [path for path in saves if not is_within(os.path.realpath(path), os.path.realpath(run.path))]
    has_moved = history.last(events.HostReplaced) or len(history.of_kind(events.AllocationEntered)) > 1
    if not (elsewhere and (stage.resumes_itself or has_moved)):
        return
    if not any(written_models(run, history, stage, machine) for machine in machines):
        raise NoUsableCheckpoint(
            f"cannot resume: this run saved {elsewhere[-1]}, which cannot be found on "
            f"{machines[0].host or 'this machine'}. Copy it there and resume, or start afresh without --resume."
        )


def check_can_start_over(
    run: RunDir, history: History, stage: Stage, checkpoints: Checkpoints, machines: list[Machine]
) -> None:
    """Raises Error where `set_aside` would."""
    _check_saves_are_seen(run, history, stage, machines)
    for machine in () if stage.resumes_itself else machines:
        if files := _at_risk(run, history, stage, checkpoints, machine):
            _check_room(run, machine, files)


def _copy(run: RunDir, history: History, machine: Machine, files: list[File]) -> None:
    _check_room(run, machine, files)
    for file in files:
        place = _place(run, history.attempt - 1, file.path)
        names = join([file.path, place, os.path.dirname(place)])
        script = """mkdir -p "$3" && { cp -p --reflink=auto "$1" "$2.part" 2>/dev/null || cp -p "$1" "$2.part"; } &&
            mv "$2.part" "$2" || { rm -f "$2.part"; exit 1; }"""
        try:
            machine.sh(f"set -- {names}\n{script}", _COPY_SECONDS)
        except Unreachable:
            raise
        except Error as error:
            problem = f"the next attempt could save over {file.path}, and no copy could be set aside: {error}"
            raise NoUsableCheckpoint(f"{problem.rstrip('.')}. {_WAYS_ON}") from None


def set_aside(run: RunDir, history: History, stage: Stage, checkpoints: Checkpoints, machines: list[Machine]) -> str:
    """Copy the newest of what earlier attempts saved. Returns what to tell the user, if there was any."""
    copied: list[File] = []
    _check_saves_are_seen(run, history, stage, machines)
    for machine in () if stage.resumes_itself else machines:
        if files := _at_risk(run, history, stage, checkpoints, machine):
            _copy(run, history, machine, files)
            copied += files
    if not copied:
        return ""
    newest = max(copied, key=lambda file: (file.size, file.modified)).path
    more = f", with {len(copied) - 1} more" * (len(copied) > 1)
    return (
        "this attempt is given no checkpoint, so it starts over unless the script finds one. The model from before it "
        f"is kept in {_place(run, history.attempt - 1, newest)}{more}. "
        "Set resume_args if the script takes a checkpoint, or resumes_itself = true if it finds its own."
    )


def _is_known_to_resume(run: RunDir, stage: Stage) -> bool:
    """Tells whether the trainer is a known one, or some attempt's log has begun at a later step than the first's."""
    if trainer_of(stage).finds_checkpoints or run.plan.assumed_for(stage).likely_trainer or stage.resumes_itself:
        return True
    firsts = [marks[0].lowest for (_, name), marks in sorted(read_marks(run).items()) if name == stage.name and marks]
    return any(first > firsts[0] for first in firsts)


def set_aside_until_resumed(
    run: RunDir, history: History, stage: Stage, checkpoint: Checkpoint, machines: list[Machine]
) -> None:
    """Copy a checkpoint such as `last.pt`, over which a script that ignores `resume_args` would save an earlier step.

    The settings say that the script resumes, so the attempt starts even if there is no room for the copy.
    """
    if checkpoint.step is not None or _is_known_to_resume(run, stage):
        return
    for machine in machines:
        if new := _without_copy(run, _parts_of(checkpoint, machine), machine):
            with passed_over(NoUsableCheckpoint):
                _copy(run, history, machine, new)
