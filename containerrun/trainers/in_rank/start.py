"""Importing this attaches each of containerrun's hooks to its library, if and when that is imported."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder

_HOOKS = {
    "transformers.trainer": "hf",
    "lightning.pytorch.trainer.trainer": "lightning",
    "pytorch_lightning.trainer.trainer": "lightning",
    "rich.progress": "rich",
    "torch.distributed.distributed_c10d": "stacks",
}


def _is_here(hook: str) -> bool:
    return os.path.exists(os.path.join(os.path.dirname(__file__), hook + ".py"))


class _Finder:
    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> ModuleSpec | None:
        if name not in _HOOKS or not _is_here(_HOOKS[name]):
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


if __name__ == "containerrun_hooks.start":
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    if _is_here("stacks"):
        import_module("containerrun_hooks.stacks").answer_the_signal()
