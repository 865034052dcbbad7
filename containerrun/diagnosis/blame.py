"""Finds who failed first, and why, from the supervisors' journals and the ranks' logs."""

import os
import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path
from shlex import join
from typing import NamedTuple

from msgspec.structs import replace

from containerrun.config.schema import Stage
from containerrun.diagnosis import hints
from containerrun.diagnosis.error_lines import Found, read_error
from containerrun.diagnosis.progress import parser_for
from containerrun.log import passed_over
from containerrun.plan import suggested
from containerrun.plan.model import Plan
from containerrun.plan.secrets import has_secrets
from containerrun.record.history import History, read_history
from containerrun.record.journal import LAUNCHER, RUN_TIMEOUT, STAGE_TIMEOUT, Exit, Journal
from containerrun.record.layout import RunDir, text_of
from containerrun.record.states import STOPPED, Failure, Outcome, failed
from containerrun.secrets import hiding
from containerrun.secrets.references import Secrets
from containerrun.text import duration

NOT_READY = "not-ready"
_OUR_SIGNALS = (128 + signal.SIGTERM, 128 + signal.SIGKILL)
_CANNOT_EXECUTE = 126
_LINE_LENGTH = 300
_CANNOT_RUN = (126, 127)
_MISSING_CAUSES = ("not-found", "not-executable", "old-driver", "ptx-toolchain")
_MISSING = re.compile(r"ModuleNotFoundError|ImportError|No module named|cannot open shared object")


def _on_node(run: RunDir, node: int) -> str:
    return f" on {run.plan.node_name(node)}" if run.plan.config.nodes > 1 or run.plan.is_remote else ""


def subject(run: RunDir, stage: str, node: int, rank: int | None) -> str:
    """Name the process that a message is about."""
    if run.plan.stage(stage).is_build:
        return "the build"
    who = run.plan.stage(stage).launcher if rank is None else f"rank {rank}"
    return who + _on_node(run, node) + (f" of stage {stage}" if run.plan.pipeline else "")


def service_failure(run: RunDir, stage: Stage, node: int, kind: str, what: str) -> Failure:
    rank = run.plan.ranks_of(stage, node)[0]
    log = str(run.rank_log(stage.name, rank).relative_to(run.path))
    return Failure(kind, f"service {stage.name}{_on_node(run, node)} {what}", stage.name, node, rank, log=log)


def service_ending(run: RunDir, stage: Stage, journals: dict[int, Journal], *, was_missed: bool) -> Outcome | None:
    """Describe a service that has gone with no failure in its journals. `was_missed`: a stage has stopped for it."""
    for node, journal in journals.items():
        if journal.succeeded:
            is_ready = all(each.serving for each in journals.values())
            when = "while later stages needed it" if is_ready else "before it was ready"
            failure = service_failure(run, stage, node, "exit", f"exited with code 0 {when}")
            hint = "Keep it in the foreground until it is stopped. For work that ends, use background = true."
            return failed(replace(failure, exit_code=0, hint=hint))
        if was_missed and journal.started and (journal.stopping == "signal" or not (journal.done or journal.stopping)):
            return failed(service_failure(run, stage, node, "signal", "was killed while later stages needed it"))
    return None


def skipped_text(entrypoint: str, plan: Plan) -> str:
    why = ", since it ran no command when tried without a network or GPUs" * plan.config.docker.use_entrypoint
    fix = "If the run needs it, set docker.use_entrypoint = true."
    return f"The image's entry point ({entrypoint[:200]}) was skipped{why}. {fix}"


def _with_entrypoint_hint(failure: Failure, error: str, plan: Plan, stage: str, history: History) -> Failure:
    """Mention the image's skipped entry point, if the rank's `error` says that something is missing."""
    image = history.images.get(plan.stage(stage).image_name)
    is_missing = failure.exit_code in _CANNOT_RUN or failure.cause in _MISSING_CAUSES or _MISSING.search(error)
    if not (image and image.skipped_entrypoint and is_missing):
        return failure
    hint = skipped_text(image.skipped_entrypoint, plan)
    return replace(failure, hint=f"{failure.hint or ''} {hint}".strip())


def with_hint(failure: Failure, text: str = "") -> Failure:
    """Add the hint for a message that quotes another program, and hide any secret in it."""
    found = hints.explain(f"{failure.message}\n{text}")
    failure = replace(failure, message=hiding.clean(failure.message, quoted=True))
    return replace(failure, hint=found.hint, cause=found.cause) if found and not failure.hint else failure


class _Logs(NamedTuple):
    """What a stage's processes printed in this attempt."""

    run: RunDir
    stage: str
    offsets: dict[int, int]
    secrets: Secrets | None

    def error(self, log: Path, rank: int | None) -> Found:
        parser = None if self.run.plan.stage(self.stage).is_build else parser_for(self.run, self.stage)
        return read_error(log, self.offsets.get(-1 if rank is None else rank, 0), parser)

    def explained(self, failure: Failure, found: Found) -> Failure:
        """Add the hint for the error, and the error's own line."""
        line = found.line
        checkpoint = (started.checkpoint if (started := read_history(self.run).stages.get(self.stage)) else None) or ""
        if known := hints.explain(found.context, found.error, os.path.basename(checkpoint)):
            # With no card, CUDA blames the driver.
            has_none = known.cause in ("old-driver", "no-gpus") and not self.run.plan.stage(self.stage).gpus
            failure = because(failure, "no-gpus" if has_none else known.cause)
            line = line or next((text for text in found.context.split("\n") if re.search(known.pattern, text)), "")
        elif failure.exit_code == _CANNOT_EXECUTE:
            failure = because(failure, hints.NOT_EXECUTABLE)
        failure = _with_entrypoint_hint(failure, found.error, self.run.plan, self.stage, read_history(self.run))
        # Only the driver knows the values that the ranks were given. SIGKILL comes from outside, whatever was printed.
        if (self.secrets is None and has_secrets(self.run.plan)) or failure.signal == "SIGKILL":
            return failure
        line = " ".join(hiding.clean(line, quoted=True).split())
        line = line if len(line) <= _LINE_LENGTH else line[: _LINE_LENGTH - 3] + "..."
        return replace(failure, message=f"{failure.message}: {line}") if line else failure


def completed(run: RunDir, failure: Failure) -> Failure:
    """Name a full disk, and make a hint's commands mean this run from any folder, and after later runs."""
    with passed_over(OSError):
        # A full disk keeps the message that would say so out of a log, and dash calls it an I/O error.
        if failure.cause in (None, hints.IO_ERROR) and shutil.disk_usage(run.path).free < 1 << 18:
            failure = because(failure, hints.DISK)
    stage = ["--stage", failure.stage] if failure.stage and run.plan.pipeline else []
    logs = join(["containerrun", "logs", str(run.path), *stage, "--all"])
    prune = suggested.command(run.plan.file, "prune", "--checkpoints", anywhere=True)
    return replace(
        failure, hint=failure.hint and failure.hint.replace(hints.PRUNE, prune).replace(hints.ALL_LOGS, logs)
    )


def because(failure: Failure, cause: str) -> Failure:
    return replace(failure, hint=hints.signature(cause).hint, cause=cause)


def timed_out(plan: Plan, stage: str | None, *, of_stage: bool) -> Outcome:
    """Describe the end of an attempt that has reached the run's `timeout`, or that of the stage."""
    what, limit = "the run", plan.config.timeout
    if of_stage and stage:
        what, limit = f"stage {stage}", plan.stage(stage).timeout
    hint = "Raise `timeout`, or resume for as long again."
    return failed(Failure("timeout", f"{what} took over its timeout of {duration(limit)}", stage, hint=hint))


def _signal_name(code: int | None) -> str | None:
    with suppress(ValueError):
        return signal.Signals((code or 0) - 128).name
    return None


def _exit_failure(logs: _Logs, node: int, end: Exit, oom: bool) -> tuple[Failure, Found]:
    run, stage = logs.run, logs.stage
    is_build = run.plan.stage(stage).is_build
    rank = None if end.who == LAUNCHER or is_build else int(end.who)
    log = run.launcher_log(stage, node) if end.who == LAUNCHER else run.rank_log(stage, int(end.who))
    name = _signal_name(end.code)
    how = f"was killed by {name} (exit code {end.code})" if name else f"exited with code {end.code}"
    how = "was killed for using too much memory (exit code 137)" if oom else how
    how = "ended unseen: the process that watched it was killed" if end.code is None else how
    kind = "build" if is_build else "oom" if oom else "signal" if name or end.code is None else "exit"
    message = f"{subject(run, stage, node, rank)} {how}"
    shown_stage = run.plan.stage(stage).public_name
    failure = Failure(kind, message, shown_stage, node, rank, end.code, name, log=str(log.relative_to(run.path)))
    found = logs.error(log, None if end.who == LAUNCHER else int(end.who))
    return because(failure, hints.HOST_MEMORY) if oom else logs.explained(failure, found), found


def _left_its_work(logs: _Logs, node: int, who: str, command: str) -> Failure:
    run, stage = logs.run, logs.run.plan.stage(logs.stage)
    rank = int(who) if who.isdecimal() and not stage.is_build else None
    message = f"{subject(run, stage.name, node, rank)} exited 0 and left `{command}` running, whose outcome is unknown"
    hint = (
        "Run it in the foreground, without `&`, nohup or setsid, or wait for it: `wait $!`, or Popen's wait(). "
        "To get your terminal back, use `up -d`. If it is only a helper, kill it before the script ends."
    )
    if command.startswith("container "):
        message = f"the ranks exited 0 while their {command} was still at work, so it was stopped"
        hint = "Start it without -d, or use `docker wait`. If it is only a helper, stop it before the script ends."
    kind = "build" if stage.is_build else "exit"
    return Failure(kind, message, stage.public_name, node, rank, hint=hint, cause=hints.LEFT_RUNNING)


def _is_its_own(failure: Failure, found: Found, end: Exit) -> bool:
    """Tell whether an exit that came after our SIGTERM was on its way already."""
    if end.who == LAUNCHER or end.after_kill:
        return False
    crashed = failure.signal not in (None, "SIGTERM", "SIGINT") or failure.cause is not None
    return crashed or found.raised or end.code not in (1, 130, *_OUR_SIGNALS)


def _raised_first(logs: _Logs, journals: dict[int, Journal]) -> list[Failure]:
    """Find the ranks that we ended as they died of an exception: Python hangs up on its peers before it exits."""
    run, stage, failures = logs.run, logs.stage, []
    for node, journal in journals.items():
        for end in journal.exits:
            if end.who != LAUNCHER and end.after_term and end.code in _OUR_SIGNALS:
                rank = int(end.who)
                log = run.rank_log(stage, rank)
                found = logs.error(log, rank)
                message = f"{subject(run, stage, node, rank)} raised an exception, and was stopped before it had exited"
                failure = Failure("exit", message, stage, node, rank, log=str(log.relative_to(run.path)))
                if found.raised and "KeyboardInterrupt" not in found.error:
                    failures.append(logs.explained(failure, found))
    return [failure for failure in failures if failure.cause != hints.PEER_LOST]


def _vanished(logs: _Logs, node: int, attempt: int, journal: Journal) -> Failure:
    run, stage = logs.run, logs.stage
    printed = text_of(run.task(attempt, stage, node).supervisor_log)
    said = " ".join(printed.split()[-40:])
    where = f"the supervisor on {run.plan.node_name(node)}" if run.plan.config.nodes > 1 else "the supervisor"
    shown_stage = run.plan.stage(stage).public_name
    if journal.stopping == "launcher":
        log = run.launcher_log(stage, node)
        message = f"{subject(run, stage, node, None)} stopped its workers"
        failure = Failure("exit", message, stage, node, log=str(log.relative_to(run.path)))
        return logs.explained(failure, logs.error(log, None))
    if journal.stopping == "lease":
        return Failure("node_lost", f"{where} lost its Slurm job, and stopped its ranks", shown_stage, node)
    if journal.started:
        return with_hint(Failure("signal", f"{where} was killed, and its ranks with it", shown_stage, node), said)
    failure = with_hint(Failure("start", f"{where} did not start{': ' if said else ''}{said}", shown_stage, node))
    hint = "Check that the image has sh, and that the engine is on this machine, where it can see the workspace."
    if run.plan.config.docker.use_entrypoint:
        hint = f"If the image has an entry point, that may have failed: docker.use_entrypoint = false skips it. {hint}"
    return failure if failure.hint or said else replace(failure, hint=hint)


def blame(
    run: RunDir,
    stage: str,
    attempt: int,
    journals: dict[int, Journal],
    offsets: dict[int, int],
    gone: set[int],
    secrets: Secrets | None = None,
) -> Outcome | None:
    """Say why the stage failed, or None if nothing went wrong by itself. Ranks that we stopped are not failures.

    `gone` are the nodes whose supervisors had ended before we asked them to. `secrets` are those that the ranks were
    given: without them, the message of a run that has any quotes nothing.
    """
    if limits := {journal.stopping for journal in journals.values()} & {RUN_TIMEOUT, STAGE_TIMEOUT}:
        return timed_out(run.plan, run.plan.stage(stage).public_name, of_stage=RUN_TIMEOUT not in limits)
    logs = _Logs(run, stage, offsets, secrets)
    first: list[Failure] = []
    echoes: list[Failure] = []
    late: list[Failure] = []
    for node, journal in sorted(journals.items(), key=lambda item: item[1].stopped_at):
        first += [_left_its_work(logs, node, *journal.left)] if journal.left else []
        for end in journal.exits:
            if end.code == 0 or (end.code == _OUR_SIGNALS[0] and (end.after_term or journal.stopping == "signal")):
                continue
            failure, found = _exit_failure(logs, node, end, end.who in journal.out_of_memory)
            # A launcher also exits when the node that holds its rendezvous does.
            if not end.after_term:
                (echoes if failure.cause == hints.PEER_LOST or end.who == LAUNCHER else first).append(failure)
            elif failure.cause != hints.PEER_LOST and _is_its_own(failure, found, end):
                late.append(failure)
    vanished = [
        _vanished(logs, node, attempt, journal)
        for node, journal in journals.items()
        if journal.stopping in ("launcher", "lease", "supervisor") or (node in gone and not journal.done)
    ]
    if not first and any(journal.stopping == "signal" for journal in journals.values()):
        return STOPPED
    if not (first or late) and any(failure.cause == hints.PEER_LOST for failure in echoes):
        late = _raised_first(logs, journals)
    own_launcher = [failure for failure in echoes if failure.cause != hints.PEER_LOST]
    if not (failures := first or vanished or (echoes and (late or own_launcher or echoes))):
        return None
    return failed(completed(run, failures[0]))
