"""Finds which Python a stage runs on the host, and its packages, without running any line of the user's.

The hook in the ranks says. For a Python that starts without it, as with -S or its own PYTHONPATH, the command is read.
"""

import re
from pathlib import Path
from shlex import join, quote

from containerrun.config.placeholders import Late
from containerrun.config.scripts import PYTHON, RUNS_PYTHON, is_python
from containerrun.machines.base import Machine
from containerrun.machines.local import LocalMachine
from containerrun.nodes.python_choice import python_lines, starts_python
from containerrun.nodes.task import Task
from containerrun.plan.bind import BASH, Binding, Facts, Process
from containerrun.record.layout import TaskFolder
from containerrun.trainers.in_rank import packages as hook
from containerrun.trainers.in_rank.stacks import FOLDER_VARIABLE

_PYTHON = re.compile(rf"""(?:^|[\s;&|(])((?:[\w.~/+-]*/)?{PYTHON})(?=\s|$)""")
# What `starts_python` looks for, as whole words of one command, in the syntax of bash's =~.
_PYTHON_COMMAND = rf"(^|[ /])({RUNS_PYTHON})( |$)|\.py( |$)".replace(r"\d", "0-9")
_SETS_UP = r"(source|\.|eval|export|cd|module|ml|conda|mamba|micromamba|workon) "
_CHOOSES_ENVIRONMENT = re.compile(rf"(^|[\s;&|({{]){_SETS_UP}|PATH=")
_PROBE = Path(hook.__file__).read_text() + "print('\\n' + listing(), end='')"


def _interpreter(binding: Binding) -> str | None:
    """Name the stage's Python as a shell word. None in a container, whose image says, or if it runs no Python."""
    stage = binding.stage
    if stage.runtime_kind.is_container or stage.is_build:
        return None
    words = [] if stage.shell else binding.words(binding.scope(rank=0, local_rank=0, node_rank=0), "command")
    text = stage.shell or " ".join(words)
    if words and is_python(words[0]):
        return quote(words[0])
    if named := _PYTHON.search(text):
        return named[1]
    if starts_python(binding, text):
        return '"$(command -v python || command -v python3)"'
    return None


def is_asked_in_rank(binding: Binding) -> bool:
    """Say whether the stage's own lines may choose the environment, so that only its own shell can tell."""
    stage = binding.stage
    return bool((stage.prelude.strip() or _CHOOSES_ENVIRONMENT.search(stage.shell)) and _interpreter(binding))


def answer_file(folder: TaskFolder) -> str:
    return str(folder.path / "packages")


def listing_lines(binding: Binding, task: Task) -> list[str]:
    """Make the lines of job.sh that have the hook list the packages beside `answer_file`, on the first node."""
    stage = binding.stage
    if stage.runtime_kind.is_container or stage.is_build or task.node != binding.plan.nodes_of(stage)[0]:
        return []
    return [f"export {hook.FILE_VARIABLE}={quote(answer_file(task.folder))}"]


def reading_script(folder: TaskFolder) -> str:
    """Make shell lines that print the best list of packages that has been written so far."""
    endings = (f".{hook.FRAMEWORK}", f".{hook.USERS_CODE}", "", f".{hook.ANY_PYTHON}")
    files = join(answer_file(folder) + ending for ending in endings)
    return f'for file in {files}; do if [ -s "$file" ]; then echo; cat "$file"; break; fi; done'


def asking_in_rank(binding: Binding, folder: TaskFolder, process: Process) -> tuple[Process, dict[str, str]]:
    """Make the process fill `answer_file` just before it starts Python. Also returns the files that this needs."""
    stage, script = binding.stage, str(folder.path / "packages.sh")
    ask = f"unset {FOLDER_VARIABLE}; cr_list=$({_interpreter(binding)} -c {quote(_PROBE)})"
    write = f'printf "%s\\n" "$cr_list" >{quote(answer_file(folder))}'
    lines = [f"cr_list_packages() {{ ({ask} && {write}) </dev/null >/dev/null 2>&1 || :; }}"]
    if _CHOOSES_ENVIRONMENT.search(stage.shell):
        # bash runs this trap before each command. It goes off once, at the first that starts Python.
        # It leaves the user's BASH_REMATCH and $_ as they were.
        starts = "([[ $cr_next =~ $cr_starts_python && ! $cr_next =~ $cr_sets_up ]])"
        # It takes the place of the trap of keep_hooks.sh until then, and so has to do that one's work.
        fire, other = 'trap "${cr_before_command:--}" DEBUG; cr_list_packages', 'eval "${cr_before_command-}"'
        listing = f"if {starts}; then {fire}; fi"
        trap = f'{{ cr_next=$BASH_COMMAND cr_last=$_; {listing}; {other}; : "$cr_last"; }} 2>/dev/null'
        lines += [f"cr_sets_up={quote(f'^{_SETS_UP}')} cr_starts_python={quote(_PYTHON_COMMAND)}"]
        arm = f'[ -z "${{BASH_VERSION-}}" ] || {{ set +T; trap {quote(trap)} DEBUG; }}'
    else:
        arm = "cr_list_packages"
    # On the same line as what follows the prelude, so that errors keep their line numbers.
    prelude, argv = f"{stage.prelude}\n" if stage.prelude.strip() else "", list(process.argv)
    argv[len(BASH)] = f"{prelude}. {quote(script)}; {arm}; {argv[len(BASH)].removeprefix(prelude)}"
    return process._replace(argv=argv), {script: "\n".join([*lines, ""]), answer_file(folder): ""}


def _probe_script(binding: Binding, python: str) -> str:
    scope = binding.scope(rank=0, local_rank=0, node_rank=0)
    env = {name: value for name, value in binding.environment(scope, 0).items() if not isinstance(value, Late)}
    exports = " ".join(f"{name}={quote(value)}" for name, value in env.items())
    choice = python_lines(Binding(binding.plan, binding.stage, Facts()))  # as for `shell`, which makes nothing
    ask = quote("\n".join([*choice, f"exec {python} -c {quote(_PROBE)}"]))
    start = f'env cr_inherited_path="$PATH" {exports} sh -c {ask}'
    return f"cd {quote(binding.view.workspace)} && {start} </dev/null 2>/dev/null"


def probe_script(binding: Binding) -> str | None:
    """Make shell lines that list the packages, for a stage that is not asked in its rank."""
    python = _interpreter(binding)
    return _probe_script(binding, python) if python else None


def list_packages(machine: Machine, script: str) -> str:
    """Run the probe, which prints the interpreter, then `name==version` lines. Raises Error if that fails."""
    _, mark, rest = machine.sh(script, 120).rpartition("\n" + hook.MARK)
    return hook.MARK + rest if mark else ""


def _versions(text: str) -> dict[str, str]:
    return dict(line.partition("==")[::2] for line in text.replace(hook.MARK, "python==", 1).splitlines())


def package_changes(before: str, after: str, *, removed: bool = True) -> list[str]:
    old, new = _versions(before), _versions(after)
    changed = [name for name in (old | new if removed else new) if old.get(name) != new.get(name)]
    return [f"{name} {old.get(name, 'none')} -> {new.get(name, 'none')}" for name in changed]


def changes_since(before: str, binding: Binding) -> list[str]:
    """List how this machine's packages differ from a stage's record, without running the stage."""
    is_named = binding.stage.command and _PYTHON.fullmatch(binding.stage.command[0]) and not is_asked_in_rank(binding)
    was_its_own = binding.facts.run_dir in before.partition("\n")[0]
    if is_named and not was_its_own and (script := probe_script(binding)):
        return package_changes(before, list_packages(LocalMachine(), script))
    python = _versions(before).get("python", "").partition(" ")[2]
    now = list_packages(LocalMachine(), _probe_script(binding, quote(python)))
    # The stage's own lines may add folders to Python's path, so what is missing without them may not be gone.
    return package_changes(before, now, removed=False)
