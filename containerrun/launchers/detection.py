"""Finding a program that starts its own ranks in a command, a shell script, or a script that one of them names.

A wrong find would leave a run with one rank, so only a word that is surely run counts. What is missed here is
noticed in the rank, by trainers/in_rank/launchers.py.
"""

import os
import re
from collections.abc import Iterator, Mapping

from containerrun.config.scripts import PYTHON, is_shell_script, read_script, simple_commands

_LAUNCHER = re.compile(
    r"(torchrun|deepspeed|horovodrun|accelerate[ -]launch|(fabric|tune|colossalai) run|(llamafactory-cli|axolotl) train"
    r"|trl (sft|dpo|grpo|kto|rloo|reward)|(mpirun|mpiexec)(\.\w+)?|orterun|srun"
    r"|torch\.distributed\.(run|launch)|accelerate\.commands\.(launch|accelerate_cli launch)"
    r"|deepspeed\.launcher\.runner)( |$)"
)
_MPI = re.compile(r"mpirun|mpiexec|orterun|horovodrun|srun")
_HOST_FLAG = re.compile(r"-H$|-f$|--?(hosts?|hostfile|machinefile|rankfile)(=|$)")
_WRAPPERS = re.compile(
    r"env|exec|time|timeout|nohup|setsid|nice|ionice|chrt|taskset|numactl|stdbuf|unbuffer|srun|nsys|ncu|strace|uvx"
    r"|xvfb-run|dotenv"
)
_OF_A_WRAPPER = re.compile(r"run|profile|\d[\w.,-]*|\$.*")
_KEYWORDS = ("if", "then", "elif", "else", "do", "while", "until", "!", "{")
_RUNNERS = ("uv", "conda", "mamba", "micromamba", "poetry", "pdm", "pipenv", "pixi", "hatch", "rye")
_TAKES_A_NAME = ("-n", "--name", "-e", "-o", "-w", "--with", "--from", "--extra", "--group", "--project")
_SHELLS = ("bash", "sh", "zsh", "dash", "source", ".", "eval")
_PYTHON = re.compile(PYTHON + r"|\$\{?PY\w*\}?")
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(\+?)=(.*)", re.DOTALL)
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?:\[@\])?(?::?[-=]([^{}]*))?\}")
_DEEPEST = 8


class Programs:
    """Lists the programs that a command would start, looking through wrappers and into shell scripts."""

    def __init__(self, workspace: str, mounted_at: str, variables: Mapping[str, object] | None = None) -> None:
        self._workspace, self._mounted_at = workspace, mounted_at
        self._folders = [workspace]
        self._variables = {name: str(value) for name, value in (variables or {}).items()}
        self._opened: set[str] = set()

    def of_script(self, script: str, depth: int = 0) -> Iterator[list[str]]:
        for words in simple_commands(script) if depth < _DEEPEST else ():
            words = words[words[0] in ("export", "local", "readonly") :]
            while words and (assigned := _ASSIGNMENT.fullmatch(words[0])):
                name, appends, value = assigned.groups()
                before = self._variables.get(name, "") + " " if appends else ""
                self._variables[name], words = (before + self._expanded(value.strip("()")))[:4096], words[1:]
            yield from self.of_words(words, depth)

    def _expanded(self, word: str) -> str:
        word = re.sub(r"\$\((?:which|command -v) ([\w.]+)\)", r"\1", word)
        word = re.sub(r"\$\([^()]*\)", "$_", word)
        return _VARIABLE.sub(lambda found: self._variables.get(found[1] or found[2], found[3] or found[0]), word)

    def of_words(self, words: list[str], depth: int = 0) -> Iterator[list[str]]:
        words = [part for word in words for part in (self._expanded(word).split() if "$" in word else [word])]
        is_wrapped = False
        for number, word in enumerate(words):
            name, before, rest = os.path.basename(word), words[number - 1] * bool(number), words[number + 1 :]
            if _ASSIGNMENT.match(word) or word in _KEYWORDS or word[:1] == "-" or before in _TAKES_A_NAME:
                continue
            if name == "cd" and rest:
                self._folders.insert(0, os.path.join(self._folders[0], rest[0]))
            elif name in _SHELLS:
                yield from self._of_shell(name, rest, depth)
            elif _PYTHON.fullmatch(name):
                yield _python_program(rest) or [word]
            elif _WRAPPERS.fullmatch(name) or (name in _RUNNERS and "run" in rest[:4]):
                yield [word, *rest]
                is_wrapped = True
                continue
            elif rest[:1] != ["="]:  # as in Python that a here-document holds
                yield [word, *rest]
                if "/" in word or word.endswith(".sh"):
                    yield from self._of_file(word, depth, by_shell=False)
                if is_wrapped and (_OF_A_WRAPPER.fullmatch(word) or _may_be_value(before, word)):
                    continue
            return

    def _of_shell(self, shell: str, words: list[str], depth: int) -> Iterator[list[str]]:
        for number, word in enumerate(words):
            if shell == "eval" or re.fullmatch(r"-[a-z]*c", word):
                yield from self.of_script(" ".join(words[number + (shell != "eval") :]), depth + 1)
                return
            if word[:1] != "-" and word != "pipefail":
                yield from self._of_file(word, depth, by_shell=True)
                return

    def _of_file(self, name: str, depth: int, *, by_shell: bool) -> Iterator[list[str]]:
        # A folder that a variable holds is taken for the workspace, or for that of the script that names it.
        name = re.sub(r"^.*\$[^/]*/", "", name).removeprefix(self._mounted_at + "/")
        for path in [os.path.normpath(os.path.join(folder, name)) for folder in self._folders]:
            if path not in self._opened and (text := read_script(path)) and (by_shell or is_shell_script(path, text)):
                self._opened.add(path)
                self._folders.append(os.path.dirname(path))
                yield from self.of_script(text, depth + 1)
                return


def _may_be_value(flag: str, word: str) -> bool:
    return flag[:1] == "-" and flag != "--" and "=" not in flag and not word.endswith((".py", ".sh"))


def _python_program(words: list[str]) -> list[str]:
    """The script or module among Python's words, with its own."""
    for number, (before, word) in enumerate(zip(["", *words], words, strict=False)):
        if word[:1] != "-" and before not in ("-W", "-X"):
            return [] if before == "-c" else words[number:]
    return []


def launcher_for(programs: Iterator[list[str]], *, nodes: int, mpi_knows_nodes: bool) -> str | None:
    """Returns the `launcher` that the command needs, or None if it does not start its own ranks."""
    for words in programs:
        if _LAUNCHER.match(" ".join([name := os.path.basename(words[0]), *words[1:2]])):
            reaches_other_nodes = _MPI.match(name) and (mpi_knows_nodes or any(map(_HOST_FLAG.match, words)))
            return "once" if nodes > 1 and reaches_other_nodes else "own"
    return None
