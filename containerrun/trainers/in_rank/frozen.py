"""What Python would import from the workspace, or from an editable install, comes from the run's frozen copy."""

from __future__ import annotations

import os
import sys
from os.path import realpath

from . import like_folders

_places: list[str] = []
"""The workspace, its copy and the topmost folder above that. A script may clear its environment later."""


def _frozen(path: str) -> str:
    if not os.path.isabs(path):
        return path
    workspace, copy, top = _places
    name = os.path.relpath(realpath(path), workspace)
    twin = os.path.normpath(os.path.join(copy, name))
    # What is behind a link, such as .venv, keeps its own name. setuptools names a lone module without its suffix.
    is_frozen = realpath(twin) == twin and (os.path.exists(twin) or os.path.exists(twin + ".py"))
    return twin if is_frozen and (twin + "/").startswith(top + "/") else path


def _find_in_copy(path: str) -> object:
    """A path hook that imports from the frozen copy, for an absolute path that a script adds to sys.path."""
    if (twin := _frozen(path)) != path:
        for hook in (hook for hook in sys.path_hooks if hook is not _find_in_copy):
            try:
                return hook(twin)
            except ImportError:
                continue
    raise ImportError(path)


def _redirect_editable_installs() -> None:
    sys.path[:] = map(_frozen, sys.path)  # .pth files and PYTHONPATH
    for name, module in list(sys.modules.items()):
        if name.startswith("__editable__"):  # setuptools' finders
            packages, namespaces = getattr(module, "MAPPING", {}), getattr(module, "NAMESPACES", {})
            packages.update({package: _frozen(path) for package, path in packages.items()})
            namespaces.update({package: list(map(_frozen, paths)) for package, paths in namespaces.items()})
        elif name == "editables.redirector":  # hatch's and pdm's
            modules = module.RedirectingFinder._redirections
            modules.update({package: _frozen(path) for package, path in modules.items()})


def start() -> None:
    _places[:] = (realpath(os.environ[f"CONTAINERRUN_{name}"]) for name in ("WORKSPACE", "CODE"))
    _places.append("".join(_places[1].rpartition("/code_tree/")[:2]).rstrip("/") or _places[1])
    like_folders.start(_places[2])
    _redirect_editable_installs()
    sys.path_hooks.insert(0, _find_in_copy)  # type: ignore[arg-type]
