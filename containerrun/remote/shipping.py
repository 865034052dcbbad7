"""Chooses what a host gets of a workspace, and sends what it lacks. Data and secrets are never among the files.

Data is `[data]`, `shared`, and the files other than code that git does not track and that are ignored, large, models
or archives, or lie in a folder such as `data` or `out`. A start is refused if the run names such a path and the host
lacks it.
"""

import glob
import hashlib
import json
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from containerrun.code.git import GitFailed, git, top_of_checkout
from containerrun.code.git_record import read_git_state
from containerrun.code.listing import Source, is_code, list_source
from containerrun.code.named_data import covers, named_data, named_in_settings, walk
from containerrun.config import sent
from containerrun.config.file import read_text
from containerrun.config.merge import Table, load_run, read_runs
from containerrun.config.schema import Run
from containerrun.errors import Error, Findings
from containerrun.plan import dotted_keys
from containerrun.plan.draft import Draft, quick_draft
from containerrun.plan.model import Plan, Request
from containerrun.plan.paths import FOR_RESULTS, host_path, is_within, shared_paths
from containerrun.plan.secrets import load_secrets
from containerrun.record.variables import is_session_variable
from containerrun.remote.host import RemoteHost
from containerrun.secrets import hiding
from containerrun.text import counted, printable, size, some

_IN_DATA_FOLDER = re.compile(r"(^|/)(data|datasets?|corpus|corpora|shards)([-_]\w+)?(/|$)", re.IGNORECASE)
_BULK = re.compile(r"\.(bin|idx|pth?|ckpt|safetensors|np[yz]|parquet|arrow|h5|hdf5|tfrecords?|tar|tgz|gz|zst|zip)$")
_HOSTS_OWN = re.compile(r"HOME|TMPDIR|(PYTHON|LD_LIBRARY_)?PATH|VIRTUAL_ENV|CONDA_\w+")
_BATCH_BYTES = 4 << 20


def _read(path: str) -> tuple[bytes, str, bool]:
    """Return a file's content, a version that changes with it, and whether it can be run."""
    with open(path, "rb", buffering=0) as file:
        content, is_program = file.read(), bool(os.fstat(file.fileno()).st_mode & 0o100)
    return content, hashlib.sha256(content).hexdigest()[:20] + "x" * is_program, is_program


def _ignored(workspace: str, names: list[str]) -> tuple[str, ...]:
    """List what git ignores in the workspace. A folder ends with a slash."""
    with suppress(GitFailed):
        if names and top_of_checkout(os.path.realpath(workspace)):
            listing = git(workspace, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
            return tuple(os.fsdecode(listing).split("\0")[:-1])
    return ()


def _code_in(source: Source, workspace: str) -> list[str]:
    """List the files to send: code, what git tracks, and small files that look like neither data nor results."""
    doubtful = [name for name, file in source.files.items() if not is_code(name, file.tracked)]
    ignored = _ignored(workspace, doubtful)
    folders, files = tuple(name for name in ignored if name.endswith("/")), set(ignored)

    def is_data(name: str) -> bool:
        if _IN_DATA_FOLDER.search(name) or _BULK.search(name) or any(map(FOR_RESULTS.fullmatch, name.split("/")[:-1])):
            return True
        return (name in files or name.startswith(folders)) and not name.endswith(".json")

    data = set(filter(is_data, doubtful))
    large = [name for name, file in source.large.items() if file.tracked and name not in source.links]
    return [name for name in source.files if name not in data] + large


def _env_files(file: Path | None, workspace: str) -> set[str]:
    """List the env_file of every run, since the others' hold secrets too, whatever they are called."""
    with suppress(Error):
        if file:
            defaults, runs = read_runs(file, Findings())
            texts = (table.get("env_file") for table in (defaults, *runs.values()))
            return {host_path(workspace, text) for text in texts if isinstance(text, str)}
    return set()


class RunOutline(NamedTuple):
    """As much of a run as can be read away from its host, which reports whatever is wrong with it."""

    plan: Plan
    table: Table
    remote_workspace: str
    """With `${NAME}` for a variable, which the host fills in."""


def _plan_of(draft: Draft) -> Plan:
    with suppress(Error):
        plan = draft.plan()
        return replace(plan, settings=dotted_keys.settings(plan))
    try:
        plan = draft.plan_for_hooks()
    except Error:  # its workspace is named by a variable of the host's
        return Plan(uid="", **draft.request.identity._asdict(), config=Run())
    root = host_path(plan.config.workspace, plan.config.run_root or f"log_{plan.name}_runs")
    return replace(plan, config=replace(plan.config, run_root=root))


def outline_of(request: Request) -> RunOutline:
    draft = quick_draft(request, Findings())
    file, name, _ = request.identity
    table = load_run(Path(file), name, request.overrides, Findings(), request.document)
    template = re.sub(r"\$\{\s*env\.(\w+)\s*\}", r"$${\1}", str(table.get("remote_workspace", "")))
    return RunOutline(_plan_of(draft), table, str(draft.scope.fill(template, "remote_workspace")))


def variables_for(outlines: Iterable[RunOutline], words: Sequence[str]) -> dict[str, str]:
    """Return what these runs take from our environment: their secrets, their env_files, and what they name."""
    names, env_files = set[str](), {}
    for plan, table, _ in outlines:
        config, texts = plan.config, [repr(table), *words]
        named = {name for text in texts for name in re.findall(r"\benv\.([A-Za-z_]\w*)", text)}
        if os.path.exists(config.env_file):
            text = env_files[config.env_file.removeprefix(os.path.expanduser("~"))] = read_text(Path(config.env_file))
            named.update(re.findall(r"\$\{(\w+)", text))
        names.update(name for name in named if not (is_session_variable(name) or _HOSTS_OWN.fullmatch(name)))
        names.update(config.pass_env, config.notify)
    found = {name: value for name, value in os.environ.items() if name in names or name.startswith(hiding.PREFIX)}
    return found | ({sent.ENV_FILES: json.dumps(env_files)} if env_files else {})


class Shipment:
    """What one run sends. With no plan, that is runs.toml alone."""

    def __init__(
        self, file: Path | None, plan: Plan | None = None, remote_workspace: str = "", *, for_cron: bool = False
    ) -> None:
        self._file, self._remote_workspace, self._for_cron = file, remote_workspace, for_cron
        self._plan = plan = plan if plan and os.path.isdir(plan.config.workspace) else None
        self._workspace = plan.config.workspace if plan else "/"
        self._source = list_source(plan) if plan else Source({}, {}, {}, {}, [], [])
        private = {os.path.relpath(path, self._workspace) for path in _env_files(file, self._workspace)}
        private -= {name for name in private if (found := self._source.files.get(name)) and found.tracked}
        self._names = [name for name in _code_in(self._source, self._workspace) if name not in private]
        others = [str(file or ""), *(stage.dockerfile for stage in (plan.stages if plan else ()))]
        self._paths = {self._path(name): name for name in (*self._names, *filter(os.path.isfile, others))}

    def _path(self, name: str) -> str:
        return os.path.normpath(os.path.join(self._workspace, name))

    def _holds_data(self, place: str, plan: Plan) -> bool:
        """Say whether we have a file at that place which the host does not get."""
        if place in self._paths or os.path.relpath(os.path.realpath(place), self._workspace) in self._names:
            return False
        paths = (path for path, _ in walk(place, plan.config.run_root))
        files = (path for path in paths if os.path.isfile(path) and path not in self._paths)
        # Beside code there is always some litter.
        has_code = any(covers(place, path) for path in self._paths) if not os.path.isfile(place) else False
        return any(not has_code or _BULK.search(path) or _IN_DATA_FOLDER.search(self._name(path)) for path in files)

    def _name(self, path: str) -> str:
        """Return a path as the host must look for it: from the workspace, unless the run gives it whole."""
        assert self._plan
        settings, home = repr(self._plan.settings), os.path.expanduser("~")
        if is_within(path, self._workspace) or (name := os.path.relpath(path, self._workspace)) in settings:
            return os.path.relpath(path, self._workspace)
        if is_within(path, home) and "~" + path.removeprefix(home) in settings:
            return "~" + path.removeprefix(home)
        return path if path in settings or name.count("../") > self._source.place.count("/") else name

    def _needed(self, plan: Plan) -> dict[str, bool]:
        """Find the paths that the host must have of its own, and whether the run is sure to read each."""
        config, in_settings = plan.config, named_in_settings(plan)
        patterns = [config.data.train, config.data.val] if config.data and not config.data.after else []
        certain = [host_path(self._workspace, text) for text in (*patterns, *config.requires) if text]
        needed = {path: True for path in certain if self._holds_data(path, plan) or not glob.glob(path)}
        if self._for_cron and config.env_file:  # ours is never written there
            needed[config.env_file] = True
        shared = {self._path(name) for name in shared_paths(config)}
        is_one_program = not (plan.pipeline or plan.main_stage.shell or plan.main_stage.prelude or config.build)
        for place, is_output in named_data(plan).places.items():
            name = self._name(place)
            is_data = bool(_IN_DATA_FOLDER.search(name))
            if is_output or place in needed or not (is_data or place in in_settings or _BULK.search(name)):
                continue
            if self._holds_data(place, plan):
                # An earlier stage may make it, and a script's own default may never be used.
                needed[place] = not plan.pipeline and place not in shared and (is_data or place in in_settings)
            elif is_one_program and is_data and place in in_settings and _BULK.search(name) and not glob.glob(place):
                needed[place] = not any(is_within(place, folder) for folder in shared)
        return {self._name(path): is_sure for path, is_sure in needed.items()}

    def _batches(self, paths: list[str]) -> Iterator[tuple[list[list[Any]], bytes]]:
        files, batch = [], bytearray()
        for number, path in enumerate(paths, 1):
            content, version, is_program = _read(path)
            files.append([path, version, len(content), is_program])
            batch += content
            if len(batch) > _BATCH_BYTES or number == len(paths):
                yield files, bytes(batch)
                files, batch = [], bytearray()

    def _send_commit(self, host: RemoteHost, commit: str, had: str) -> None:
        top = self._path(next((name for name in self._source.checkouts if not name.strip("./")), ""))
        with suppress(GitFailed):
            branch = os.fsdecode(git(top, "symbolic-ref", "-q", "HEAD", worst_code=1)).strip() or "refs/heads/detached"
            if had != f"{commit} {branch}":
                trees = git(top, "rev-list", "--objects", "--no-walk", "--filter=blob:none", commit)
                pack = git(top, "pack-objects", "--stdout", "-q", stdin=trees.decode(errors="replace"))
                host.send("commit", pack, top=top, commit=commit, branch=branch)
                host.answer()

    def send(self, host: RemoteHost, progress: Callable[[str], None], findings: Findings) -> None:
        """Bring the host's copy up to date. The data that it lacks goes to the findings."""
        plan, source, files = self._plan, self._source, {}
        for path, name in self._paths.items():
            with suppress(FileNotFoundError):
                files[path] = [_read(path)[1], is_code(name)]
        links = {self._path(name): target for name, target in source.links.items() if not target.startswith("/")}
        host.send("prepare", root=host.root(self._file), workspace=self._workspace, files=files, links=links)
        needed, state = {}, None
        if plan:
            state = read_git_state(self._workspace, plan.config.env_file, load_secrets(plan, Findings()), source)
            needed = self._needed(plan)
        lacks, count, total = host.answer(), 0, 0
        for batch, content in self._batches(lacks["wanted"]):
            count, total = count + len(batch), total + len(content)
            if (wanted := len(lacks["wanted"])) > 100 or total > _BATCH_BYTES:
                progress(f"sending code to {host.name}: {count:,} of {counted(wanted, 'file')}, {size(total)}")
            host.send("store", zlib.compress(content, 1), files=batch)
            host.answer()
        if state and state.commit:
            self._send_commit(host, state.commit, lacks["commit"])
        stages = plan.stages if plan else []
        host.send(
            "finish",
            git=state and state._replace(left_out=dict(state.left_out))._asdict() | {"diff": os.fsdecode(state.diff)},
            tracked=[name for name in self._names if (source.files.get(name) or source.large[name]).tracked],
            folders=[self._path(name) for name in source.folders],
            levels=source.place.count("/"),
            home=os.path.expanduser("~"),
            remote_workspace=self._remote_workspace if plan else "",
            variables=host.variables,
            stages=[{"command": it.command, "shell": it.shell, "prelude": it.prelude} for it in stages],
            needed=list(needed),
        )
        answer = host.answer()
        for is_sure, tell in ((True, findings.add), (False, findings.warn)):
            if names := [name for name in answer["missing"] if needed[name] == is_sure]:
                tell(printable(_lacking(host.name, names, answer["remote_workspace"])))


def _lacking(host: str, names: list[str], remote_workspace: str) -> str:
    fix = f'Put it on {host}, and set remote_workspace = "/the/project/there", from which relative paths are read.'
    if remote_workspace:
        fix = f"Put it on {host}, where relative paths are read from {remote_workspace}, or correct remote_workspace."
    return f"{host} does not have {some(names, 5)}, and neither data nor secrets are copied there. {fix}"
