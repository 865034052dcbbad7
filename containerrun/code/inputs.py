"""Records the data that a run had beside its code, and finds what has changed in either since.

A small file of code counts by its content, and any other file by its size and time. Logs, reports and editors' backups
do not count, nor does runs.toml apart from its settings. What cannot be looked at always counts as changed.

A file is taken for the run's own output if it changed while the run or its hook was running, and also: a Python rank
was seen to write it, it is named as a log or a cache is, its place was named for outputs or held no input at the
start, or it changed during the run before as well.
"""

import json
import os
import re
import stat
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import islice, takewhile
from pathlib import Path

from msgspec import Struct
from msgspec.structs import replace

from containerrun.code.left_behind import Traces, changed_at, is_named_as_output
from containerrun.code.listing import Source, is_code
from containerrun.code.model import Code
from containerrun.code.named_data import covers, named_data, walk
from containerrun.errors import Error
from containerrun.plan.model import Plan
from containerrun.plan.paths import is_within
from containerrun.record import index, links
from containerrun.record.layout import RunDir, text_of, write_whole
from containerrun.secrets import hiding
from containerrun.text import printable, some

FILE = "inputs.json"
_MOST_LISTED = 5000
_FRESH_SECONDS = 5
_MOST_OTHER_RUNS = 50
_ENOUGH = 3
_FOR_PEOPLE = re.compile(r"\.(md|rst|ipynb|png|jpe?g|svg|pdf)$|(^|/)(LICENSE|README|\.git)[^/]*$")


class RunInputs(Struct, frozen=True):
    """The version of each file that a run could read. Names are relative to the workspace, or absolute."""

    code: dict[str, str]
    """This and `tracked` are taken from the run's `Code`, and are not stored again."""
    tracked: list[str]
    data: dict[str, str] = {}
    large: dict[str, str] = {}
    """Named places that hold too many files to list at every start, and where each really is."""
    unseen: list[str] = []
    """Named data that could not be looked at."""
    earlier: list[str] = []
    """Those of the files that changed while an earlier run was running."""
    is_whole: bool = True
    """False for a run of format 1 or 2, which has no record of its data, and may have only a part of its code."""


def _short(path: str, plan: Plan) -> str:
    return path.removeprefix(plan.config.workspace + "/")


def _full(name: str, plan: Plan) -> str:
    return os.path.normpath(os.path.join(plan.config.workspace, name))


def _of_code(code: Code, plan: Plan) -> RunInputs:
    versions, untracked = code.versions(plan), set(code.untracked)
    names = (name for name in (*code.files, *code.large) if name in versions)
    return RunInputs(versions, [name for name in names if name not in untracked])


def _places_of(plan: Plan, source: Source | None) -> tuple[dict[str, bool], list[str]]:
    """Add required folders and unfrozen code to the named data, and leave out the run's own earlier results."""
    places, unseen = named_data(plan)
    places |= {_full(name, plan): False for name in (source.unfrozen if source else ())}
    places |= dict.fromkeys(filter(os.path.isdir, plan.config.requires), False)
    root = os.path.realpath(plan.config.run_root)

    def is_own(place: str) -> bool:
        first = os.path.relpath(os.path.realpath(place), root).partition("/")[0]
        return first != ".." and links.identity_of(RunDir(Path(root, first))) in (None, plan.identity)

    return {place: is_output for place, is_output in places.items() if not is_own(place)}, unseen


def _files_in(place: str, plan: Plan) -> Iterator[tuple[str, os.stat_result | None]]:
    """Yield the files and folders in a place. The shards of [data] have rules of their own."""
    data = plan.config.data
    shards = [_full(pattern, plan) for pattern in (data.train, data.val) if pattern] if data else []
    for path, found in walk(place, plan.config.run_root):
        if path not in (plan.file, plan.config.env_file) and not any(covers(pattern, path) for pattern in shards):
            yield path, found


@lru_cache(maxsize=256)
def _memo(_place: str, _period: float) -> list[tuple[str, os.stat_result | None]]:
    """Keep a folder's listing for a sweep's next trials. A list that is stale only costs one more run."""
    return []


def _with_data(listed: RunInputs, plan: Plan, source: Source | None, *, may_be_stale: bool = False) -> RunInputs:
    places, unseen = _places_of(plan, source)
    data, large = {}, {}
    for place in places:
        entries = _memo(place, time.monotonic() // _FRESH_SECONDS) if may_be_stale else []
        entries += [] if entries else islice(_files_in(place, plan), _MOST_LISTED + 1)
        if len(entries) > _MOST_LISTED:
            large[_short(place, plan)] = os.path.realpath(place)
            continue
        for path, found in entries:
            name = _short(path, plan)
            frozen = name if name in listed.code else os.path.relpath(path, plan.config.workspace)
            if not found:
                unseen.append(f"{name}, which cannot be read")
            elif stat.S_ISREG(found.st_mode) and not (frozen in listed.code and _is_a_program(frozen, path)):
                known = listed.code.get(frozen, "->")
                data[name] = f"{found.st_size} {found.st_mtime_ns}" if known.startswith("->") else known
    return replace(listed, data=data, large=large, unseen=list(map(hiding.clean, unseen)))


def _is_a_program(name: str, path: str) -> bool:
    return is_code(name) or ("." not in os.path.basename(name) and os.access(path, os.X_OK))


def _changed_during_earlier_runs(run: RunDir, plan: Plan, now: RunInputs) -> list[str]:
    """List the files that changed during the last run of this name, or earlier ones as far as that one knew."""
    folders = [it for it in index.identity_folders(Path(plan.file)) if it.name.partition(":")[0] == plan.name]
    is_trial = len(folders) > 50  # looking through all of a large sweep for each trial would take minutes
    runs = index.newest_first([index.identity_folder(plan.identity)] if is_trial else folders)
    if not (last := next((other for other in runs if other.path != run.path), None)):
        return []
    before, traces = read(last), Traces(last)
    known, versions = set(before.earlier), before.code | before.data
    tracked, found = set(now.tracked), []
    for name, version in (now.code | now.data).items():
        if versions.get(name) == version:
            found += [name] * (name in known)
        elif name in now.data:
            moment = changed_at(_full(name, plan))
            found += [name] * (traces.in_attempt(moment) or traces.in_hook(moment))
        else:
            is_plain = not is_code(name, name in tracked) and not name.endswith(".json")
            found += [name] * traces.wrote(_full(name, plan), is_likely=is_plain or _is_likely_output(name, before))
    return found


def _is_likely_output(name: str, before: RunInputs) -> bool:
    """Say whether a file that changed while a run with these inputs was running is probably its output."""
    is_new = name not in before.code
    return (is_new and not is_code(name)) or name in before.earlier or is_named_as_output(name)


def write(run: RunDir, plan: Plan, source: Source | None, frozen: Code | None) -> None:
    """Record the run's data. One that has no `frozen` code has that of the workspace recorded too."""
    code = frozen or (Code.in_place(plan.config.workspace, source) if source else Code())
    found = _with_data(_of_code(code, plan), plan, source, may_be_stale=True)
    with suppress(Error, OSError):  # the earlier run may have just been removed
        found = replace(found, earlier=_changed_during_earlier_runs(run, plan, found))
    stored = {name: getattr(found, name) for name in ("data", "large", "unseen", "earlier")}
    write_whole(run.private / FILE, json.dumps(stored))
    if not frozen:
        replace(code, watched=_to_watch(found, plan)).write(run)


def _to_watch(found: RunInputs, plan: Plan) -> list[str]:
    """List the files that a retry must find unchanged: programs and their settings, but not data or notes."""
    tracked, names = set(found.tracked), []
    places = named_data(plan).places
    for name, version in found.code.items():
        path = _full(name, plan)
        is_config = name.endswith(".json") and (name not in found.data or path in places)
        is_kept = name in tracked and name not in found.data and not _FOR_PEOPLE.search(name)
        is_source = _is_a_program(name, path) or is_config or is_kept
        is_output = name not in tracked and (name in found.earlier or is_named_as_output(name))
        if is_source and not is_output and re.fullmatch(r"\w{64}", version) and name.isprintable():
            names.append(name)
    return names


def read(run: RunDir) -> RunInputs:
    try:
        found = _of_code(Code.read(run), run.plan)
    except Error:
        return RunInputs({}, [], is_whole=False)
    with suppress(ValueError, TypeError):
        if run.code_manifest.exists():
            return replace(found, **json.loads(text_of(run.private / FILE)))
    return replace(found, is_whole=False)


def differing(before: dict[str, str], after: dict[str, str]) -> list[str]:
    """List the files that differ, programs first. A file that could not be read differs from everything."""
    names = (name for name in before | after if before.get(name) != after.get(name) or before.get(name) == "")
    return sorted(names, key=lambda name: (not is_code(name), name))


def only_code(found: RunInputs, named: RunInputs, plan: Plan) -> dict[str, str]:
    """Return a run's code, less the data of `named`, which is that of all the runs that are compared."""

    def is_data(name: str) -> bool:
        names = (name, _full(name, plan)) if name.startswith("../") else (name,)
        is_in_large = any(is_within(own, place) for own in names for place in named.large)
        return any(own in named.data for own in names) or (is_in_large and not is_code(name))

    return {name: version for name, version in found.code.items() if not is_data(name)}


def all_data(each: list[RunInputs]) -> RunInputs:
    data = {name: "" for found in each for name in found.data}
    return RunInputs({}, [], data, {name: "" for found in each for name in found.large})


def _is_our_output(path: str) -> bool:
    """Say whether we are printing to this file, as in `containerrun up --cron >> nights.txt`."""
    with suppress(OSError):
        return any(os.path.samestat(os.stat(path), os.fstat(stream)) for stream in (1, 2))
    return False


class InputChanges:
    """Tells which files have changed since a run, leaving out what that run itself left behind."""

    def __init__(self, run: RunDir, plan: Plan, source: Source) -> None:
        self._run, self._plan, self._source = run, plan, source
        self._before, self._traces = read(run), Traces(run)
        self._earlier = set(self._before.earlier)

    @cached_property
    def _now(self) -> RunInputs:
        code = Code.in_place(self._plan.config.workspace, self._source)
        return _with_data(_of_code(code, self._plan), self._plan, self._source)

    @cached_property
    def _places(self) -> dict[str, bool]:
        return _places_of(self._plan, self._source)[0]

    @cached_property
    def _others(self) -> list[Traces]:
        """List the runs of any name in the same runs.toml that have started since."""
        runs = index.newest_first(index.identity_folders(Path(self._plan.file)))
        since = takewhile(lambda other: other.id[:15] >= self._run.id[:15], runs)
        return [Traces(other) for other in islice(since, _MOST_OTHER_RUNS)]

    @cached_property
    def _with_inputs(self) -> set[str]:
        """Find the places that held something when the run started, other than what earlier runs had left there."""
        paths = [_full(name, self._plan) for name in self._before.data.keys() - self._earlier]
        paths += [_full(name, self._plan) for name in self._before.large]
        return {place for place in self._places if any(covers(place, path) for path in paths)}

    def _is_left_in_workspace(self, name: str) -> bool:
        path, is_likely = _full(name, self._plan), _is_likely_output(name, self._before)
        if self._traces.wrote(path, is_likely=is_likely) or _is_our_output(path):
            return True
        return not is_code(name) and any(other.in_hook(changed_at(path)) for other in self._others)

    def _is_left_in_data(self, path: str) -> bool:
        """Say whether the run left this file among its data. The time is not enough, as data may arrive meanwhile."""
        moment, traces = changed_at(path), self._traces
        is_frozen = self._run.plan.config.snapshot and _short(path, self._plan) in self._source.files
        if is_frozen and not traces.in_hook(moment):
            return _is_our_output(path)  # the run could write only to its own copy
        places = [place for place in self._places if covers(place, path)]
        is_for_outputs = bool(places) and self._places[max(places, key=len)]
        if is_for_outputs and any(other.in_attempt(moment) or other.in_hook(moment) for other in self._others):
            return True
        if not (traces.in_attempt(moment) or traces.in_hook(moment)):
            return _is_our_output(path)
        inner = path.removeprefix(max(places, key=len, default=path)).lstrip("/")
        is_own_place = is_for_outputs or self._with_inputs.isdisjoint(places)
        # A shard may well be named as a model is, so only a cache or a log passes by its name.
        is_cache = is_named_as_output(inner, models=False)
        return is_own_place or is_cache or _short(path, self._plan) in self._earlier or traces.was_seen(path)

    def _is_required(self, path: str) -> bool:
        """Say whether `requires` names it. The plan's fingerprint reports changes to those."""
        return not {path, os.path.dirname(path)}.isdisjoint(self._plan.config.requires)

    def code(self) -> list[str]:
        plan, both = self._plan, [self._before, self._now]
        if not self._before.is_whole:
            return ["the code, of which that run has no full record"]
        names = differing(*(only_code(found, all_data(both), plan) for found in both))
        names = [name for name in names if not self._is_required(_full(name, plan))]
        names = [name for name in names if not self._is_left_in_workspace(name)]
        what = "uncommitted changes" if plan.git_commit and plan.git_commit == self._run.plan.git_commit else "code"
        return [printable(f"{what}: {some(names)}")] * bool(names)

    def _in_large(self, place: str) -> list[str]:
        """Find what is newer than the run's start in a place too large to list. A folder shows what has gone."""
        # The start is taken from a file's time, so that both come from the file system's own clock.
        since, folders, written = (self._run.private / FILE).stat().st_mtime, [], set()
        files: list[str] = []
        for path, found in _files_in(place, self._plan):
            if found and found.st_ctime < since:
                continue
            if found and stat.S_ISDIR(found.st_mode):
                folders.append(path)
            elif found and self._is_left_in_data(path):
                written |= set(map(str, Path(path).parents))
            elif len(files := [*files, path]) == _ENOUGH:
                break
        folders = [path for path in folders if not (path in written and self._traces.in_attempt(changed_at(path)))]
        return [_short(path, self._plan) for path in files or folders]

    def data(self) -> list[str]:
        before, now, plan = self._before, self._now, self._plan
        unseen = [printable(f"perhaps {what}") for what in now.unseen]
        if not before.is_whole:
            return unseen + ["the data, of which that run has no full record"] * bool(now.data or now.large)
        large = {name: _full(name, plan) for name in before.large | now.large}
        names = [name for name, path in large.items() if before.large.get(name, "") not in ("", os.path.realpath(path))]
        names += [name for name, path in large.items() if name not in now.large and path in self._places]
        names += [name for path in large.values() for name in self._in_large(path)]
        for name in differing(before.data, now.data):
            path = _full(name, plan)
            is_counted = os.path.dirname(path) in plan.config.requires or any(covers(it, path) for it in large.values())
            if not (is_counted or self._is_left_in_data(path)):
                names.append(name)
        return unseen + [printable(f"data: {some(names)}")] * bool(names)
