"""Who failed first, and why: from the supervisors' journals and the ranks' logs."""

import re
import shutil
import signal
from contextlib import suppress
from pathlib import Path

from containerrun.analysis import hints
from containerrun.record.history import STOPPED, Failure, Outcome
from containerrun.record.journal import LAUNCHER, Exit, Journal
from containerrun.record.layout import BUILD, RunDir, text_of
from containerrun.record.logs import read_end, screen_lines

_TRACEBACK = "Traceback (most recent call last)"
_CHAINED = re.compile("During handling of the above exception|The above exception was the direct cause")
_OUR_SIGNALS = (128 + signal.SIGTERM, 128 + signal.SIGKILL)


def relevant_lines(log: Path, not_before: int = 0, count: int = 10) -> list[str]:
    """The log's last lines, reaching back to the start of a Python traceback that ends near them."""
    lines = screen_lines(read_end(log, 1 << 17, not_before))
    start = max(0, len(lines) - count)
    tracebacks = [index for index, line in enumerate(lines) if _TRACEBACK in line]
    if tracebacks:
        first = tracebacks.pop()
        frames = [index for index in range(first, len(lines)) if 'File "' in lines[index]]
        while tracebacks and any(_CHAINED.search(line) for line in lines[max(0, first - 3) : first]):
            first = tracebacks.pop()
        if len(lines) - max(frames, default=first) < 60:
            start = min(start, first)
    return [line if len(line) < 2000 else line[:2000] + "..." for line in lines[start:]]


def with_hint(failure: Failure, text: str = "") -> Failure:
    found = hints.explain(f"{failure.message}\n{text}")
    return failure._replace(hint=found.hint, cause=found.cause) if found and not failure.hint else failure


def because(failure: Failure, cause: str) -> Failure:
    return failure._replace(hint=hints.signature(cause).hint, cause=cause)


def node_name(run: RunDir, node: int) -> str:
    hosts = run.plan.config.hosts
    return f"node {node} ({hosts[node]})" if hosts else f"node {node}"


def subject(run: RunDir, stage: str, node: int, rank: int | None) -> str:
    if stage == BUILD:
        return "the build"
    who = run.plan.stage(stage).launcher if rank is None else f"rank {rank}"
    where = f" on {node_name(run, node)}" if run.plan.config.nodes > 1 or run.plan.config.hosts else ""
    return who + where + (f" of stage {stage}" if run.plan.pipeline else "")


def _signal_name(code: int | None) -> str | None:
    with suppress(ValueError):
        return signal.Signals((code or 0) - 128).name
    return None


def _exit_failure(run: RunDir, stage: str, node: int, end: Exit, oom: bool, offsets: dict[int, int]) -> Failure:
    rank = None if end.who == LAUNCHER or stage == BUILD else int(end.who)
    log = run.launcher_log(stage, node) if end.who == LAUNCHER else run.rank_log(stage, int(end.who))
    name = _signal_name(end.code)
    how = f"was killed by {name} (exit code {end.code})" if name else f"exited with code {end.code}"
    how = "was killed for using too much memory (exit code 137)" if oom else how
    how = "ended unseen: the process that watched it was killed" if end.code is None else how
    kind = "build" if stage == BUILD else "oom" if oom else "signal" if name or end.code is None else "exit"
    message = f"{subject(run, stage, node, rank)} {how}"
    shown_stage = None if stage == BUILD else stage
    failure = Failure(kind, message, shown_stage, node, rank, end.code, name, log=str(log.relative_to(run.path)))
    if oom:
        return because(failure, hints.HOST_MEMORY)
    return with_hint(failure, "\n".join(relevant_lines(log, offsets.get(-1 if rank is None else rank, 0), 40)))


def _is_its_own(run: RunDir, failure: Failure, end: Exit, not_before: int) -> bool:
    """Whether an exit that came after our SIGTERM was on its way already."""
    if end.who == LAUNCHER or end.after_kill:
        return False
    crashed = failure.signal not in (None, "SIGTERM", "SIGINT") or failure.cause is not None
    raised = any(_TRACEBACK in line for line in relevant_lines(run.path / (failure.log or ""), not_before))
    return crashed or raised or end.code not in (1, 130, *_OUR_SIGNALS)


def _raised_first(run: RunDir, stage: str, journals: dict[int, Journal], offsets: dict[int, int]) -> list[Failure]:
    """Ranks that we ended while they were dying of an exception. Python hangs up on its peers well before it exits."""
    found = []
    for node, journal in journals.items():
        for end in journal.exits:
            if end.who != LAUNCHER and end.after_term and end.code in _OUR_SIGNALS:
                rank = int(end.who)
                log = run.rank_log(stage, rank)
                text = "\n".join(relevant_lines(log, offsets.get(rank, 0)))
                message = f"{subject(run, stage, node, rank)} raised an exception, and was stopped before it had exited"
                failure = with_hint(
                    Failure("exit", message, stage, node, rank, log=str(log.relative_to(run.path))), text
                )
                if _TRACEBACK in text and "KeyboardInterrupt" not in text and failure.cause != hints.PEER_LOST:
                    found.append(failure)
    return found


def _vanished(run: RunDir, stage: str, node: int, attempt: int, journal: Journal) -> Failure:
    said = " ".join(text_of(run.job(attempt, stage, node).supervisor_log).split()[-40:])
    where = f"the supervisor on {node_name(run, node)}" if run.plan.config.nodes > 1 else "the supervisor"
    shown_stage = None if stage == BUILD else stage
    if journal.stopping == "launcher":
        log = run.launcher_log(stage, node)
        message = f"{subject(run, stage, node, None)} stopped its workers"
        failure = Failure("exit", message, stage, node, log=str(log.relative_to(run.path)))
        return with_hint(failure, "\n".join(relevant_lines(log, count=40)))
    if journal.stopping == "lease":
        return Failure("node_lost", f"{where} lost its Slurm job, and stopped its ranks", shown_stage, node)
    if journal.started:
        return with_hint(Failure("signal", f"{where} was killed, and its ranks with it", shown_stage, node), said)
    failure = with_hint(Failure("start", f"{where} did not start{': ' if said else ''}{said}", shown_stage, node))
    hint = "Check that the image has sh, and that the engine is on this machine, where it can see the workspace."
    return failure if failure.hint or said else failure._replace(hint=hint)


def blame(
    run: RunDir, stage: str, attempt: int, journals: dict[int, Journal], offsets: dict[int, int], gone: set[int]
) -> Outcome | None:
    """Why the stage did not succeed, or None if nothing went wrong by itself. Ranks that we stopped are not failures.

    `gone` are the nodes whose supervisors had ended before we asked them to.
    """
    first: list[Failure] = []
    echoes: list[Failure] = []
    late: list[Failure] = []
    for node, journal in sorted(journals.items(), key=lambda item: item[1].stopped_at):
        for end in journal.exits:
            if end.code == 0 or (end.code == _OUR_SIGNALS[0] and (end.after_term or journal.stopping == "signal")):
                continue
            failure = _exit_failure(run, stage, node, end, end.who in journal.out_of_memory, offsets)
            # A launcher also exits when the node that holds its rendezvous does.
            if not end.after_term:
                (echoes if failure.cause == hints.PEER_LOST or end.who == LAUNCHER else first).append(failure)
            elif failure.cause != hints.PEER_LOST and _is_its_own(run, failure, end, offsets.get(failure.rank or 0, 0)):
                late.append(failure)
    vanished = [
        _vanished(run, stage, node, attempt, journal)
        for node, journal in journals.items()
        if journal.stopping in ("launcher", "lease", "supervisor") or (node in gone and not journal.done)
    ]
    if not first and any(journal.stopping == "signal" for journal in journals.values()):
        return STOPPED
    if not (first or late) and any(failure.cause == hints.PEER_LOST for failure in echoes):
        late = _raised_first(run, stage, journals, offsets)
    own_launcher = [failure for failure in echoes if failure.cause != hints.PEER_LOST]
    if not (failures := first or vanished or (echoes and (late or own_launcher or echoes))):
        return None
    failure = failures[0]
    with suppress(OSError):
        # A full disk also keeps the message that would say so out of the log.
        if not failure.cause and shutil.disk_usage(run.path).free < 1 << 18:
            failure = because(failure, hints.DISK)
    return Outcome("failed", failure)
