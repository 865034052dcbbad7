"""Builds, kept by what went into them."""

import json
import os
import shutil
from pathlib import Path

from msgspec.structs import replace

from containerrun.config.operational import is_runtime_variable
from containerrun.config.placeholders import Late
from containerrun.gpu.cards import Gpu
from containerrun.log import passed_over
from containerrun.nodes.runtimes.base import Image
from containerrun.nodes.task_files import build_argv
from containerrun.plan import fingerprint
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.model import Plan, digest
from containerrun.record.index import state_folder
from containerrun.record.layout import RunDir

_BUILDS_KEPT = 20
_TOOL_VARIABLES = (
    "PATH",
    "CC",
    "CXX",
    "CFLAGS",
    "CXXFLAGS",
    "LDFLAGS",
    "CUDA_HOME",
    "PRECISION",
    "GPU_COMPUTE_CAPABILITY",
)


def cache_key(plan: Plan, image: Image | None, gpus: list[Gpu], folder: str) -> str | None:
    """None where the build cannot be cached, because nothing says what it reads. It runs in `folder`."""
    build, stage = plan.config.build, plan.main_stage
    if not (build and build.inputs):
        return None
    binding = Binding(plan, stage, Facts())
    scope = binding.scope()
    env = binding.environment(scope, 0)
    argv = build_argv(binding)
    # The CR_ variables change with the data, so they count only where the build names them.
    named = " ".join([*argv, stage.prelude])
    env = {
        name: value
        for name, value in env.items()
        if name in named or (name in stage.env and not is_runtime_variable(name))
    }
    if any(isinstance(word, Late) for word in argv) or "CR_BUILD_DIR" in named or "CR_RUN_" in named:
        return None
    host = [os.uname().machine, *map(os.environ.get, _TOOL_VARIABLES)] if not stage.runtime_kind.is_container else []
    patterns = [pattern.removeprefix(plan.config.workspace + "/") for pattern in build.inputs]
    config = replace(plan.config, workspace=folder, build=replace(build, inputs=patterns))
    inputs = fingerprint.hash_files(folder, fingerprint.build_inputs(config))
    parts = [argv, stage.prelude, env, host, build.outputs, inputs, image, sorted({gpu.capability for gpu in gpus})]
    parts += [plan.node_name(0)] * plan.is_remote  # its compiler is not ours
    return digest(json.dumps([plan.config.workspace, *parts]), 32)


def _entry(key: str) -> Path:
    return state_folder() / "builds" / key


def restore(key: str, run: RunDir) -> bool:
    entry = _entry(key)
    try:
        log = (entry / "log").read_bytes()
        shutil.copytree(entry / "build", run.build, dirs_exist_ok=True)
        os.utime(entry)
    except OSError:
        return False
    with run.build_log.open("ab") as file:
        file.write(log + b"containerrun: nothing has changed, so this is the cached build and its log.\n")
    return True


def store(key: str, run: RunDir, log: bytes) -> None:
    """A cache that cannot be written costs only time."""
    entry = _entry(key)
    partial = entry.with_name(f"{key}.{run.plan.uid}")
    with passed_over(OSError):
        shutil.copytree(run.build, partial / "build")
        (partial / "log").write_bytes(log)
        partial.rename(entry)
        for old in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-_BUILDS_KEPT]:
            (old / "log").unlink(missing_ok=True)
            shutil.rmtree(old)
    shutil.rmtree(partial, ignore_errors=True)
