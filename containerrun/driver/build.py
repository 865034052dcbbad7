"""The build: from the cache, or as a task on the first node under the workspace's lock.

A build runs in the snapshot and the image, as the user. It is used again if its command, its inputs' contents, the
image, the GPU architecture and the variables that it inherits are the same. Those that describe a login or only tune a
run, such as NCCL_DEBUG, do not count unless the build names them.
"""

import json
import os
import re
import shutil
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path

from msgspec.structs import replace

from containerrun.backends.base import Executor, Site
from containerrun.code import hashes, snapshot
from containerrun.config.operational import is_runtime_variable
from containerrun.config.placeholders import Late
from containerrun.driver.monitor import AttemptOver, Monitor
from containerrun.driver.stage import StageRun
from containerrun.errors import Error
from containerrun.gpu.cards import Gpu
from containerrun.log import passed_over
from containerrun.logs.files import read_range
from containerrun.nodes.python_choice import installs
from containerrun.nodes.runtimes.base import Image
from containerrun.nodes.task_files import build_argv, ranks_secrets
from containerrun.plan.bind import Binding, Facts
from containerrun.plan.model import Plan, digest, trainer_of
from containerrun.plan.paths import is_within
from containerrun.plan.secrets import read_secrets
from containerrun.record import event_log, events
from containerrun.record.index import state_folder
from containerrun.record.layout import RunDir
from containerrun.record.locks import Lock
from containerrun.record.privacy import secret_mark
from containerrun.record.states import Failure, failed
from containerrun.record.variables import is_session_variable
from containerrun.secrets import hiding
from containerrun.secrets.shapes import in_value

_BUILDS_KEPT = 20
_LOG_BYTES = 1 << 24
_SCRIPT = re.compile(r"(?i)makefile|cmake|setup\.py$|\.(mk|sh)$")


def _inherited(plan: Plan, environ: Mapping[str, str], named: set[str]) -> dict[str, str]:
    """Return all variables that the build inherits, as nobody can tell which it reads. Only a digest is stored."""
    given = dict(environ) if not plan.main_stage.runtime_kind.is_container else {}
    with passed_over(Error):
        given |= ranks_secrets(plan.config, read_secrets(plan.config))
    return {
        name: secret_mark(value) if in_value(name, value) else value
        for name, value in sorted(given.items())
        if not is_session_variable(name) and (name in named or not is_runtime_variable(name))
    }


def _variables_named(folder: str, texts: list[str], inputs: Iterable[str]) -> set[str]:
    """The words of the build's command and of its small scripts, such as a Makefile."""
    for path in (Path(folder, name) for name in inputs if _SCRIPT.search(name)):
        with passed_over(OSError):
            texts = [*texts, path.read_text(errors="replace")]
    return set(re.findall(r"\w+", " ".join(texts)))


def cache_key(
    plan: Plan, image: Image | None, gpus: list[Gpu], folder: str, environ: Mapping[str, str] = os.environ
) -> str | None:
    """Return the key of a build in `folder`, or None if it cannot be cached as nothing says what it reads."""
    build, stage = plan.config.build, plan.main_stage
    if not (build and build.inputs):
        return None
    binding = Binding(plan, stage, Facts())
    scope = binding.scope()
    argv = build_argv(binding)
    named = " ".join([*argv, stage.prelude])
    words = set(re.findall(r"\w+", named))

    def counts(name: str) -> bool:
        # The CR_ variables and the placeholders of `shell` change with each trial, so they count only where named.
        is_set = name in stage.env and stage.env[name] != f"${{{name}}}" and not name.startswith("CR_VALUE_")
        return name in words or (is_set and not is_runtime_variable(name))

    env = {name: value for name, value in binding.environment(scope, 0).items() if counts(name)}
    late = [*argv, *(value for name, value in env.items() if name in words)]
    if any(isinstance(word, Late) for word in late) or "CR_BUILD_DIR" in named or "CR_RUN_" in named:
        return None
    if installs(named) and not stage.runtime_kind.is_container:  # each run has an environment of its own to fill
        return None
    patterns = [pattern.removeprefix(plan.config.workspace + "/") for pattern in build.inputs]
    config = replace(plan.config, workspace=folder, build=replace(build, inputs=patterns))
    files = hashes.build_inputs(config)
    inputs = hashes.hash_files(folder, files)
    inherited = _inherited(plan, environ, _variables_named(folder, [named], files))
    host = [os.uname().machine * (not stage.runtime_kind.is_container), inherited]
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
    """Add the build to the cache. A cache that cannot be written costs only time."""
    entry = _entry(key)
    partial = entry.with_name(f"{key}.{run.plan.uid}")
    with passed_over(OSError):
        shutil.copytree(run.build, partial / "build")
        (partial / "log").write_bytes(os.fsencode(hiding.clean(os.fsdecode(log), quoted=True)))
        partial.rename(entry)
        for old in sorted(entry.parent.iterdir(), key=os.path.getmtime)[:-_BUILDS_KEPT]:
            (old / "log").unlink(missing_ok=True)
            shutil.rmtree(old)
    shutil.rmtree(partial, ignore_errors=True)


def workspace_lock(plan: Plan) -> Lock:
    return Lock(Path(plan.config.workspace, ".containerrun-build.lock"))


class Builder:
    def __init__(self, run: RunDir, plan: Plan, executor: Executor, site: Site, monitor: Monitor) -> None:
        self._run, self._plan, self._executor, self._site, self._monitor = run, plan, executor, site, monitor
        self._node = plan.nodes[0]
        self._lock = workspace_lock(plan)

    def make(self, start: Callable[[], StageRun]) -> None:
        """Take the build from the cache, or compile it in the task that `start` starts. Raises AttemptOver."""
        run = self._run
        if not (cached := self._restore()):
            if not self._lock.take():
                event_log.append(run, events.Note("waiting for another run's build in this workspace"))
                self._monitor.until(self._lock.take)
            try:
                if not (cached := self._restore()):
                    before = self._key()
                    log = self._finish(start())
                    if before and before == self._key():
                        store(before, run, log)
            finally:
                self._lock.release()
        self._conclude(cached=cached)

    def adopt(self, running: StageRun) -> None:
        """Follow a build that a dead driver started. Nobody knows from what source, so it is not cached."""
        self._monitor.until(lambda: running not in self._monitor.stages)
        self._monitor.when_reachable(
            [self._node], partial(self._executor.remote.pull, self._node, [self._run.build.name])
        )
        self._conclude(cached=False)

    def _conclude(self, *, cached: bool) -> None:
        run, plan = self._run, self._plan
        if plan.config.snapshot:
            snapshot.add_build_outputs(run)
        log_text = read_range(run.build_log, 0, _LOG_BYTES).decode(errors="replace")
        for stage in plan.stages:
            if problem := trainer_of(stage).build_problem(log_text, plan.world_size(stage)):
                raise AttemptOver(failed(Failure("build", problem, log=run.build_log.name)))
        event_log.append(run, events.StageEnded(stage=plan.build_stage.name, succeeded=True, cached=cached))

    def _key(self) -> str | None:
        plan, config = self._plan, self._plan.config
        # We hash our own files. A host is known to build the same ones only if it sees a run directory among them.
        if (self._executor.is_remote and not config.snapshot) and (
            self._node in self._executor.remote.needs_sync() or not is_within(config.run_root, config.workspace)
        ):
            return None
        image = self._site.images[self._node].get(plan.main_stage.image_name)
        gpus, folder = self._site.gpus[self._node], self._run.working_folder
        if not (hosts := self._executor.remote.other_hosts()):
            return cache_key(plan, image, gpus, folder)
        with passed_over(Error):  # there it inherits from the login, and not from us
            theirs = dict(entry.partition("=")[::2] for entry in hosts[0].sh("env -0").split("\0"))
            return cache_key(plan, image, gpus, folder, theirs)
        return None

    def _restore(self) -> bool:
        return (key := self._key()) is not None and restore(key, self._run)

    def _finish(self, running: StageRun) -> bytes:
        """Wait for the build to end, and return its output."""
        run, executor, node = self._run, self._executor, self._node
        if (process := running.tasks[0].process) and process.is_local:
            self._lock.share_with(process)

        def is_over() -> bool:
            self._lock.renew()
            return not self._monitor.stages

        self._monitor.until(is_over)
        self._monitor.when_reachable([node], partial(executor.remote.pull, node, [run.build.name]))
        return read_range(run.build_log, running.offsets[0], _LOG_BYTES)
