"""Makes the lines that choose a stage's Python on the host. scripts/python.sh chooses on the node, by its files.

The first of these wins: one that the file names, by its path, `prelude` or `env.PATH`; one that the user has
activated; the project's; one that `uv sync --frozen` makes from a uv.lock; the one on the PATH.

A run that installs gets a copy of the environment in its snapshot, for all its stages. Installs are looked for in the
run's own lines and the shell scripts that they name.
"""

import os
import re
from shlex import quote

from containerrun.config.scripts import MENTIONS_PYTHON
from containerrun.nodes.scripts import script_text
from containerrun.plan.bind import Binding
from containerrun.plan.model import launcher_of
from containerrun.plan.scripts import shell_texts
from containerrun.record.layout import RunDir

_CHOICE, _UV = (script_text(name) for name in ("python.sh", "uv.sh"))
_FLAGS = r"(?:\s+-\S+)*\s+"
_UV_INSTALLS = re.compile(rf"\buv{_FLAGS}(sync|add|remove|venv)\b|-m\s+venv\b[^\n;&|]*\s(\./)?\.venv\b")
_PIP_INSTALLS = re.compile(
    rf"\bpip[\d.]*{_FLAGS}(install|uninstall|sync)\b|\b(poetry|pdm)\s+(install|sync)\b|setup\.py\s+(develop|install)\b"
    r"|\bmaturin\s+develop\b"
)
_NAMED = re.compile(r"""(?:^|[\s;&|("']|\$PWD/|(?<![./\w])\./)(\.?\w[\w.-]*)/bin/(?:activate|pip|python)""")
_CHOOSES = re.compile(r"/bin/(activate|python)|\b(conda|mamba|micromamba|pixi|poetry|module|workon)\s")
_STARTS_PYTHON = re.compile(MENTIONS_PYTHON)
_UV_RUN = re.compile(r"\buv(?:\s+-\S+)*\s+run\b(.*)")
_SELECTION = re.compile(r"\s(--(?:extra|group|package)[ =][\w.-]+|--(?:all-(?:extras|groups|packages)|no-dev|frozen))")


def starts_python(binding: Binding, text: str) -> bool:
    """Say whether these lines of the stage, or its launcher, start Python."""
    return bool(_STARTS_PYTHON.search(text) or launcher_of(binding.stage).node_argv([], binding.topology(0)))


def installs(text: str) -> str:
    """Return `uv` if the lines change a uv project's environment, and `pip` if they change the active one."""
    return "uv" if _UV_INSTALLS.search(text) else "pip" if _PIP_INSTALLS.search(text) else ""


def _uv_check(text: str) -> str:
    """Make the flags with which `uv sync` says whether the stage's `uv run` would install anything."""
    lines = [line for line in _UV_RUN.findall(text) if "--no-sync" not in line and "--no-project" not in line]
    chosen = dict.fromkeys(flag for line in lines for flag in _SELECTION.findall(re.split(r"\.py\b|\spython", line)[0]))
    return " ".join(["--check --inexact --offline", *chosen]) if lines else ""


def guard_files(binding: Binding) -> dict[str, str]:
    """Return the files that `python_lines` needs on the node."""
    if not (binding.is_frozen and _applies(binding)):
        return {}
    return {os.path.join(_guard_folder(binding), "uv"): _UV}


def _guard_folder(binding: Binding) -> str:
    return str(RunDir(binding.facts.run_dir).python / binding.stage.name / "bin")


def _applies(binding: Binding) -> bool:
    return not binding.stage.runtime_kind.is_container and binding.plan.rules.chooses_python


def python_lines(binding: Binding) -> list[str]:
    """Make the lines that choose the Python, to run in the working directory after `env`. An image has its own."""
    if not _applies(binding):
        return []
    plan = binding.plan
    on_host = [other for other in plan.all_stages if not other.runtime_kind.is_container]
    text = "\n".join(shell_texts(binding))
    # All stages share one environment, and an earlier one may still be running when a later one installs.
    everything = "\n".join(line for other in on_host for line in shell_texts(Binding(plan, other, binding.facts)))
    named = _NAMED.search(everything)
    values = {
        "project": plan.config.workspace,
        "is_frozen": "1" * binding.is_frozen,
        "folder": named[1] if named else ".venv",
        "is_named": "1" * bool(named),
        "installs": installs(everything),
        "uv_run": _uv_check(text),
        "needs_python": "1" * (starts_python(binding, text) and not _CHOOSES.search(text)),
        "guard": _guard_folder(binding) * binding.is_frozen,
    }
    lines = [f"cr_{name}={quote(value)}" for name, value in values.items()]
    return [_CHOICE, *lines, "cr_task_name=$(uname -n).$$", "cr_choose_python"]
