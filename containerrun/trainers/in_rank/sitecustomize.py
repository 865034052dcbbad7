"""Python imports this at start-up. It attaches containerrun's hooks to a library if and when that is imported."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder
from importlib.util import module_from_spec

_HOOKS = {
    "transformers.trainer": "hf",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "rich.progress": "rich",
}
_FOLDER = os.path.dirname(__file__)


class _Finder:
    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in _HOOKS or not os.path.exists(f"{_FOLDER}/containerrun_hooks/{_HOOKS[name]}.py"):
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def execute_and_attach(module: object) -> None:
            execute(module)  # type: ignore[arg-type]
            try:
                if getattr(module, "__name__", "") == name:  # a zip archive has one loader for all its modules
                    import_module(f"containerrun_hooks.{_HOOKS[name]}").attach(module)
            except Exception as error:
                print(f"containerrun: cannot follow {name}: {error!r}", file=sys.stderr)

        spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


def _run_the_one_that_this_hides() -> None:
    spec = PathFinder.find_spec("sitecustomize", sys.path[sys.path.index(_FOLDER) + 1 :])
    if spec and spec.loader and spec.origin != __file__:
        sys.modules["sitecustomize"] = module = module_from_spec(spec)
        spec.loader.exec_module(module)


if __name__ == "sitecustomize":
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    _run_the_one_that_this_hides()
