"""Keeps a run from going on with other code than it started with.

This matters only without a snapshot. The files are compared before the build and before each stage, on each host. What
the run itself wrote is left out, and a new file is not noticed. Where the run goes on with a warning,
git_attemptN.diff holds the changes that did run.
"""

from shlex import quote

from containerrun.backends.base import Executor
from containerrun.code.git_record import read_git_state
from containerrun.code.hashes import hashes_in_listing, hashing_line
from containerrun.code.listing import is_code
from containerrun.code.model import CODE_CHANGED, Code, LiveCode, attempts_with_this_code
from containerrun.driver.monitor import AttemptOver
from containerrun.machines.base import Machine
from containerrun.parallel import in_parallel
from containerrun.plan.suggested import start_command
from containerrun.record import event_log, events
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import Failure, failed
from containerrun.secrets.references import Secrets
from containerrun.text import printable, some

_MOST_NAMED = 100


def _on_host(run: RunDir, machine: Machine, code: LiveCode) -> tuple[events.CodeDiffers, dict[str, str]]:
    script = f"""cd {quote(run.plan.config.workspace)} 2>/dev/null || exit 0
        echo "$(git rev-parse --verify -q HEAD 2>/dev/null)"
        {hashing_line(code.names)}; true"""
    commit, *listing = machine.sh(script, 300).split("\n")
    changed = code.changed(hashes_in_listing(listing))
    return events.CodeDiffers(machine.host, list(changed), commit), changed


def _here(run: RunDir, code: LiveCode, secrets: Secrets, attempt: int) -> tuple[events.CodeDiffers, dict[str, str]]:
    config, changed = run.plan.config, code.changed()
    found = events.CodeDiffers("", list(changed), "")
    if changed and (state := read_git_state(config.workspace, config.env_file, secrets)).commit:
        run.attempt_diff(attempt).write_bytes(state.diff)
        found.commit, found.diff = state.commit, run.attempt_diff(attempt).name
    return found, changed


def _where(host: str) -> str:
    return f"on {host}: " if host else ""


def _refuse(run: RunDir, history: History, host: str, names: list[str]) -> None:
    what = f"{_where(host)}{printable(some(names))} changed since the run started"
    before = next((event.failure for event in history.of_kind(events.AttemptEnded)[-1:]), None)
    is_retry = before and history.attempts[-1].started.cause == "retry"
    message = f"{before.message.rstrip('.')}; and it is not retried, as {what}" if before and is_retry else what
    go_on = start_command(run.plan, "up", "--resume", "--new-code")
    hint = f"Restore the code and resume, or go on with today's: `{go_on}`."
    raise AttemptOver(failed(Failure("start", message, hint=hint, cause=CODE_CHANGED)))


def _warn(run: RunDir, history: History, event: events.CodeDiffers) -> None:
    """Warn of changed code, once in each attempt and for each host."""
    said = [event for event in history.since(events.AttemptStarted) if isinstance(event, events.CodeDiffers)]
    names = [printable(name) for name in event.files]
    event.files = names[:_MOST_NAMED]
    if names and all((event.host, event.files) != (other.host, other.files) for other in said):
        fix = "Its frozen copy was written to." if run.plan.config.snapshot else "To freeze it, set snapshot = true."
        message = f"{_where(event.host)}the code has changed since it was recorded: attempt {history.attempt} runs "
        event_log.append(run, event)
        event_log.append(run, events.Warned(f"{message}another version of {some(names)}. {fix}"))


def check_code(run: RunDir, executor: Executor, secrets: Secrets) -> None:
    """Warn of changed code, or raise AttemptOver if a retry, a resume or a requeue would begin with it."""
    history = read_history(run)
    if run.plan.config.snapshot:
        frozen = Code.read(run)
        names = list(filter(is_code, frozen.files))  # a build may well write over the others
        _warn(run, history, events.CodeDiffers("", frozen.altered(run.code, names), ""))
        return
    if not (code := LiveCode(run)).names:
        return
    if hosts := executor.remote.other_hosts():
        found = in_parallel(lambda machine: _on_host(run, machine, code), hosts)
    else:
        found = [_here(run, code, secrets, history.attempt)]
    has_begun = any(isinstance(event, events.StageStarted) for event in history.since(events.AttemptStarted))
    if code.is_binding and attempts_with_this_code(history) > 1 and not has_begun:
        for event, changed in found:
            if names := code.not_run_yet(changed):
                _refuse(run, history, event.host, names)
    for event, changed in found:
        code.note_as_run(changed)
        _warn(run, history, event)
