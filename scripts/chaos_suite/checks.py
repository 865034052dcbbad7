"""What a user relies on, judged from the trainers' ledger and the disk. Each check has a name."""

import hashlib
import os
import re
import shlex
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any

from chaos_suite import story, workspace
from chaos_suite.ledger import Line
from chaos_suite.story import of_kind
from chaos_suite.trial import Blow, Ending, Trial, run_key

CHECKS = {
    "checkpoints": "No whole checkpoint, of any run or of the user's, was changed or lost, and no save was cut short.",
    "promotion": "The promoted run and model are those that the rule picks.",
    "code": "Each attempt ran the source as it was at `up`, which is the source in its run directory.",
    "values": "Each rank got the values as they were typed, and those are the recorded ones.",
    "secret": "Each rank got the secret, and it is in no file or output of containerrun's.",
    "healthy": "No attempt was ended without a fault or an error of its own.",
    "status": "The state, the blame and the exit code are what happened.",
    "resume": "A retry or resume is made, and goes on from the newest whole checkpoint if the script can.",
    "logs": "Each step that was printed is in the log.",
    "nothing-left": "No process, container, job or claim is left.",
}
EXIT_CODES = {"succeeded": 0, "failed": 1, "lost": 1, "stopped": 130}
Status = dict[str, Any]
_TIDY_S = 90
_NOT_READ = ("ballast", "image")
"""What fills a disk, and a file system that is read where it is mounted."""


def _files(trial: Trial) -> Iterator[tuple[Path, bytes]]:
    for top in trial.folders():
        for folder, _, names in os.walk(top):
            for path in (Path(folder, name) for name in names):
                with suppress(OSError):
                    if not path.is_symlink() and path.is_file() and path.name not in _NOT_READ:
                        yield path, path.read_bytes()


def _hash(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _model_hash(path: Path) -> str | None:
    with suppress(OSError, StopIteration):
        return _hash((next(path.glob("model.*")) if path.is_dir() else path).read_bytes())
    return None


def files_of(trial: Trial, hashes: set[str]) -> list[Path]:
    return [path for path, data in _files(trial) if _hash(data) in hashes]


def is_being_stopped(trial: Trial) -> bool:
    return any(path.stat().st_size for path in trial.path(".containerrun").glob("attempt*/*/*requests"))


def _blows(trial: Trial, run: str, tag: str, attempt: int | None = None) -> list[Blow]:
    mine = [blow for blow in trial.blows if blow.tag in ("", tag) and run.partition("/")[2] not in blow.spared]
    return [blow for blow in mine if attempt is None or attempt in blow.attempts]


def _is_place_taken(trial: Trial, run: str = "") -> bool:
    """Whether the run saves where the user or another run has. It is then right to refuse it, or to fail it."""
    is_anothers = any(line.run != run for line in trial.ledger.lines(kind="saving"))
    return trial.setup.habits.out == "absolute" and (is_anothers or trial.setup.in_the_way == "own-model")


def _says_how_to_resume(trial: Trial) -> bool:
    return bool(trial.setup.keys.keys() & {"resume_args", "resumes_itself"})


def _own_endings(trial: Trial, lines: list[Line], attempt: int) -> list[Ending]:
    """The failures that the trainer or its user have brought about."""
    now, earlier = (
        [line for line in lines if line.attempt == attempt],
        [line for line in lines if line.attempt < attempt],
    )
    endings: list[Ending] = [
        {"state": "failed", "kind": "exit", "rank": line.rank, "exit_code": int(line.fields[0])}
        for line in of_kind(now, "exit")
        if line.fields[1] in ("crash", "torn")
    ]
    if any(line.fields == ["nan"] for line in of_kind(lines, "val")):
        endings.append({"state": "failed", "kind": "nan"})
    if lines and _is_place_taken(trial, lines[0].run):
        endings.append({"state": "failed", "cause": "would-overwrite"})
    if _says_how_to_resume(trial) and of_kind(earlier, "opened") and not of_kind(now, "resumed"):
        endings.append({"state": "failed", "cause": "not-resumed"})
    return endings


def _fits(seen: dict[str, Any], endings: list[Ending]) -> bool:
    return any(all(seen.get(key) == value for key, value in ending.items()) for ending in endings)


def exit_code_fits(trial: Trial, code: int | None, status: Status | None = None) -> None:
    if status:
        wanted = EXIT_CODES.get(status["state"])
        trial.require("status", code in (None, wanted), f"the exit code is {code}, and the state {status['state']}")
    elif not trial.run_dirs():
        endings = [ending for blow in trial.blows for ending in blow.endings]
        is_due = _fits({"state": "none", "code": code}, endings) or (code == 2 and _is_place_taken(trial))
        trial.require("healthy", is_due, f"`up` exits {code} with no run: {trial.up.stderr[-400:]}")


def status_is_true(trial: Trial, status: Status) -> None:
    run, state, attempt = f"{status['name']}/{status['id']}", status["state"], status["attempt"] or 0
    lines, blows = trial.ledger.lines(run=run), _blows(trial, run, status["tag"] or "", attempt)
    told = f"{run} is {state} in attempt {attempt}" + f" ({status['failure']})" * bool(status["failure"])
    last = max((line.attempt for line in lines), default=0)
    trial.require("status", attempt >= last, f"{told}, and attempt {last} has run")
    if state == "succeeded":
        stages = {stage: part for (_, stage), part in story.attempts(lines).items()}
        trial.require("status", stages and all(map(story.is_done, stages.values())), f"{told}, and did not finish")
        trial.require(
            "status", not any(blow.killed == attempt for blow in blows), f"{told}, in which a rank was killed"
        )
        if stages and not any(blow.spoils_logs for blow in trial.blows):
            early, said = story.Outcome.of(lines).ended_early, bool(status.get("ended_early"))
            trial.require("status", said == early, f"{told}, with ended_early {said}")
    else:
        endings = [*_own_endings(trial, lines, attempt), *(ending for blow in blows for ending in blow.endings)]
        trial.require("status", _fits(status | (status["failure"] or {}), endings), f"{told}; true would be {endings}")
    named = status["checkpoint"] and _model_hash(Path(status["checkpoint"]))
    if named and trial.setup.habits.form != "ckpt" and not trial.setup.habits.torch:
        known = {line.hash for line in of_kind(lines, "saved", "written")}
        # It may have been killed between its last byte and its note of that.
        is_whole = named in known or _size(status["checkpoint"]) == workspace.MODEL_SIZE
        trial.require("status", is_whole, f"{told}, and names the torn checkpoint {status['checkpoint']}")
    _was_retried(trial, status, lines)


def _size(path: str) -> int:
    return sum(file.stat().st_size for file in ([*Path(path).glob("model.*")] or [Path(path)]))


def _was_retried(trial: Trial, status: Status, lines: list[Line]) -> None:
    failure, retries = status["failure"] or {}, trial.setup.keys.get("retries") or 0
    is_plain = failure.get("kind") in ("exit", "signal") and not failure.get("cause")
    is_watched = "unwatched" not in trial.facts and all(blow.killed or not blow.lethal for blow in trial.blows)
    if is_plain and is_watched and not _may_refuse_to_resume(trial, lines):
        trial.require(
            "resume", status["attempt"] > retries, f"attempt {status['attempt']} failed, with {retries} retries"
        )


def _may_refuse_to_resume(trial: Trial, lines: list[Line]) -> bool:
    """With nothing whole to go on from, a start from step 0 is not made unasked."""
    is_all_torn = of_kind(lines, "saving") and not story.whole(lines) and trial.setup.habits.saving != "renamed"
    return bool(is_all_torn and _says_how_to_resume(trial)) or _is_place_taken(trial, lines[0].run if lines else "")


def resume_was_taken(trial: Trial, before: Status, code: int | None, *, was_struck: bool) -> int | None:
    """Returns the exit code, or None if the resume was refused and so says nothing of the state."""
    lines = trial.ledger.lines(run=f"{before['name']}/{before['id']}")
    if before["state"] == "succeeded":
        trial.require("resume", trial.attempt() == before["attempt"], "a run that had succeeded was trained again")
    if code != 2:
        trial.facts.add("resumed")
        trial.require("resume", len(trial.run_dirs()) == 1, "--resume made another run directory")
        return code
    is_due = was_struck or _may_refuse_to_resume(trial, lines)
    trial.require("resume", is_due, f"--resume was refused: {trial.up.stderr[-400:]}")
    return None


def _went_on_from_the_newest(trial: Trial, lines: list[Line]) -> None:
    habits = trial.setup.habits
    can_resume = habits.resume == "itself" or (habits.resume == "flag" and "resume_args" in trial.setup.keys)
    earlier: list[Line] = []
    for (number, stage), attempt in story.attempts(lines).items():
        before = [line for line in earlier if line.stage == stage]
        earlier += attempt
        for line in of_kind(attempt, "resumed"):
            is_due = line.fields[2] in (line.run, trial.origins.get(line.run))
            trial.require("resume", is_due, f"{line.run} went on from {line.fields[2]}'s checkpoint")
        is_given_torn = any(line.fields[1] == "torn" for line in of_kind(attempt, "exit")) and habits.form != "ckpt"
        trial.require("resume", not is_given_torn, f"attempt {number} was given a torn checkpoint")
        saves = sorted(line.step for line in story.whole(before))
        if not (saves and can_resume and habits.out != "unmounted" and of_kind(attempt, "step", "resumed")):
            continue
        # After an attempt that failed before its first step, the checkpoint is in doubt and an older one is tried.
        doubts = number - 1 - max(line.attempt for line in of_kind(before, "step"))
        wanted, got = (
            saves[max(0, len(saves) - 1 - doubts)],
            max([0, *(line.step for line in of_kind(attempt, "resumed"))]),
        )
        trial.require("resume", got >= wanted, f"attempt {number} began at step {got}, and step {wanted} was saved")


def _none_was_harmed(trial: Trial, lines: list[Line]) -> None:
    for (number, _), attempt in story.attempts(lines).items():
        run, blows = lines[0].run, _blows(trial, lines[0].run, lines[0].tag, number)
        own = _own_endings(trial, lines, number)
        is_due = story.is_done(attempt) or own or any(blow.lethal for blow in blows)
        trial.require("healthy", is_due, f"attempt {number} of {run} was ended for no reason")
        if cut := story.cut_save(attempt):
            is_due = any(blow.cuts_saves for blow in blows) or {"cause": "would-overwrite", "state": "failed"} in own
            trial.require("checkpoints", is_due, f"attempt {number}'s save of {cut.path} was cut short")


def _checkpoints_are_kept(trial: Trial, runs: dict[str, list[Line]], hashes: set[str]) -> None:
    for path, wanted in trial.guarded.items():
        trial.require("checkpoints", _model_hash(path) == wanted, f"{path}, which was there before, is changed or gone")
    for run, lines in runs.items():
        by_rename, is_told = trial.setup.habits.saving == "renamed", "resume_args" in trial.setup.keys
        kept = story.must_survive(lines, by_rename=by_rename, is_told_to_resume=is_told)
        for line in () if run in trial.removable else kept:
            what = f"{line.path} of {run}, saved at step {line.step} of attempt {line.attempt}"
            trial.require("checkpoints", line.hash in hashes, f"{what}, is changed or gone")


def _ran_what_was_typed(trial: Trial, lines: list[Line], run_dir: Path | None) -> None:
    run, intent = lines[0].run, trial.intents.get(lines[0].run) or trial.intent(lines[0].tag)
    ran = {line.fields[0] for line in of_kind(lines, "start")} | {line.fields[2] for line in of_kind(lines, "exit")}
    trial.require("code", ran - {""} == {intent.code}, f"{run} ran other source than there was at `up`")
    if run_dir and (run_dir / "code").exists():
        trial.require("code", workspace.source_hash(trial, run_dir / "code") in ran, f"{run} records other source")
    meta = (run_dir / "host_launch_meta.txt") if run_dir else None
    is_complete = meta and meta.exists() and not any(blow.spoils_logs for blow in trial.blows)
    recorded = (
        dict(line.partition("=")[::2] for line in meta.read_text().splitlines()) if meta and is_complete else None
    )
    for line in of_kind(lines, "start"):
        _, secret, _, *words = line.fields
        trial.require("secret", secret == _hash(trial.setup.secret.given.encode()), f"{run} did not get its secret")
        got = dict(pairwise(words))
        for name, wanted in intent.values.items():
            value = got.get(f"--{name}")
            trial.require("values", value in wanted, f"{run} got {name} = {value!r}, and not {min(wanted)!r}")
            if recorded:
                trial.require("values", recorded.get(name) == value, f"{run} records {name} = {recorded.get(name)!r}")
    command = run_dir / "command_rank0.txt" if run_dir else None
    if command and recorded and command.exists() and "command" in trial.setup.keys and of_kind(lines, "start"):
        said = dict(pairwise(shlex.split(command.read_text())))
        is_same = all(said.get(f"--{name}") == got.get(f"--{name}") for name in intent.values)
        trial.require("values", is_same, f"{run} records the command {command.read_text()}")


def _promotion_is_by_the_rule(trial: Trial, runs: dict[str, list[Line]], statuses: dict[str, Status]) -> None:
    rule = trial.setup.keys.get("promote_if")
    if rule not in (None, "always") or "objective" in trial.setup.keys:
        return
    order = {line.run: number for number, line in enumerate(trial.ledger.lines(kind="exit"))}
    picked: dict[tuple[str, str], story.Outcome | None] = {}
    for run in sorted(runs, key=lambda run: order.get(run, 0)):
        lines, identity = runs[run], (run.partition("/")[0], runs[run][0].tag)
        last = [*story.attempts(lines).values()][-1]
        has_succeeded = statuses[run]["state"] == "succeeded" if run in statuses else story.is_done(last)
        new, old = story.Outcome.of(lines), picked.setdefault(identity, None)
        if has_succeeded and (rule or story.is_promoted(new, old)):
            picked[identity] = new
    for (name, tag), wanted in picked.items():
        root = next(
            (path.parent for path in trial.all_run_dirs() if run_key(path).startswith(f"{name}/")), trial.run_root
        )
        link = root / ("promoted" + f".{tag}" * bool(tag))
        got = f"{name}/{os.readlink(link)}" if link.is_symlink() else None
        trial.require("promotion", got == (wanted and wanted.run), f"{link.name} is {got}, and the rule picks {wanted}")
        pattern = re.compile(re.escape("promoted_model" + f"@{tag}" * bool(tag)) + r"(\.[a-z]+)?")
        models = [_model_hash(path) for path in root.glob("promoted_model*") if pattern.fullmatch(path.name)]
        saved = [line.hash for line in of_kind(runs[wanted.run], "saved")][-1:] if wanted else []
        if got == (wanted and wanted.run) and (
            models or ("checkpoint_glob" in trial.setup.keys and not trial.unshared)
        ):
            trial.require("promotion", models == saved, f"promoted_model is not the last save of {got}")


def _secret_is_nowhere(trial: Trial, files: list[tuple[Path, bytes]]) -> None:
    """The user's own bytes may have it: their files, a frozen copy of runs.toml, and what a rank has printed.

    So may Slurm's own record of a job's environment, which is how any variable reaches a job that waits.
    """
    if not (secret := trial.setup.secret.value):
        return
    own, printed = (trial.project.dir / "runs.toml").read_bytes(), f"the server refused {trial.setup.secret.given}"
    for path, data in files:
        if secret.encode() in data:
            is_printed = re.fullmatch(r"rank\d+\.log", path.name)
            rest = data.replace(printed.encode(), b"") if is_printed else data
            is_users = data == own or (path.name, path.parent.name) == ("keys.env", trial.project.dir.name)
            is_users |= path.match("spool/slurmctld/hash.*/job.*/environment")
            trial.require("secret", is_users or secret.encode() not in rest, f"it is in {path}")
    for command in trial.commands:
        # An attached command relays rank 0's log as its stdout.
        said = command.stdout.replace(printed, "") + command.stderr
        trial.require("secret", secret not in said, f"`{command.argv[1]}` printed it")


def _no_line_is_lost(trial: Trial, lines: list[Line], run_dir: Path) -> None:
    if trial.setup.habits.talk == "silent" or any(blow.spoils_logs for blow in trial.blows):
        return
    logs = [run_dir / "rank0.log", *run_dir.glob("stages/*/rank0.log")]
    log = "".join(path.read_text(errors="replace") for path in logs if path.exists())
    steps = [line.fields[0] for line in of_kind(lines, "step")]
    missing = [
        step for step in dict.fromkeys(steps) if len(re.findall(f"step {step}/\\d+ . loss", log)) < steps.count(step)
    ]
    trial.require("logs", not missing, f"{lines[0].run} printed the steps {missing}, which are not in its log")


def nothing_is_left(trial: Trial) -> None:
    away, began = [node for blow in trial.blows for node in blow.away], time.monotonic()
    while (left := trial.leftovers(away)) and (waited := time.monotonic() - began) < _TIDY_S:
        time.sleep(min(2, 0.05 + waited / 3))
    trial.require("nothing-left", not left, "; ".join(left))


def between_starts(trial: Trial, code: int | None) -> Status:
    """Check the newest run before it is resumed, and return its status."""
    status = trial.status_of(trial.run_dirs()[-1])
    exit_code_fits(trial, code, status)
    status_is_true(trial, status)
    nothing_is_left(trial)
    return status


def everything(trial: Trial, code: int | None = None) -> None:
    """Judge all the runs, when none is live. `code` is what the command that followed the newest has exited with."""
    nothing_is_left(trial)
    if any(blow.away for blow in trial.blows):
        trial.mend()
        for run_dir in trial.run_dirs():
            trial.run("down", run_dir)  # which tidies a node that has come back
        nothing_is_left(trial)
    run_dirs = {run_key(path): path for path in trial.all_run_dirs()}
    listed = trial.run("ps", "-a", "--json").json() if run_dirs else []
    statuses = {f"{status['name']}/{status['id']}": status for status in listed}
    trial.require("status", statuses.keys() == run_dirs.keys(), f"`ps` lists {[*statuses]}, of {[*run_dirs]}")
    if code is not None or trial.case.fault:
        exit_code_fits(trial, code, next((statuses.get(run_key(path)) for path in trial.run_dirs()[-1:]), None))
    for status in statuses.values():
        status_is_true(trial, status)

    runs, files = story.by_run(trial.ledger.lines()), list(_files(trial))
    for run, lines in runs.items():
        _none_was_harmed(trial, lines)
        _went_on_from_the_newest(trial, lines)
        _ran_what_was_typed(trial, lines, run_dirs.get(run))
        if run in run_dirs:
            _no_line_is_lost(trial, lines, run_dirs[run])
    _checkpoints_are_kept(trial, runs, {_hash(data) for _, data in files})
    _promotion_is_by_the_rule(trial, runs, statuses)
    _secret_is_nowhere(trial, files)
