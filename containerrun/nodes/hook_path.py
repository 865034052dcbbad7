"""Puts the hooks on the ranks' PYTHONPATH, and keeps them there when a script sets that variable anew.

Without them a rank could save over other runs' models, and Hugging Face and Lightning would not resume.
"""

import os
import re
from shlex import quote

from containerrun.config.scripts import RUNS_PYTHON, simple_commands
from containerrun.nodes.scripts import script_text
from containerrun.plan.bind import Binding
from containerrun.plan.scripts import shell_texts

_KEEPER = "keep_hooks.sh"
_KEEP, _STAND_IN = script_text(_KEEPER), script_text("stand_in.sh")
_REPLACES = re.compile(r"(?<![\w$])PYTHONPATH=(?!\S*\$\{?PYTHONPATH\b)|\bunset\b[^\n;]*\bPYTHONPATH\b")
_ASKED_FOR = re.compile(r"\b(?:command\s+-v|which|type|hash)\s+(\w[\w.-]*)")


def _programs(text: str) -> set[str]:
    """Name the programs that may be started with a PYTHONPATH that bash never has, as in `PYTHONPATH=. python`."""
    names = set(re.findall(rf"(?<![\w./-])(?:{RUNS_PYTHON})(?![\w./-])", text))
    for words in simple_commands(text):
        if any(word.startswith("PYTHONPATH=") for word in words):
            names.update([word for word in words if "=" not in word and word not in ("env", "export")][:1])
    return {name for name in names if re.fullmatch(r"\w[\w.-]*", name)}


def hook_path(binding: Binding, folder: str) -> tuple[dict[str, str], list[str]]:
    """Return more files for the hooks' folder, by their paths in it, and the lines of job.sh that put it in use."""
    inside = binding.view.inside(folder)
    lines = [f'export PYTHONPATH={quote(inside)}"${{PYTHONPATH:+:$PYTHONPATH}}"']
    if not _REPLACES.search(text := "\n".join(shell_texts(binding))):
        return {}, lines
    stand_ins, programs = quote(os.path.join(inside, "stand-ins")), _programs(text)
    # A script that asks whether a program is installed must not find a stand-in for one that is not.
    asked_for = sorted(programs.intersection(_ASKED_FOR.findall(text)))
    lines += [f"command -v {name} >/dev/null || rm -f {stand_ins}/{name}" for name in asked_for]
    lines += [
        f'case ${{BASH_ENV-}} in */{_KEEPER}) ;; *) export CONTAINERRUN_BASH_ENV="${{BASH_ENV-}}" ;; esac',
        f"export BASH_ENV={quote(os.path.join(inside, _KEEPER))}",
        f'if chmod +x {stand_ins}/* 2>/dev/null; then PATH={stand_ins}":$PATH"; fi',
    ]
    return {_KEEPER: _KEEP} | {f"stand-ins/{name}": _STAND_IN for name in programs}, lines
