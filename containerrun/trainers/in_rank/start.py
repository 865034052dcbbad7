"""Importing this attaches each of containerrun's hooks to its library, if and when that is imported."""

from __future__ import annotations

import os
import sys
from importlib import import_module
from importlib.machinery import ModuleSpec, PathFinder

from . import packages, writes

_AT_START = {
    "packages": packages.FILE_VARIABLE,
    "cards": "CONTAINERRUN_CARDS",
    "frozen": "CONTAINERRUN_CODE",
    "pinned": "CONTAINERRUN_PINNED",
    "stacks": "CONTAINERRUN_STACKS",
    "fatal": "CONTAINERRUN_ACTIVITY",
    "plain_loop": "CR_SAVE_REQUEST",
    "writes": "",
}
"""Each one's `start()` is called as Python starts. One that names a variable is loaded only if that is set."""
_AT_IMPORT = {
    "transformers.trainer": ["hf"],
    "lightning.pytorch.trainer.trainer": ["lightning"],
    "pytorch_lightning.trainer.trainer": ["lightning"],
    "argparse": ["launchers"],
    "tarfile": ["like_folders"],
    "torch.multiprocessing.spawn": ["copies"],
    "torch.nn.parallel.data_parallel": ["cards", "copies"],
    "torch.optim.optimizer": ["copies", "steps"],
    "torch.amp.grad_scaler": ["steps"],
    "torch.cuda.amp.grad_scaler": ["steps"],
    "torch.distributed.checkpoint.state_dict": ["steps"],
    "torch.distributed.checkpoint.filesystem": ["saved"],
    "safetensors.torch": ["saved"],
    "accelerate.accelerator": ["saved"],
    "torch.utils.tensorboard.writer": ["scalars"],
    "tensorboardX.writer": ["scalars"],
    "wandb.sdk.wandb_run": ["scalars"],
    "torch.utils.data._utils.signal_handling": ["shield"],
    "threading": ["fatal"],
    "multiprocessing.popen_fork": ["fatal"],
    "torch.cuda": ["cards"],
    "torch.accelerator": ["cards"],
    "jax._src.xla_bridge": ["cards"],
    "tensorflow.python.eager.context": ["cards"],
    "lightning.pytorch.cli": ["lightning"],
    "pytorch_lightning.cli": ["lightning"],
    "rich.progress": ["rich"],
    "torch.distributed.distributed_c10d": ["stacks", "copies"],
    **{module: ["writes"] for module in writes.MODULES},
}
"""Each one's `attach(module)` is called once that module has been imported."""
_AT_IMPORT["torch.serialization"].append("saved")
for _module in packages.MODULES:
    _AT_IMPORT.setdefault(_module, []).append("packages")


def _is_here(hook: str) -> bool:
    return os.path.exists(os.path.join(os.path.dirname(__file__), hook + ".py"))


def _call(hook: str, function: str, *args: object) -> None:
    try:
        if _is_here(hook):
            getattr(import_module(f"containerrun_hooks.{hook}"), function)(*args)
    except Exception as error:
        print(f"containerrun: the hook {hook} has stepped aside: {error!r}", file=sys.stderr)


class _Finder:
    def find_spec(self, name: str, path: list[str] | None = None, target: object = None) -> ModuleSpec | None:
        if not any(map(_is_here, _AT_IMPORT.get(name, ()))):
            return None
        spec = PathFinder.find_spec(name, path)
        if not (spec and spec.loader):
            return None
        execute = spec.loader.exec_module

        def execute_and_attach(module: object) -> None:
            execute(module)  # type: ignore[arg-type]
            # A zip archive has one loader for all its modules.
            for hook in _AT_IMPORT[name] if getattr(module, "__name__", "") == name else ():
                _call(hook, "attach", module)

        spec.loader.exec_module = execute_and_attach  # type: ignore[method-assign]
        return spec


if __name__ == "containerrun_hooks.start":
    sys.meta_path.insert(0, _Finder())  # type: ignore[arg-type]
    for _hook, _variable in _AT_START.items():
        if not _variable or _variable in os.environ:
            _call(_hook, "start")
    if "argparse" in sys.modules:  # a .pth file has imported it
        _call("launchers", "attach", sys.modules["argparse"])
