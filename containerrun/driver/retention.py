"""Which run directories may be removed, and removing them."""

import os
import shutil
from pathlib import Path

from containerrun.driver.observe import Observer
from containerrun.plan.model import Identity
from containerrun.plan.paths import is_within
from containerrun.record import index, links
from containerrun.record.layout import RunDir
from containerrun.record.status import Status


def _checkpoint_sources(observer: Observer, run_root: str) -> list[str]:
    """What live runs of any identity started from: those that we know of, and those beside ours."""
    beside = [RunDir(link.resolve()) for link in Path(run_root).glob(f"{links.LATEST}*")]
    runs = [run for run in index.open_runs() + beside if links.identity_of(run)]
    borrowers = [run for run in runs if run.plan.from_checkpoint or run.plan.previous_checkpoint]
    live = [status.run.plan for status in observer.statuses(borrowers) if status.is_live]
    return [
        os.path.realpath(path) for plan in live for path in (plan.from_checkpoint, plan.previous_checkpoint) if path
    ]


def finished_runs(identity: Identity, run_root: str) -> list[tuple[Status, bool]]:
    """The identity's finished runs, newest first, each with whether it is protected from pruning."""
    observer = Observer()
    statuses = observer.statuses(run for run in index.runs_of(identity, run_root) if not run.path.is_symlink())
    last_success = next((status for status in statuses if status.state == "succeeded"), None)
    sources = _checkpoint_sources(observer, run_root)

    def is_protected(status: Status) -> bool:
        is_source = any(is_within(source, os.path.realpath(status.run.path)) for source in sources)
        return status is last_success or is_source or links.is_promoted(status.run)

    return [(status, is_protected(status)) for status in statuses if not status.is_live]


def surplus_runs(identity: Identity, run_root: str, keep: int | None) -> list[RunDir]:
    """The newest run always stays: it is what `logs` shows and `--resume` continues."""
    if keep is None:
        return []
    older = finished_runs(identity, run_root)[max(1, keep) :]
    return [status.run for status, protected in older if not protected and status.history.closed]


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
