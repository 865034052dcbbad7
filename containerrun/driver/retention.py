"""Which run directories may be removed, and removing them."""

import os
import re
import shutil
from pathlib import Path

from containerrun.driver.observe import Observer
from containerrun.plan.model import Identity
from containerrun.plan.paths import is_within
from containerrun.record import index, links
from containerrun.record.layout import RunDir
from containerrun.status.model import Status


def _sources(run: RunDir) -> list[str]:
    return [os.path.realpath(path) for path in (run.plan.from_checkpoint, run.plan.previous_checkpoint) if path]


def _checkpoint_sources(observer: Observer, run_root: str) -> list[str]:
    """What live runs of any identity started from: those that we know of, and those beside ours."""
    beside = [RunDir(link.resolve()) for link in Path(run_root).glob(f"{links.LATEST}*")]
    runs = [run for run in index.open_runs() + beside if links.identity_of(run)]
    borrowers = [run for run in runs if run.plan.from_checkpoint or run.plan.previous_checkpoint]
    return [path for status in observer.statuses(borrowers) if status.is_live for path in _sources(status.run)]


def _has_our_name(run: RunDir) -> bool:
    """A run that someone has copied or renamed, say to 20260301_030000_best, is theirs to keep."""
    tag = f"_{re.escape(run.plan.tag)}" if run.plan.tag else ""
    return bool(re.fullmatch(rf"\d{{8}}_\d{{6}}{tag}(_\d+)?", run.id)) and not run.path.is_symlink()


def finished_runs(identity: Identity, run_root: str) -> list[tuple[Status, bool]]:
    """The identity's finished runs, newest first, each with whether it is protected from pruning."""
    observer = Observer()
    statuses = observer.statuses(filter(_has_our_name, index.runs_of(identity, run_root)))
    last_success = next((status for status in statuses if status.state == "succeeded"), None)
    sources = _checkpoint_sources(observer, run_root)
    if statuses and statuses[0] is not last_success and not statuses[0].history.checkpoint:
        sources += _sources(statuses[0].run)  # `--resume` would start from there again

    def is_protected(status: Status) -> bool:
        is_source = any(is_within(source, os.path.realpath(status.run.path)) for source in sources)
        return status is last_success or is_source or links.is_promoted(status.run)

    return [(status, is_protected(status)) for status in statuses if not status.is_live]


def beyond_keep(finished: list[tuple[Status, bool]], keep: int | None) -> list[RunDir]:
    """The newest run always stays: it is what `logs` shows and `--resume` continues."""
    older = [] if keep is None else finished[max(1, keep) :]
    return [status.run for status, protected in older if not protected and status.history.closed]


def surplus_runs(identity: Identity, run_root: str, keep: int | None) -> list[RunDir]:
    return [] if keep is None else beyond_keep(finished_runs(identity, run_root), keep)


def remove_run(run: RunDir) -> None:
    """Links are removed and not followed. plan.json goes last, so that a half-removed run is still known as ours."""
    for entry in list(os.scandir(run.path)):
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry.path)
        elif entry.name not in (run.plan_file.name, run.events.name):
            os.unlink(entry.path)
    index.forget(run)
    run.events.unlink(missing_ok=True)
    run.plan_file.unlink()
    run.path.rmdir()
