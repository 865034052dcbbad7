"""Finds out which params, ARGS and checkpoints a stage uses, and refuses what was typed but would be ignored."""

import glob
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from containerrun.config.merge import path_of
from containerrun.config.placeholders import Expression, names_in, pieces
from containerrun.config.schema import Stage
from containerrun.config.scripts import RUNS_PYTHON, SHELL, possible_paths, reads_arguments, simple_commands
from containerrun.errors import Error, Findings
from containerrun.plan.bind import Binding, Facts, stage_names, variable_name
from containerrun.plan.model import Plan, trainer_of
from containerrun.plan.scripts import python_without_arguments, shell_script

_LARGEST_SOURCE, _LARGEST_PROGRAM = 4 << 20, 256 << 20
_SOURCE = re.compile(
    r"\.(py[xi]?|ipynb|(ba|z)?sh|sbatch|slurm|ya?ml|toml|jsonnet|gin|cfg|ini|conf|mk|cmake|c|cc|cpp|cu|cuh|h|hpp|rs|go"
    r"|jl|lua|r|pl|rb|js|ts|java|scala|env)$|(^|/)(Makefile|justfile|Snakefile)$|conf[^/]*\.json$",
    re.IGNORECASE,
)
_STARTS_OTHERS = re.compile(rf"{RUNS_PYTHON}|{SHELL}|env|uv|poetry|conda|mpi\w+|make")
_SHELL_WORD = re.compile(
    r"cd|export|set|unset|source|exec|exit|wait|trap|ulimit|module|if|then|elif|else|fi|for|while|until|do|done"
    r"|.*[^\w/.-].*|\.|\d+"
)


def variables_in(content: bytes) -> frozenset[str]:
    """Finds the CR_ variables that code names. One that ends in _ starts a computed name, as in "CR_" + name."""
    found = re.findall(rb"CR_(?<![A-Z_]CR_)(?:[A-Z0-9_]+|(?=[\"'{%$*\\(.\[]))", content)
    return frozenset(name.decode() for name in found)


def _code_files(folder: str, seen: set[str]) -> Iterator[str]:
    """Yields the source files below a folder, through links, but not those of environments or run directories."""
    seen.add(os.path.realpath(folder))
    with suppress(OSError):
        entries = list(os.scandir(folder))
        if any(entry.name in ("pyvenv.cfg", "conda-meta", ".containerrun") for entry in entries):
            return
        for entry in entries:
            if entry.is_dir():
                if not re.match(r"\.|node_modules|__pycache__", entry.name) and os.path.realpath(entry) not in seen:
                    yield from _code_files(entry.path, seen)
            elif _SOURCE.search(entry.name) or ("." not in entry.name and os.access(entry, os.X_OK)):
                yield entry.path


@lru_cache(maxsize=256)  # a sweep asks for each trial
def _read_in(path: str, config_file: str) -> frozenset[str]:
    found: set[str] = set()
    for file in _code_files(path, set()) if os.path.isdir(path) else [path]:
        with suppress(OSError):
            largest = _LARGEST_PROGRAM if os.access(file, os.X_OK) else _LARGEST_SOURCE
            # The other runs of a runs.toml say nothing about this one.
            is_config = os.path.basename(file) in ("runs.toml", os.path.basename(config_file))
            if os.path.isfile(file) and os.path.getsize(file) < largest and not is_config:
                found |= variables_in(Path(file).read_bytes())
    return frozenset(found)


def _editable_folders(workspace: str) -> Iterator[str]:
    """Yields the source folders of the editable installs in the environments that the run may use."""
    homes = [f"{workspace}/.venv", os.environ.get("VIRTUAL_ENV"), os.environ.get("CONDA_PREFIX")]
    for home in filter(None, homes):
        for file in Path(home).glob("lib/python*/site-packages/*"):
            if file.name.endswith((".pth", "_finder.py")):
                with suppress(OSError):
                    yield from re.findall(r"(?m)(?:^|': ')(/[^'\n]+)", file.read_text(errors="replace"))


def variables_read(plan: Plan, words: list[str], folder: str) -> frozenset[str]:
    """Finds the CR_ variables named in the run's code, in the scripts that it starts, and on its Python's path."""
    workspace = plan.config.workspace
    searched = [os.environ.get("PYTHONPATH", ""), *(stage.env.get("PYTHONPATH", "") for stage in plan.stages)]
    places = [part for text in searched for part in text.split(":") if part] + [*_editable_folders(workspace)]
    for word in words:
        if os.path.isfile(path := os.path.normpath(os.path.join(workspace, word))):
            has_siblings = word.endswith(".py") and not path.startswith(workspace + "/")
            places.append(os.path.dirname(path) if has_siblings else os.path.join(folder, word))
    paths = {os.path.normpath(os.path.join(workspace, place)) for place in places}
    # We name every variable ourselves.
    paths = {path for path in paths if not __file__.startswith(path + "/")}
    return frozenset().union(*(_read_in(path, plan.file) for path in {folder, *paths}))


def unseen_program(stage: Stage, words: list[str], folder: str) -> str:
    """Returns a program that the stage starts and whose code cannot be searched: it is installed, or in an image."""

    def exists(*paths: str) -> bool:
        return any(os.path.exists(os.path.join(folder, path)) for path in paths)

    for before, word in zip(["", *words], words, strict=False):
        if before == "-m" and re.fullmatch(r"[A-Za-z_][\w.]*", word):
            top = word.partition(".")[0]
            if top not in ("torch", "accelerate", "deepspeed") and not exists(top, f"{top}.py", f"src/{top}"):
                return word
        elif word.endswith((".py", ".sh")) and "=" not in word:
            after_cd = glob.glob(f"*/{glob.escape(word)}", root_dir=folder)
            if not (exists(word, word.removeprefix("/workspace/")) or after_cd):
                return word
    for program, *_ in simple_commands(stage.shell) if stage.shell else [words or ["sh"]]:
        is_known = _STARTS_OTHERS.fullmatch(os.path.basename(program)) or _SHELL_WORD.fullmatch(program)
        if not (is_known or exists(program) or shutil.which(program, path=os.defpath)):
            return program
    return ""


_PARTS = {"max_steps": ["steps_per_epoch", "epochs"], "steps_per_epoch": ["train_tokens", "total_batch_size"]}


def _names(template: Any) -> Iterator[str]:
    if isinstance(template, dict):
        template = [value for key, value in template.items() if key not in ("shell", "prelude", "ready", "params")]
    for part in template if isinstance(template, list) else ():
        yield from _names(part)
    try:
        for piece in pieces(template) if isinstance(template, str) else ():
            yield from names_in(piece) if isinstance(piece, Expression) else ()
    except Error:
        return  # pre-flight reports it, with its key


def names_used(plan: Plan, stage: Stage) -> set[str]:
    """Returns the names that reach the stage's command: in placeholders, through params, or as CR_ variables."""
    params, templates = plan.config.params, [*stage.command, *stage.launcher_args, *stage.env.values()]
    variables = set(re.findall(r"\bCR_\w+", "\n".join([stage.shell, stage.prelude, *stage.command])))
    known = [*params, "checkpoint", "checkpoint_step", *stage_names(plan)]
    return _with_parts(plan, [*_names(templates), *(name for name in known if variable_name(name) in variables)])


def _with_parts(plan: Plan, names: Iterable[str]) -> set[str]:
    """Returns these names, and all those that they are worked out from."""
    params, pending = plan.config.params, list(names)
    used: set[str] = set()
    while pending:
        if (name := pending.pop()) not in used:
            used.add(name)
            pending += [*_names(params.get(name)), *_PARTS.get(name, ())]
    return used


def _words(plan: Plan, stage: Stage) -> list[str]:
    binding = Binding(plan, stage, Facts())
    return binding.words(binding.scope(), "command")


def _check_params(plan: Plan, given: list[str], folder: str, findings: Findings) -> None:
    params = plan.config.params
    assumed = [[found.args, found.resume_args, *found.env.values()] for found in plan.assumed.values()]
    named = [*_names([plan.table, assumed, [list(stage.env.values()) for stage in plan.stages]])]

    def unused(variables: Iterable[str]) -> list[str]:
        starts = tuple(variable for variable in variables if variable.endswith("_"))  # of a name that is put together
        read = [name for name in params if variable_name(name) in variables or variable_name(name).startswith(starts)]
        used = _with_parts(plan, named + read)
        return [name for name in given if name not in used]

    variables = variables_in(repr([plan.table, plan.args]).encode())
    if not unused(variables):
        return
    commands = {stage.name: _words(plan, stage) or possible_paths(stage.shell) for stage in plan.stages}
    unseen = next(filter(None, (unseen_program(stage, commands[stage.name], folder) for stage in plan.stages)), "")
    variables |= variables_read(plan, [word for words in commands.values() for word in words], folder)
    for name in unused(variables):
        variable, flag = variable_name(name), f"--{name} ${{{name}}}"
        if unseen:
            findings.warn(f"params.{name} is in no placeholder, so it counts only if {unseen} reads ${variable}.")
        else:
            findings.add(
                f"params.{name}: nothing uses it, so setting it would change nothing. Add it to the command, as in "
                f'`{flag}`. If code outside the workspace reads ${variable}, add env.{variable} = "${{{name}}}".'
            )


def _check_args(plan: Plan, folder: str, findings: Findings) -> None:
    stage = plan.main_stage
    if stage.shell:
        where, script = "`shell`", f"{stage.prelude}\n{stage.shell}"
    else:
        where, script = shell_script(_words(plan, stage), folder)
    if script and not reads_arguments(script):
        findings.add(f'ARGS: {where} never reads the words after --. Add "$@" to the line that is to get them.')
    elif not stage.shell and (name := python_without_arguments(_words(plan, stage), folder)):
        findings.add(f"ARGS: {name} never reads the words after --. Leave them out, or have it read sys.argv.")


def check_all_is_used(plan: Plan, overrides: Sequence[str], args: list[str], folder: str, findings: Findings) -> None:
    """Refuse what was typed for this run and would be dropped. `folder` has the code that will run."""
    paths = [path_of(override.partition("=")[0].strip(), plan.config.params) for override in overrides]
    with Findings().collect():  # pre-flight reports a placeholder that cannot be filled, with its key
        if given := [path[1] for path in paths if path[0] == "params" and path[1:]]:
            _check_params(plan, given, folder, findings)
        if args:
            _check_args(plan, folder, findings)


def asks_for_checkpoint(plan: Plan, stage: Stage) -> bool:
    """Whether the user's own keys, and not the trainer's defaults, pass a checkpoint to the command."""
    return bool(stage.resume_args or names_used(plan, stage) & {"checkpoint", "checkpoint_step"})


def is_told_of_checkpoint(plan: Plan, stage: Stage) -> bool:
    """Whether the stage's command is known to be told of a checkpoint."""
    if stage.is_beside:  # an evaluation is given another stage's
        return False
    assumed = plan.assumed_for(stage)
    by_trainer = trainer_of(stage).finds_checkpoints and assumed.resumes
    return by_trainer or bool(assumed.likely_trainer) or takes_checkpoint_itself(plan, stage)


def takes_checkpoint_itself(plan: Plan, stage: Stage) -> bool:
    """Tells whether the user's own keys or script see to passing the checkpoint on."""
    return plan.assumed_for(stage).reads_checkpoint_variable or asks_for_checkpoint(plan, stage)


def can_resume(plan: Plan, stage: Stage) -> bool:
    return stage.resumes_itself or is_told_of_checkpoint(plan, stage)


def has_known_checkpoints(plan: Plan, stage: Stage) -> bool:
    return bool(stage.checkpoint_glob or trainer_of(stage).finds_checkpoints or plan.assumed_for(stage).likely_trainer)


def first_to_resume(plan: Plan) -> Stage | None:
    """Returns the stage that `--from-checkpoint` is for."""
    told = [stage for stage in plan.stages if is_told_of_checkpoint(plan, stage)]
    return min(told, key=lambda stage: bool(plan.assumed_for(stage).likely_trainer), default=None)


def stages_read(plan: Plan, stage: Stage) -> list[str]:
    """Returns the stages whose `${stages.NAME.checkpoint}` this stage uses."""
    used = names_used(plan, stage)
    return [other.name for other in plan.stages if f"stages.{other.name}.checkpoint" in used]
