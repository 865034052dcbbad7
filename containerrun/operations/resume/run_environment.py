"""Restores the environment that a run was started in, for a resume or a new driver.

A new driver takes the whole environment from a supervisor that runs on this machine with no container. Otherwise only
the search paths are known, and the other variables are those of the command that adopts the run.
"""

import base64
import os

from containerrun.errors import Error, Findings
from containerrun.log import passed_over
from containerrun.machines.ssh import SshMachine
from containerrun.nodes.runtimes.base import RUN_VARIABLE
from containerrun.record import events, variables
from containerrun.record.history import History
from containerrun.record.layout import RunDir
from containerrun.record.processes import read_proc
from containerrun.secrets import hiding
from containerrun.text import some

# These lead into a login session, and the one that started the run may be over.
_OF_THE_SESSION = ("SSH_AUTH_SOCK", "KRB5CCNAME")


def _environment(pid: int, host: str = "") -> dict[str, str]:
    ask = f"base64 </proc/{pid}/environ"
    raw = base64.b64decode(SshMachine(host, "").sh(ask)) if host else read_proc(pid, "environ")
    return {name: value for name, _, value in (entry.partition("=") for entry in os.fsdecode(raw).split("\0")) if name}


def typed_secrets(run: RunDir, history: History) -> dict[str, str]:
    """Read a live run's typed secrets back from its supervisors: they are on no disk, and a new driver needs them."""
    for (_, node), task in history.tasks.items():
        with passed_over(Error):
            host = run.plan.hosts[node] if run.plan.is_remote else ""
            found = _environment(task.process.pid, host) if task.process else {}
            found = {name.removeprefix("APPTAINERENV_"): value for name, value in found.items()}
            if found.get(RUN_VARIABLE) == run.plan.uid:  # else its pid has gone to another
                return {name: value for name, value in found.items() if name.startswith(hiding.PREFIX)}
    return {}


def _of_a_supervisor(run: RunDir, history: History) -> dict[str, str]:
    """Read the whole environment of a supervisor that runs here with no container, if there is one."""
    for (stage, _), task in () if run.plan.is_remote else history.tasks.items():
        if task.process and not run.plan.stage(stage).runtime_kind.is_container:
            found = _environment(task.process.pid)
            if task.process.is_alive:  # asked afterwards, as its pid may have gone to another
                return found
    return {}


def _with_stored_paths(stored: dict[str, str | None]) -> dict[str, str]:
    # The driver itself needs ssh, which may be elsewhere on this machine.
    folders = os.pathsep.join(filter(None, [stored.get("PATH"), os.environ.get("PATH", os.defpath)])).split(os.pathsep)
    merged = {**os.environ, **stored, "PATH": os.pathsep.join(dict.fromkeys(folders))}
    return {name: value for name, value in merged.items() if value is not None}


def _replace_environment(found: dict[str, str]) -> None:
    os.environ.clear()
    os.environ.update(found)


def restore(run: RunDir, history: History) -> None:
    """Give this process the run's environment. The secrets stay as the adopting command has them."""
    if found := _of_a_supervisor(run, history):
        started = history.last(events.DriverStarted)
        secrets = (started and started.secret_names) or []
        for name in (RUN_VARIABLE, *secrets):
            found.pop(name, None)
        found |= {name: os.environ[name] for name in (*secrets, *_OF_THE_SESSION) if name in os.environ}
    else:
        found = _with_stored_paths(variables.read_paths(run))
    _replace_environment(found)


def for_resume(run: RunDir, findings: Findings, *, takes_todays: bool) -> None:
    """Give this process the search paths that the run started with, and say which other variables differ."""
    if not (first := variables.read(run)):
        return
    if not takes_todays and (moved := [name for name, value in first.paths.items() if os.environ.get(name) != value]):
        findings.warn(f"the run goes on with its own {', '.join(moved)}. To take this shell's, add --allow-changes.")
        _replace_environment(_with_stored_paths(first.paths))
    if differing := variables.differences(run, first, with_paths=takes_todays):
        findings.warn(
            f"the run started with other variables than this shell's: {some(differing, 20)}. "
            "If it reads one, set that as it was, or put it in `env`."
        )
