"""Makes a run's crontab line, and finds what last came of it."""

import os
import shutil
import sys
from pathlib import Path
from shlex import join
from typing import NamedTuple

from containerrun.backends import transports
from containerrun.config.merge import load_run, read_runs
from containerrun.errors import Error, Findings
from containerrun.operations.cron import crontab, env_check, skipped
from containerrun.plan.draft import quick_draft
from containerrun.plan.model import Identity, Request
from containerrun.plan.secrets import refuse_typed
from containerrun.record import events, index
from containerrun.record.processes import all_pids, read_proc
from containerrun.status.observer import Observer


class Schedule(NamedTuple):
    identity: Identity
    expression: str
    line: str


def scheduled_names(file: Path) -> list[str]:
    findings = Findings()
    names = [name for name in read_runs(file, findings)[1] if load_run(file, name, (), findings).get("schedule")]
    findings.refuse()
    if not names:
        raise Error(f'no run in {file} has a `schedule`. Add one, as in schedule = "0 3 * * *".')
    return names


def _program() -> list[str]:
    """Returns the command that starts us. Links are not resolved, since they still lead to it after an upgrade."""
    is_script = os.path.basename(sys.argv[0]) == "containerrun" and os.access(sys.argv[0], os.X_OK)
    return [os.path.abspath(sys.argv[0])] if is_script else [sys.executable, "-m", "containerrun"]


def _warn_of_silence(here: env_check.Resolution, env: dict[str, str], findings: Findings) -> None:
    if not any(read_proc(pid, "comm").strip() in (b"cron", b"crond") for pid in all_pids()) and read_proc(1, "comm"):
        findings.warn("no cron daemon is running here, so nothing will start. Try `sudo systemctl enable --now cron`.")
    can_mail = env.get("MAILTO") != "" and shutil.which("sendmail", path="/usr/sbin:/usr/bin:/usr/lib")
    if here.may_hang:
        findings.warn("a run that hangs would silently hold up every later start. Set stall_timeout or timeout.")
    if not (here.has_failure_hook or can_mail):
        findings.warn("nobody will be told of a failure, as cron cannot send mail here. Set on_failure.")


def _refuse_from_outside(request: Request, argv: list[str]) -> None:
    """A cluster has no cron, and a run that is only forwarded to it cannot be planned here in cron's environment."""
    config = quick_draft(request, Findings()).plan_for_hooks().config
    if transports.address_of(config):
        line = join(argv).replace("%", r"\%")
        raise Error(
            f"schedule: this machine does not mount the cluster's volume. On one that stays on, and where kubectl "
            f"works from cron, add this line with `crontab -e`:\n  {config.schedule or '0 3 * * *'} {line}"
        )


def prepare(request: Request, wait_gpus: float | None, lines: list[str], findings: Findings) -> Schedule:
    """Returns the run's crontab line, after checking that it plans under cron as it does here."""
    identity = request.identity
    refuse_typed(request)
    env = crontab.environment(lines, identity)
    # So that `ps` and `status` in the user's shell find cron's runs.
    state_home = str(index.state_folder().parent)
    is_default = "XDG_STATE_HOME" not in env and state_home == os.path.join(env["HOME"], ".local/state")
    variables = {} if is_default else {"XDG_STATE_HOME": state_home}
    words = ["-c", identity.file, *(f"--set={override}" for override in request.overrides)]
    args = ["--", *request.args] if request.args else []
    wait = [] if wait_gpus is None else [f"--wait-gpus={wait_gpus:.0f}"]

    up = [*_program(), "up", str(identity), "--cron", *words, *wait, *args]
    _refuse_from_outside(request, up)
    here = env_check.resolve(request)
    if here.problem:
        error = Error(here.problem)
        error.code = here.code
        raise error
    if not here.schedule:
        raise Error(f'schedule: it is not set. Add it under [runs.{identity.name}], as in schedule = "0 3 * * *".')
    line = crontab.line_for(here.schedule, variables, up)
    env_check.compare_with_cron(
        here, [*_program(), "schedule", "resolve", str(identity), *words, *args], env | variables, findings
    )
    _warn_of_silence(here, env, findings)
    return Schedule(identity, here.schedule, line)


class LastOutcome(NamedTuple):
    seconds: float
    outcome: str
    detail: str


def last_outcome(identity: Identity, observer: Observer) -> LastOutcome | None:
    """Returns the outcome of the newest run, or of a later start by cron that was skipped or refused."""
    found = []
    if no_start := skipped.last_no_start(identity):
        found.append(LastOutcome(events.seconds_of(no_start.time), no_start.outcome, no_start.reason))
    if run := index.newest_indexed(identity):
        status = observer.status(run)
        refusal = status.history.passed_over
        detail = f"not promoted: {refusal}" if refusal else status.reason or ""
        if opened := status.history.last(events.Opened):
            detail = status.failure.message if status.failure else detail
            found.append(LastOutcome(opened.seconds, status.state, detail))
    return max(found, default=None)
