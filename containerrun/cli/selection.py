"""Finds the runs that a RUN argument means."""

import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path

from containerrun.cli.options import optional_config_file
from containerrun.config import adhoc
from containerrun.errors import Error, Findings
from containerrun.plan.model import Identity, Request, digest
from containerrun.record import index, links
from containerrun.record.layout import RunDir
from containerrun.status.observer import Observer
from containerrun.text import some, suggestion


def adhoc_folder(file: Path | None) -> Path:
    """Return where `run -- CMD` keeps the files of what is run near that runs.toml."""
    return index.state_folder() / "commands" / digest(str(file or ""))


def index_folders(file: Path | None) -> list[Path]:
    """List the index's folders for the file's runs, and for the commands that were run near it."""
    commands = adhoc_folder(file).resolve().glob("*.toml") if file else ()
    return [folder for own in (file, *commands) for folder in index.identity_folders(own)]


def _run_root(identity: Identity) -> str:
    from containerrun.plan.draft import quick_draft  # only a run that the index lacks needs the planner

    return quick_draft(Request(identity), Findings()).plan().config.run_root


def _unindexed(file: Path | None, name: str, tag: str | None) -> Iterator[RunDir]:
    """Yield runs that were started with another state directory, found through the file's run_root."""
    with suppress(Error):
        if file:
            identity = Identity(str(file), name, tag)
            yield from index.runs_of(identity, _run_root(identity))


def _live_or_newest(folders: list[Path], observer: Observer) -> RunDir | None:
    live = [status.run for status in observer.statuses(index.open_runs(folders)) if status.is_live]
    if len(live) > 1:
        raise Error("several runs are live. Name one:" + "".join(f"\n  {run.label}  {run.path}" for run in live))
    return live[0] if live else next(index.newest_first(folders), None)


def _named(reference: str, file: Path | None, observer: Observer) -> RunDir | None:
    label, _, run_id = reference.partition("/")
    name, _, tag = label.partition(":")
    folders = index_folders(file)
    exact = [folder for folder in folders if folder.name == label]
    tagged = [] if tag else [folder for folder in folders if folder.name.startswith(f"{name}:")]
    if run_id:
        found = index.follow(folder / run_id for folder in exact + tagged)
        return next(found, None) or next((run for run in _unindexed(file, name, tag or None) if run.id == run_id), None)
    newest = next(index.newest_first(exact), None) if len(exact) == 1 else _live_or_newest(exact, observer)
    return newest or next(_unindexed(file, name, tag or None), None) or _live_or_newest(tagged, observer)


def is_pattern(reference: str | None) -> bool:
    return bool(reference and re.fullmatch(r"[^/:]+:[^/]*[*?\[][^/]*", reference) and not os.path.isdir(reference))


def _in_tag_order(runs: Iterable[RunDir]) -> list[RunDir]:
    """Sort runs by name and tag, with sweep.2 before sweep.10."""

    def order(run: RunDir) -> str:
        return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(run.plan.identity))

    return sorted(runs, key=order)


def _newest_in(folders: Iterable[Path]) -> list[RunDir]:
    newest = (next(filter(links.identity_of, index.newest_first([folder])), None) for folder in folders)
    return _in_tag_order(filter(None, newest))


def _unindexed_matches(file: Path | None, name: str, pattern: str) -> list[RunDir]:
    newest: dict[str, RunDir] = {}
    with suppress(Error):
        if file:
            root = Path(_run_root(Identity(str(file), name, None)))
            for run_id in sorted(filter(index.RUN_ID.fullmatch, index.listing(root)), key=index.age_order):
                found = links.identity_of(run := RunDir(root / run_id))
                if found and found.tag and found[:2] == (str(file), name) and fnmatchcase(found.tag, pattern):
                    newest[found.tag] = run
    return _in_tag_order(newest.values())


def _matching(reference: str, file: Path | None) -> list[RunDir]:
    """List each matching tag's newest run. There is at least one."""
    name, _, pattern = reference.partition(":")
    tagged = [folder for folder in index_folders(file) if folder.name.startswith(f"{name}:")]
    runs = _newest_in(folder for folder in tagged if fnmatchcase(folder.name.partition(":")[2], pattern))
    runs = runs or _unindexed_matches(file, name, pattern)
    if not runs:
        where = f" from {file}" if file else ""
        raise Error(f"no run{where} matches {reference}. `containerrun ps -a` lists the runs.")
    if name != adhoc.NAME and len(files := sorted({run.plan.file for run in runs})) > 1:
        raise Error(f"{reference} matches runs from {some(files)}. Name one of these files with -c.")
    return runs


def _nothing_run(file: Path | None) -> Error:
    where = f" from {file}" if file else ""
    return Error(f"nothing has been run{where} yet. Start a run with `containerrun up NAME`.")


def newest_of_each() -> list[RunDir]:
    """List the newest run of each name and tag."""
    file = optional_config_file()
    if not (runs := _newest_in(index_folders(file))):
        raise _nothing_run(file)
    return runs


def select_runs(references: Iterable[str | None], observer: Observer) -> list[RunDir]:
    """Find the runs that the references mean, where NAME:PATTERN may mean many. No run comes twice."""
    runs: list[RunDir] = []
    for reference in references:
        if reference and is_pattern(reference):
            runs += _matching(reference, optional_config_file())
        else:
            runs.append(select_run(reference, observer))
    return list({os.path.realpath(run.path): run for run in runs}.values())


def select_run(reference: str | None, observer: Observer) -> RunDir:
    """Find the run that NAME, NAME:TAG, NAME/ID or a run directory means. With none: the one live run, else the newest.

    Near a runs.toml only its own runs are meant, so `down` never stops another project's.
    """
    file = optional_config_file()
    if reference and os.path.isfile(os.path.join(reference, "plan.json")):
        run: RunDir | None = RunDir(os.path.realpath(reference))
    elif reference and is_pattern(reference):
        run = (matches := _matching(reference, file))[0]
        if len(matches) > 1:
            listed = some([str(match.plan.identity) for match in matches])
            raise Error(f"{reference} matches {listed}, and this command takes one run. Name one.")
    elif reference:
        run = _named(reference, file, observer)
    else:
        run = _live_or_newest(index_folders(file), observer)
    if run is None:
        if not reference:
            raise _nothing_run(file)
        where = f" from {file}" if file else ""
        labels = [folder.name for folder in index_folders(file)]
        fix = suggestion(reference, set(labels) - {reference}, "`containerrun ps -a` lists the runs.")
        raise Error(f"there is no run {reference}{where}. {fix}")
    _ = run.plan  # a damaged or newer record is refused here, once
    return run


def run_to_wait_for(reference: str) -> str:
    """Find the directory of the run that `--after` names."""
    if not reference:
        raise Error("--after: name the run to wait for.")
    try:
        return str(select_run(reference, Observer()).path)
    except Error as error:
        raise error.reworded(f"--after: {error}") from None
