"""Gives pasted text the meaning that it had in a shell: `~`, globs, and placeholders as a script's variables.

Each becomes an ordinary placeholder when the plan is made, so a stored plan keeps the meaning that it had.
"""

import re
from collections.abc import Collection
from typing import Any

from msgspec.structs import replace

from containerrun.config.placeholders import Scope, names_in
from containerrun.config.schema import Run, Stage
from containerrun.config.scripts import references
from containerrun.config.words import param_with_home, split_words, with_homes
from containerrun.errors import Error
from containerrun.plan.model import digest, main_stage, trainer_of

_EXPRESSION = "CR_VALUE_"
_SHELL_FORM = re.compile(r"[#!]?(\w+)(?:\[.*\])?(?:[-:+=?#%/^,@].*)?", re.DOTALL)
_SUM = re.compile(r"\w+(//?|[-+])\d[\d.]*")
_SHELLS_OWN = re.compile(
    r"\w*PATH|HOME|IFS|PWD|OLDPWD|SHELL\w*|USER|LOGNAME|E?UID|PPID|RANDOM|SECONDS|LINENO|GROUPS|HOSTNAME|ENV|LANG|TERM"
    r"|TMPDIR|PS\d|OPT(ARG|IND)|(BASH|LC_|LD_|CUDA_|CR_|MASTER_)\w*|(\w+_)?(RANK|WORLD_SIZE)|NNODES"
)
# To name one of these changes how a run resumes, or when a stage starts.
_TELLING = re.compile(r"\w*checkpoint\w*|train_tokens|steps_per_epoch|max_steps")
_OF_DATA = {
    "train_pattern": ["train"],
    "val_pattern": ["val"],
    "train_tokens": ["train"],
    "epochs": ["epochs"],
    "total_batch_size": ["total_batch_size"],
    "steps_per_epoch": ["train", "total_batch_size"],
    "max_steps": ["train", "total_batch_size"],
}


def _sets_itself(name: str, before: str) -> bool:
    """Whether the script, of which this is the text so far, has made the variable its own."""
    start = r"(?m)(?:^|[;&|{]|\b(?:then|else|do))[ \t]*(?:(?:export|local|readonly|declare)[ \t]+)?"
    before = before.replace("\\\n", " ")
    found = re.search(rf"{start}{name}=|\b(?:for|read(?: -\w+)*) {name}\b", before)
    if found and _SHELLS_OWN.fullmatch(name):
        return True
    if not (found and re.search(r"[\n;&]", before[found.end() :])):
        return False
    return bool(_TELLING.fullmatch(name)) or not re.search(r"\b(if|case|while|for)\b|&&|\|\||\(", before)


def _is_expression(source: str, known: Collection[str]) -> bool:
    """Whether `${source}` is a placeholder and not shell syntax. `${steps//2}` could be either, and is ours."""
    if _SHELL_FORM.fullmatch(source) and not _SUM.fullmatch(source):
        return source in known and not source.isidentifier()
    try:
        return source in known or all(name in (*known, "true", "false") for name in names_in(source))
    except Error:
        return False


def _with_variables(script: str, known: Collection[str], before: str = "") -> tuple[str, dict[str, str]]:
    """Returns the script and the `env` that gives it its placeholders. An expression is replaced by a variable."""
    text, position, env = "", 0, {}
    for found in references(script):
        source, form = found.text, _SHELL_FORM.fullmatch(found.text)
        name = form[1] if form else ""
        # In single quotes a lone word is meant for the program, as Hydra's are, and a line may be for another shell.
        if found.quoted and not re.search(r"\s", found.quoted):
            continue
        is_ours = name in known and not _sets_itself(name, before + script[: found.start])
        is_taken = bool(_SHELLS_OWN.fullmatch(name))
        is_replaced = (is_ours and source == name) if is_taken else _is_expression(source.strip(), known)
        if is_replaced and found.has_braces and not found.quoted:
            variable = _EXPRESSION + digest(source, 8).upper()
            env[variable] = f"${{{source}}}"
            text, position = f"{text}{script[position : found.start]}${{{variable}}}", found.end
        elif is_ours and not is_taken:
            env[name] = f"${{{name}}}"
    return text + script[position:], env


def filled_shell(stage: Stage, scope: Scope) -> str:
    """Returns `shell` with its simple placeholders filled in, so that its flags can be inspected. It is never run."""

    def written(found: re.Match[str]) -> str:
        name = found[1] or found[2]
        template = stage.env.get(name, "")
        is_placeholder = template == f"${{{name}}}" or (template and name.startswith(_EXPRESSION))
        value = scope.text(template, "shell") if is_placeholder else ""
        return value if re.fullmatch(r"([\w./,:=+-]|\$\{run_dir\})+", value) else found[0]

    return re.sub(r"\$\{(\w+)\}|\$(\w+)", written, stage.shell)


def _words(typed: Any, words: list[str]) -> list[str]:
    """Expands `~`, globs and braces in a command that was typed as a string. An array's words count as quoted."""
    return split_words(typed, expand=True) if isinstance(typed, str) and words else words


def _with_assignments(stage: Stage) -> Stage:
    """Moves a leading `NAME=value` into `env`. CUDA_VISIBLE_DEVICES stays, for pre-flight to refuse."""
    words, env = list(stage.command), dict(stage.env)
    while words[1:] and re.match(r"(?!CUDA_VISIBLE_DEVICES=)[A-Za-z_]\w*=", words[0]):
        name, _, value = words.pop(0).partition("=")
        env[name] = value
    if words and words[0] in ("cd", "export", "source", ".", "set", "ulimit", "module"):
        raise Error(f"command: `{words[0]}` means something only to a shell. Use `shell` instead of `command`.")
    return replace(stage, command=words, env=env)


def as_in_shell(config: Run, stage_tables: list[dict[str, Any]], table: dict[str, Any], scope: Scope) -> Run:
    """Rewrites a run's commands, scripts and params. The tables are those that `config` was read from."""
    lacking = {name for name, keys in _OF_DATA.items() if not all(getattr(config.data, key, None) for key in keys)}
    known = ({*scope.builtins} - lacking | {*config.params}) - {*config.pass_env}
    build, main = config.build, main_stage(config.stages)
    of_build: dict[str, str] = {}
    if build:
        shell, of_build = _with_variables(build.shell, known, main.prelude + "\n")
        build = replace(build, shell=shell, command=_words(table["build"].get("command"), build.command))

    def converted(stage: Stage, typed: dict[str, Any]) -> Stage:
        prelude, of_prelude = _with_variables(stage.prelude, known)
        shell, of_shell = _with_variables(stage.shell, known, stage.prelude + "\n")
        ready, of_ready = _with_variables(stage.ready, known, stage.prelude + "\n")
        env = of_prelude | of_shell | of_ready | (of_build if stage is main else {})
        env |= {name: with_homes(value) for name, value in stage.env.items()}
        stage = replace(stage, prelude=prelude, shell=shell, ready=ready, env=env)
        if trainer_of(stage).name != "llmc":  # it takes one pattern a flag, and matches that itself
            words = {key: _words(typed.get(key), getattr(stage, key)) for key in ("command", "resume_args")}
            stage = replace(stage, **words)
        return _with_assignments(stage)

    params = {name: param_with_home(value) for name, value in config.params.items()}
    return replace(config, params=params, build=build, stages=list(map(converted, config.stages, stage_tables)))
