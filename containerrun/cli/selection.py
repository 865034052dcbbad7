"""Which run a RUN argument means."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from containerrun.cli.options import optional_config_file
from containerrun.errors import Error, Findings
from containerrun.plan.model import Identity, Request
from containerrun.record import index
from containerrun.record.layout import RunDir
from containerrun.status.observer import Observer
from containerrun.text import suggestion


def _unindexed(file: Path | None, name: str, tag: str | None) -> Iterator[RunDir]:
    """Runs that were started with another state directory, found through the file's run_root."""
    from containerrun.plan.draft import Draft

    with suppress(Error):
        if file:
            identity = Identity(str(file), name, tag)
            plan = Draft(Request(identity), Findings(), lambda _: 1, lambda _: None).plan()
            yield from index.runs_of(identity, plan.config.run_root)


def _live_or_newest(folders: list[Path], observer: Observer) -> RunDir | None:
    candidates = [run for run in index.open_runs() if index.identity_folder(run.plan.identity) in folders]
    live = [status.run for status in observer.statuses(candidates) if status.is_live]
    if len(live) > 1:
        raise Error("several runs are live. Name one:" + "".join(f"\n  {run.label}  {run.path}" for run in live))
    return live[0] if live else next(index.newest_first(folders), None)


def _named(reference: str, file: Path | None, observer: Observer) -> RunDir | None:
    label, _, run_id = reference.partition("/")
    name, _, tag = label.partition(":")
    folders = index.identity_folders(file)
    exact = [folder for folder in folders if folder.name == label]
    tagged = [] if tag else [folder for folder in folders if folder.name.startswith(f"{name}:")]
    if run_id:
        found = index.follow(folder / run_id for folder in exact + tagged)
        return next(found, None) or next((run for run in _unindexed(file, name, tag or None) if run.id == run_id), None)
    newest = next(index.newest_first(exact), None) if len(exact) == 1 else _live_or_newest(exact, observer)
    return newest or next(_unindexed(file, name, tag or None), None) or _live_or_newest(tagged, observer)


def select_run(reference: str | None, observer: Observer) -> RunDir:
    """NAME, NAME:TAG, NAME/ID or a run directory. With none: the one live run, else the newest.

    Near a runs.toml only its own runs are meant, so `down` never stops another project's.
    """
    file = optional_config_file()
    if reference and os.path.isfile(os.path.join(reference, "plan.json")):
        run: RunDir | None = RunDir(os.path.realpath(reference))
    elif reference:
        run = _named(reference, file, observer)
    else:
        run = _live_or_newest(index.identity_folders(file), observer)
    if run is None:
        where = f" from {file}" if file else ""
        if not reference:
            raise Error(f"nothing has been run{where} yet. Start a run with `containerrun up NAME`.")
        labels = [folder.name for folder in index.identity_folders(file)]
        fix = suggestion(reference, set(labels) - {reference}, "`containerrun ps -a` lists the runs.")
        raise Error(f"there is no run {reference}{where}. {fix}")
    _ = run.plan  # a damaged or newer record is refused here, once
    return run
