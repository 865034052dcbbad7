"""Lists the packages of the Python that really runs, and keeps pip from changing the user's own environment."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

FILE_VARIABLE = "CONTAINERRUN_PACKAGES"
MARK = "# python "
ANY_PYTHON, USERS_CODE, FRAMEWORK = "1", "2", "3"
"""A rank may start several. Each writes the file with that ending, and the highest is the trainer's."""
MODULES = ("torch", "jax", "tensorflow", "pip._internal.commands.install", "pip._internal.commands.uninstall")
_TOOLS = ("pip", "venv", "ensurepip", "conda", "uv")


def listing() -> str:
    """Lists the installed packages by their folders' names, in a tenth of the time of importlib.metadata."""
    found: dict[str, str] = {}
    for folder in filter(os.path.isdir, sys.path):
        for stem, suffix in map(os.path.splitext, sorted(os.listdir(folder))):
            if suffix in (".dist-info", ".egg-info") and "-" in stem:
                name, version = stem.split("-")[:2]
                found.setdefault(name.lower().replace("_", "-"), version)
    first = f"{MARK}{sys.version.split()[0]} {sys.executable}\n"
    return first + "".join(f"{name}=={found[name]}\n" for name in sorted(found))


def _write(ending: str) -> None:
    if FILE_VARIABLE in os.environ and os.environ.get("LOCAL_RANK", "0") == "0":
        path = f"{os.environ[FILE_VARIABLE]}.{ending}"
        try:
            with open(f"{path}-{os.getpid()}", "w") as file:
                file.write(listing())
            os.replace(file.name, path)
        except OSError:
            pass


def start() -> None:
    script = (getattr(sys, "argv", None) or ["-c"])[0]
    words = getattr(sys, "orig_argv", [])
    is_tool = script == "-m" and any(word in _TOOLS for word in words[:4])
    is_users = script != "-c" and not is_tool and os.path.basename(os.path.dirname(script)) not in ("bin", "condabin")
    _write(USERS_CODE if is_users else ANY_PYTHON)


def _is_within(path: str, folder: str) -> bool:
    return (os.path.realpath(path) + "/").startswith(os.path.realpath(folder) + "/")


def _guard() -> None:
    """Ends a pip that would change the user's environment, or install the frozen code in it as editable."""
    users, code = os.environ.get("CONTAINERRUN_USERS_VENV"), os.environ.get("CONTAINERRUN_CODE")
    is_editable = any(word.startswith(("-e", "--editable")) for word in sys.argv)
    if not (users and code) or _is_within(sys.prefix, code) or not (is_editable or _is_within(sys.prefix, users)):
        return
    if any(word.startswith(("--target", "-t", "--prefix")) for word in sys.argv):
        return

    def before(event: str, arguments: tuple[Any, ...]) -> None:
        is_write = event in ("os.rename", "os.remove", "os.mkdir") or (event == "open" and arguments[2] & os.O_CREAT)
        path = arguments[0] if is_write else None
        if not isinstance(path, str) or "__pycache__" in path or "accesstest" in path:
            return
        if any(_is_within(path, folder) for folder in folders):
            fix = "To give the run a copy, add env = { CONTAINERRUN_OWN_VENV = 1 }, and name no other Python."
            print(f"containerrun: this would change your own environment, {sys.prefix}. {fix}", file=sys.stderr)
            os._exit(1)  # pip would take an exception for a reason to undo its work, which is a change too

    import site

    folders = [*site.getsitepackages(), site.getusersitepackages()]
    sys.addaudithook(before)


def attach(module: Any) -> None:
    if module.__name__.startswith("pip."):
        _guard()
    else:
        _write(FRAMEWORK)
