"""Finds the scripts that a stage's command names, and reads them before the run starts."""

import ast
import os
import re
import sys
import warnings
from contextlib import suppress
from pathlib import Path

from containerrun.config.scripts import SHELL, is_python, is_shell_script, read_script
from containerrun.errors import Error
from containerrun.plan.bind import Binding

_MAY_READ = re.compile(
    r"argv|cmdline|argparse|optparse|getopt|fileinput|unittest|doctest|runpy|importlib|__import__|sys\.path"
    r"|(?<![.\w])(exec|eval)\(|torch\.(distributed\.(run|launch)|testing)"
)
_NEVER_READ = {*sys.stdlib_module_names, "torch", "torchvision", "numpy", "pandas", "scipy", "sklearn", "tqdm", "yaml"}
_MOST_SCRIPTS = 20
_SCRIPT = re.compile(r"[\w./+-]+\.(?:ba)?sh\b|(?<![\w.])\./[\w./+-]+")


def main_source(binding: Binding, words: list[str]) -> str:
    """Returns the text of the first script or module that the words name."""
    as_module = "-m" in binding.stage.launcher_args or "--module" in binding.stage.launcher_args
    for before, word in zip(["-m" * as_module, *words], words, strict=False):
        name = word.replace(".", "/") + ".py" if before == "-m" else word
        has_suffix = name.endswith((".py", ".sh"))
        if (has_suffix or name.startswith("./")) and len(name) < 256:
            text = read_script(binding.view.outside(name) or "")
            if text and (has_suffix or text.startswith("#!")):
                return text
    return ""


def shell_script(words: list[str], folder: str) -> tuple[str, str]:
    """Returns the name and text of the shell script that these words start, or nothing for another kind of program."""
    by_shell = bool(words and re.fullmatch(SHELL, os.path.basename(words[0])))
    for word in words[by_shell:]:
        if by_shell and re.fullmatch(r"-[a-z]*c", word):
            script = " ".join(words[words.index(word) + 1 :][:1])
            return f"`{words[0]} -c`", "" if "$0" in script else script
        if not (by_shell and (word.startswith("-") or word == "pipefail")):
            text = read_script(os.path.join(folder, word))
            # Other shells, such as fish and csh, read their arguments in other ways.
            return (word, text) if by_shell or ("/" in word and re.match(rf"#!.*\b{SHELL}\b", text)) else ("", "")
    return "", ""


def _without_comments(text: str) -> str:
    return re.sub(r"(?m)^\s*#.*\n?", "", text.replace("\\\n", " "))


def shell_texts(binding: Binding) -> list[str]:
    """Returns the stage's prelude, its command, and the workspace's shell scripts that these name, however deeply."""
    stage, build = binding.stage, binding.plan.config.build
    shell, words = (build.shell, build.command) if build and stage.is_build else (stage.shell, stage.command)
    with suppress(Error):
        words = [binding.scope().text(word, "") for word in words]
    texts = [_without_comments(stage.prelude), _without_comments(shell or " ".join(words))]
    seen: set[str] = set()
    folder = (binding.is_frozen and binding.view.outside(binding.view.workspace)) or binding.plan.config.workspace
    for text in texts:  # it grows
        for name in _SCRIPT.findall(text):
            # "$(dirname "$0")/setup.sh" is most often the workspace's.
            for path in {os.path.join(folder, name), os.path.join(folder, name.lstrip("/"))} - seen:
                seen.add(path)
                if len(texts) < _MOST_SCRIPTS and (script := read_script(path)) and is_shell_script(path, script):
                    texts.append(_without_comments(script))
    return texts


def _ignores_them(script: Path, seen: set[Path]) -> bool:
    """Whether neither the script nor a module beside it reads the arguments. An unknown library may read them."""
    seen.add(script)
    text = script.read_text()
    names = []
    for node in ast.walk(ast.parse(text)):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            names.append(node.module or "")
    for name in {name.partition(".")[0] for name in names}:
        module = script.with_name(f"{name}.py")
        if not ((module in seen or _ignores_them(module, seen)) if module.exists() else name in _NEVER_READ):
            return False
    return not _MAY_READ.search(text)


def python_without_arguments(words: list[str], folder: str) -> str:
    """Returns the Python script that these words start, if it is sure to ignore its arguments."""
    program, script, *_ = [*(word for word in words if word != "-u"), "", ""]
    if is_python(program) and re.fullmatch(r"[^/-].*\.py", script):
        with suppress(OSError, ValueError, SyntaxError, RecursionError), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return script * _ignores_them(Path(folder, script).resolve(), set())
    return ""
