"""Stores the variables that a run inherited when it started, for a resume or for a driver that adopts the run.

Any may hold a secret that nobody has called one. So apart from the search paths, only 16 bits of a salted hash are
stored, which tell that a value has changed, and fit countless others.
"""

import json
import os
import re
from pathlib import Path
from typing import NamedTuple

from containerrun.log import passed_over
from containerrun.plan.model import digest
from containerrun.record.layout import RunDir, write_whole
from containerrun.secrets.shapes import in_value

_SEARCH_PATHS = (
    *("PATH", "LD_LIBRARY_PATH", "PYTHONPATH", "PYTHONHOME", "CUDA_HOME"),
    *("VIRTUAL_ENV", "UV_PROJECT_ENVIRONMENT", "CONDA_PREFIX", "CONDA_DEFAULT_ENV"),
)
_OF_THE_SESSION = re.compile(
    r"""_ | _[A-Z_]\w* | __\w+ | (OLD)?PWD | SHLVL | SHELL | USER(NAME)? | LOGNAME | HOST(NAME)? | MAIL\w* | MOTD_\w+
    | \w*TERM(INAL)?(_\w+|CAP|INFO\w*)? | COLUMNS | LINES | \w*COLOR\w* | PS[0-4] | PROMPT\w* | \w+_PROMPT\w* | HIST\w+
    | LESS\w* | \w*PAGER | EDITOR | VISUAL | BROWSER | LANG(UAGE)? | LC_\w+ | TZ | \w*DISPLAY | XAUTHORITY | WINDOW\w*
    | STY | TTY | KRB5CCNAME | INVOCATION_ID | JOURNAL_STREAM | MANAGERPID | ENVIRONMENT | GIT_ASKPASS | BASH_FUNC_.+
    | (SSH|TMUX|XDG|DBUS|GPG|GNOME|KDE|KONSOLE|GTK|GDM|GIO|QT|VTE|VSCODE|KITTY|ALACRITTY|WEZTERM|ITERM|WT|WSL|ZELLIJ
       |BYOBU|STARSHIP|ATUIN|DIRENV|SUDO|SYSTEMD|DESKTOP|SESSION|JPY|SLURMD?|SRUN|SBATCH|PMIX?|CONTAINERRUN)(_\w*)?
    | (CUDA|ROCR)_VISIBLE_DEVICES | GPU_DEVICE_ORDINAL | ZE_AFFINITY_MASK | \w+_(SESSION(_ID)?|PID|SOCK(ET)?)""",
    re.VERBOSE,
)


class Variables(NamedTuple):
    paths: dict[str, str | None]
    marks: dict[str, str]


def is_session_variable(name: str) -> bool:
    """Tell whether a variable describes a login, a terminal or a job, and so differs between any two shells."""
    return bool(_OF_THE_SESSION.fullmatch(name)) and name != "_GLIBCXX_USE_CXX11_ABI"


def _file(run: RunDir) -> Path:
    return run.private / "variables.json"


def _paths(run: RunDir) -> dict[str, str | None]:
    return {name: os.environ.get(name) for name in _SEARCH_PATHS if name not in run.plan.config.pass_env}


def write_paths(run: RunDir) -> None:
    """Store where this driver finds its programs and libraries, for one that adopts the run."""
    with passed_over(OSError):
        write_whole(run.search_paths, json.dumps(_paths(run)))


def read_paths(run: RunDir) -> dict[str, str | None]:
    """Read the stored search paths. None is for a variable that was not set."""
    with passed_over(OSError, ValueError):
        stored = json.loads(run.search_paths.read_text())
        return {name: value for name, value in stored.items() if name in _SEARCH_PATHS}
    return {}


def _now(run: RunDir) -> Variables:
    config = run.plan.config
    # What the file names is settled there. A secret may be renewed, so only its presence counts.
    own = {*config.pass_env, *config.notify, *run.plan.environment}
    return Variables(
        {name: value for name, value in _paths(run).items() if not in_value(name, value or "")},
        {
            name: "" if in_value(name, value) else digest(f"{run.plan.uid}\0{name}\0{value}", 4)
            for name, value in os.environ.items()
            if not (is_session_variable(name) or name in own or name in _SEARCH_PATHS)
        },
    )


def write(run: RunDir) -> None:
    """Store the variables, if any rank inherits them: one on this machine or under Slurm, with no container."""
    if not run.plan.is_remote and any(not stage.runtime_kind.is_container for stage in run.plan.stages):
        with passed_over(OSError):
            write_whole(_file(run), json.dumps(_now(run)._asdict()))


def read(run: RunDir) -> Variables | None:
    with passed_over(OSError, ValueError, TypeError):
        return Variables(**json.loads(_file(run).read_text()))
    return None


def differences(run: RunDir, first: Variables, *, with_paths: bool) -> list[str]:
    now = _now(run)
    before, after = ((found.paths if with_paths else {}) | found.marks for found in (first, now))
    names = [name for name in sorted(before | after) if before.get(name) != after.get(name)]
    names = [name for name in names if name not in (*run.plan.config.pass_env, *run.plan.environment)]
    kinds = {
        "now unset": [name for name in names if after.get(name) is None],
        "changed": [name for name in names if None not in (before.get(name), after.get(name))],
        "new": [name for name in names if before.get(name) is None],
    }
    return [f"{name} ({kind})" for kind, some in kinds.items() for name in some]
