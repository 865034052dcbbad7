"""Keeps `Code`, the one record of a run's source, and compares it with what is on disk now."""

import json
import os
import re
from pathlib import Path

from msgspec import Struct
from msgspec.structs import asdict

from containerrun.code.hashes import hashes_under, stamp
from containerrun.code.left_behind import Traces, is_named_as_output
from containerrun.code.listing import Source, is_code, list_source
from containerrun.code.walking import is_program
from containerrun.errors import Error
from containerrun.plan.model import Plan
from containerrun.plan.paths import is_borrowed
from containerrun.record import events, formats
from containerrun.record.history import History
from containerrun.record.layout import RunDir, text_of, write_whole

CODE_CHANGED = "code-changed"
_LITTER = re.compile(r"(^|/)(nohup\.out|slurm-[\d_]+\.(out|err)|report\.html|\.DS_Store|\.nfs\w+)$|\.(log|sw[op])$|~$")


class Code(Struct, frozen=True):
    """A run's files, their hashes, and where each came from. Every run has one, with a snapshot or without.

    Names are relative to the workspace, and start with `../` for what the project uses outside it.
    """

    files: dict[str, str] = {}
    """The SHA-256 of each."""
    untracked: list[str] = []
    """The files that did not come from git."""
    folders: dict[str, int] = {}
    links: dict[str, str] = {}
    large: dict[str, list[int]] = {}
    """The size and time of each file that is not hashed, whether it was cloned, copied or linked."""
    checkouts: list[str] = []
    place: str = ""
    """These two, `folders` and `links` are as in `Source`."""
    watched: list[str] = []
    """Without a snapshot, the files that a retry or a resume must find unchanged."""

    @classmethod
    def of(cls, source: Source, files: dict[str, str], large: dict[str, list[int]]) -> "Code":
        """Join a listing with the hashes and stamps that were taken of its files."""
        # Of a folder that is too large to list, the time shows whether anything was added to it.
        linked = {name: stamp(to) for name, to in source.links.items() if is_borrowed(to) and name not in large}
        untracked = [name for name, file in (source.files | source.large).items() if not file.tracked]
        return cls(files, untracked, source.folders, source.links, large | linked, source.checkouts, source.place)

    @classmethod
    def in_place(cls, workspace: str, source: Source) -> "Code":
        """Hash the listed files where they are."""
        large = {name: [file.size, file.modified_ns] for name, file in source.large.items()}
        return cls.of(source, hashes_under(workspace, source.files), large)

    @classmethod
    def read(cls, run: RunDir) -> "Code":
        try:
            return cls(**formats.code_fields(run))
        except (OSError, ValueError, TypeError) as error:
            raise Error(f"cannot read {run.code_manifest}, which lists the run's code: {error}.") from None

    def write(self, run: RunDir) -> None:
        write_whole(run.code_manifest, json.dumps(asdict(self)))  # unlike msgspec, it takes any file's name

    def sources(self) -> list[str]:
        """List the files whose change is a change of the code, and not just of what a program left behind."""
        untracked = set(self.untracked)
        return [name for name in self.files if is_code(name, name not in untracked)]

    def altered(self, root: str | Path, names: list[str]) -> list[str]:
        """List those of the named files that are not, under `root`, as they were recorded."""
        return [name for name, found in hashes_under(root, names).items() if found != self.files.get(name, "")]

    def versions(self, plan: Plan) -> dict[str, str]:
        """Give each file a text that changes when it does: its hash, its size and time, or a link's target."""
        root, untracked = plan.config.workspace, set(self.untracked)
        # What lies beside the workspace is linked just in case, and may be anyone's.
        own = (name for name in self.large if name in untracked or not name.startswith("../"))
        found = self.files | {name: " ".join(map(str, self.large[name])) for name in own}
        found |= {name: f"-> {target}" for name, target in self.links.items() if not target.startswith("/")}
        # runs.toml counts through its settings. A log that git does not track is no part of the project.
        left_out = {os.path.relpath(plan.file, root), os.path.relpath(plan.file, os.path.realpath(root))}
        left_out |= set(filter(_LITTER.search, untracked))
        return {name: version for name, version in found.items() if name not in left_out}


def edited_since_frozen(run: RunDir) -> list[str]:
    """List the files of code in which the workspace now differs from the snapshot. runs.toml counts as settings."""
    plan, code = run.plan, Code.read(run)
    # A new file of settings that git does not track is most often what a run by hand has left, as Hydra's are.
    listed = (name for name, file in list_source(plan).files.items() if file.tracked or is_program(name))
    names = {name for name in listed if code.links.keys().isdisjoint([name, *map(str, Path(name).parents)])}
    names = {*names, *code.sources()} - {os.path.relpath(plan.file, plan.config.workspace)}
    return code.altered(plan.config.workspace, sorted(names))


def attempts_with_this_code(history: History) -> int:
    """Count the attempts since the code was recorded: at the start, or by `--new-code`."""
    count = 0
    for event in history.events:
        is_new_code = isinstance(event, events.Changed) and event.key == "code"
        count = 0 if is_new_code else count + isinstance(event, events.AttemptStarted)
    return count


class LiveCode:
    """Tells which files of a run without a snapshot are no longer those that it has been running."""

    def __init__(self, run: RunDir) -> None:
        self._run, self._root, self._file = run, run.plan.config.workspace, run.private / "also_run.json"
        self._code = Code.read(run)
        self.names = self._code.watched
        self.is_binding = run.plan.rules.keeps_to_its_code

    def changed(self, now: dict[str, str] | None = None) -> dict[str, str]:
        """Return today's hash of each file that differs, unless the run wrote it. `now` is another host's hashes."""
        now = hashes_under(self._root, self.names) if now is None else now
        names = [name for name in self.names if now.get(name) != self._code.files[name]]
        if not names:
            return {}
        traces = Traces(self._run)
        own = {name for name in names if traces.wrote(f"{self._root}/{name}", is_likely=is_named_as_output(name))}
        return {name: now.get(name, "") for name in names if name not in own}

    def _also_run(self) -> list[list[str]]:
        """List what a first attempt found in place of the recorded files, after a wait or on another host."""
        record = self._run.code_manifest
        recorded_at = record.stat().st_mtime if record.exists() else 0
        is_current = self._file.exists() and self._file.stat().st_mtime >= recorded_at
        return list(json.loads(text_of(self._file))) if is_current else []

    def not_run_yet(self, changed: dict[str, str]) -> list[str]:
        known = self._also_run()
        return [name for name, found in changed.items() if [name, found] not in known]

    def note_as_run(self, changed: dict[str, str]) -> None:
        if names := self.not_run_yet(changed):
            write_whole(self._file, json.dumps(self._also_run() + [[name, changed[name]] for name in names]))
