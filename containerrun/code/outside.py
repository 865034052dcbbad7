"""Finds what a project uses outside its workspace: folders above it, and packages that are installed as editable.

A guess that is too wide costs a few links. One that is too narrow is a missing file, never a write in the wrong place.
"""

import glob
import os
import re
import shutil
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

from containerrun.config.schema import Run

_GOES_UP = re.compile(
    r"(?<![\w.\\])\.\.(?=[/\"'\s;&:)]|$)|\b(?:pardir|dirname|os\.path\.split)\b|\.parent\b|\.parents\[(\d)\]"
)
_CLIMBING = re.compile(
    r"""(?:(?<![\w.])\.\.[/"'][\s,/"']*|(?<=cd )\.\./?|(?<==)\.\./?|(?:os\.(?:path\.)?)?pardir\b[\s,]*)+"""
)
_WORDS_THAT_GO_UP = ("..", "pardir", "dirname", ".parent", "path.split")
_HERE = ("cwd(", "Path()", 'Path(".")', "Path('.')", "$PWD", "$(pwd)")
_SIGNS = ("../", '".."', "'..'", '/.."', "cd ..", "=..", "pardir", "__file__", "$0", "BASH_SOURCE", *_HERE)
_OWN_PATH = re.compile(r"__file__|\$0|BASH_SOURCE")
_WORKING_FOLDER = re.compile(r"cwd\(|PWD|pwd|workspace|WORKSPACE|Path\((['\"]\.?['\"])?\)")
_ASSIGNED = re.compile(r"\s*(\w+)\s*(?::[^=]*)?=")
_NAME_IN_A_PATH = re.compile(r"(?:\.\./|[\"']/?|[})A-Z]/)([\w@+-][\w.@+-]*)")
_NAME_ABOVE = re.compile(r"(?<![\w./])(?:\./)?((?:\.\./)+[\w@+-][\w.@+-]*)")
_IMPORTED = re.compile(r"^\s*(?:from|import) (\w+)|-m\W+(\w+)", re.MULTILINE)
_QUOTED_PATH = re.compile(r"""['"](/[^'"\n]+)['"]""")
_LONGEST_LINE = 1000


class Reach(NamedTuple):
    levels: int
    """How many folders above the workspace its paths climb."""
    names: set[str]
    """What it may be looking for up there."""


@cache
def _reach_of_file(name: str, text: str) -> Reach:
    """Find how far above the workspace a file's paths climb. One from `__file__` must first climb out of `name`."""
    most, heights, names = 0, dict[str, int](), set[str]()
    may_climb = any(word in text for word in _WORDS_THAT_GO_UP) and any(sign in text for sign in _SIGNS)
    for line in text.splitlines() if may_climb else ():
        may_matter = ".." in line or "dir" in line or ".parent" in line or "__file__" in line
        if not (may_matter or any(word in line for word in (*heights, *_HERE))):
            continue
        if len(line) > _LONGEST_LINE or line.lstrip().startswith(("#", "//", "*")):
            continue
        ups = sum(int(number or 0) + 1 for number in _GOES_UP.findall(line))
        known = [heights[word] for word in re.findall(r"\w+", line) if word in heights] if heights else []
        if _OWN_PATH.search(line):
            height = ups - name.count("/") - 1
        elif known:
            height = ups + max(known)
        elif (ups and _WORKING_FOLDER.search(line)) or any(word in line for word in _HERE):
            height = ups
        elif not (height := max(map(_climb, _CLIMBING.findall(line)), default=0) if ups else 0):
            continue
        if assigned := _ASSIGNED.match(line):
            heights[assigned[1]] = height
        if height > 0:
            most = max(most, height)
            names.update(_NAME_IN_A_PATH.findall(line))
            names.update(imported_names(text) if "sys.path" in line else ())
    return Reach(most, names)


def _climb(words: str) -> int:
    return words.count("..") + words.count("pardir")


def reach_of(texts: dict[str, str]) -> Reach:
    """Find how far above the workspace these texts, by file name, reach. The command counts as a top-level file."""
    found = [_reach_of_file(name, text) for name, text in texts.items()]
    return Reach(max((one.levels for one in found), default=0), {name for one in found for name in one.names})


def paths_above(workspace: str, texts: list[str]) -> list[str]:
    """List the existing `../name` paths in texts such as a list of files or a variable's value."""
    named = {path for text in texts if "../" in text for path in _NAME_ABOVE.findall(text)}
    return sorted(path for path in named if os.path.lexists(f"{workspace}/{path}"))


def imported_names(text: str) -> set[str]:
    return {first or second for first, second in _IMPORTED.findall(text)}


def _site_folders(config: Run, environments: list[str]) -> set[str]:
    """Find the site-packages folders of each Python that the command may turn out to start."""
    programs = ["python", "python3", *(stage.command[0] for stage in config.stages if stage.command)]
    found = (shutil.which(os.path.join(config.workspace, name) if "/" in name else name) for name in programs)
    prefixes = {os.path.dirname(os.path.dirname(path)) for path in found if path}
    prefixes |= {*environments, os.path.expanduser("~/.local")}
    prefixes |= {os.environ[name] for name in ("VIRTUAL_ENV", "CONDA_PREFIX") if os.environ.get(name)}
    prefixes |= {"/usr/local"} if "/usr" in prefixes else set()
    for text in (stage.prelude + "\n" + stage.shell for stage in config.stages):
        named = re.findall(r"([^\s\"']+)/bin/(?:activate|python)", text.replace("$HOME", "~"))
        prefixes |= {os.path.join(config.workspace, os.path.expanduser(path)) for path in named}
        for name in re.findall(r"(?:conda|mamba|source) (?:activate|run -n) ([\w.-]+)", text):
            bases = ["~/.conda", os.path.dirname(os.path.dirname(os.environ.get("CONDA_EXE", "")))]
            prefixes |= {os.path.expanduser(f"{base}/envs/{name}") for base in bases}
    patterns = (glob.escape(prefix) + "/lib/python3*/*-packages" for prefix in prefixes)
    return {folder for pattern in patterns for folder in glob.glob(pattern)}


def _editable_paths(site: str) -> Iterator[str]:
    try:
        for name in os.listdir(site):
            is_finder = name.startswith(("__editable__", "_editable_impl")) and name.endswith(".py")
            if (is_finder or name.endswith(".pth")) and "containerrun" not in name:
                with open(f"{site}/{name}", errors="replace") as file:
                    text = file.read()
                paths = _QUOTED_PATH.findall(text) if is_finder else re.findall(r"(?m)^/.*", text)
                yield from (path.removesuffix("/__init__.py") for path in paths)
    except OSError:
        return


def import_paths(config: Run, environments: list[str]) -> list[str]:
    """List the real paths of editable installs and of PYTHONPATH's entries, less those of installed packages."""
    paths = [path for site in _site_folders(config, environments) for path in _editable_paths(site)]
    for value in (os.environ.get("PYTHONPATH", ""), *(stage.env.get("PYTHONPATH", "") for stage in config.stages)):
        paths += [os.path.join(config.workspace, os.path.expanduser(path)) for path in value.split(":") if path]
    real = {os.path.realpath(path if os.path.exists(path) else path + ".py") for path in paths}
    return sorted(
        path
        for path in real
        if os.path.exists(path)
        and not re.search(r"-packages(/|$)|^/(usr|lib|nix|cvmfs)(/|$)|/containerrun(_hooks)?$", path)
        and not glob.glob(glob.escape(path) + "/*.dist-info")
    )
