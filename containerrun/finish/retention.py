"""Decides which run directories may be removed, and removes them."""

import os
import re
import shutil
from itertools import islice
from pathlib import Path

from containerrun.errors import Unreachable
from containerrun.finish.promotion import has_model, snapshots
from containerrun.log import passed_over
from containerrun.plan.bind import view_of
from containerrun.plan.model import Identity
from containerrun.plan.paths import is_within
from containerrun.plan.promote_if import last_val_loss
from containerrun.record import events, index, links
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import SUCCEEDED, State
from containerrun.status.model import Status
from containerrun.status.observer import Observer


def _named_paths(run: RunDir) -> set[str]:
    """Lists every host path that the run's settings may name. A word that is no path matches nothing."""
    plan, config = run.plan, run.plan.config
    values = [*plan.settings.values(), *config.requires, *plan.args, plan.from_checkpoint, plan.previous_checkpoint]
    texts = {str(text) for value in values for text in (value if isinstance(value, list) else [value]) if text}
    words = texts | {text.partition("=")[2] for text in texts}
    words |= {word for text in texts for word in re.split(r"""[\s'"=,:;()<>|&]+""", text)}
    views = [view_of(config, stage) for stage in (None, *plan.stages)]
    return {os.path.realpath(view.meant(word)) for word in words if 0 < len(word) < 4096 for view in views}


def _paths_in_use(run_root: str) -> dict[str, set[str]]:
    """Returns the paths that each live or resumable run names, by its uid."""
    if hung := index.hung_roots(everything=True):
        raise Unreachable(f"{hung[0]} does not answer, and a run there may use what would be removed. Try again later.")
    beside = [RunDir(link.resolve()) for link in Path(run_root).glob(f"{links.LATEST}*")]
    newest = [run for folder in index.identity_folders(None) for run in islice(index.newest_first([folder]), 1)]
    runs = {run.path: run for run in index.open_runs() + beside + newest if links.identity_of(run)}
    # Asking whether a run is live may wait for a host. Its record is enough: only a success needs nothing more.
    return {run.plan.uid: _named_paths(run) for run in runs.values() if read_history(run).outcome != SUCCEEDED}


def _has_our_name(run: RunDir) -> bool:
    """Whether the folder has the name that we gave it. A run that the user has copied or renamed is never pruned."""
    tag = f"_{re.escape(run.plan.tag)}" if run.plan.tag else ""
    return bool(re.fullmatch(rf"\d{{8}}_\d{{6}}{tag}(_\d+)?", run.id)) and not run.path.is_symlink()


def _awaits_upload(status: Status) -> bool:
    """Whether its on_success failed or was cut short, so that its model may be nowhere else."""
    hooks = [event for event in status.history.events if isinstance(event, events.HookStarted | events.HookEnded)]
    last = next((event for event in reversed(hooks) if event.hook == "on_success"), None)
    return bool(last and (isinstance(last, events.HookStarted) or last.problem))


def _worth_keeping(finished: list[Status]) -> list[RunDir]:
    """Returns the newest run that has a model, and the best. A success may have one where we cannot see it."""
    losses = [(loss, status) for status in finished if (loss := last_val_loss(snapshots(status.history))) is not None]
    best_first = (status for _, status in sorted(losses, key=lambda pair: pair[0]))
    best = (one.run for one in best_first if one.state == State.SUCCEEDED or has_model(one.run, one.history))
    newest = (status.run for status in finished if has_model(status.run, status.history))
    doubtful = (status.run for status in finished if has_model(status.run, status.history, if_in_doubt=True))
    return [*islice(newest, 1), *islice(doubtful, 1), *islice(best, 1)]


def finished_runs(identity: Identity, run_root: str) -> list[tuple[Status, bool]]:
    """Lists the identity's finished runs, newest first, each with whether it is protected from pruning."""
    observer = Observer()
    statuses = observer.statuses(filter(_has_our_name, index.runs_of(identity, run_root)))
    last_success = next((status for status in statuses if status.state == State.SUCCEEDED), None)
    worth_keeping = _worth_keeping([status for status in statuses if not status.is_live]) if len(statuses) > 1 else []
    in_use = _paths_in_use(run_root) if len(statuses) > 1 else {}

    def is_protected(status: Status) -> bool:
        named = (path for uid, paths in in_use.items() if uid != status.run.plan.uid for path in paths)
        folder = os.path.realpath(status.run.path)
        is_source = any(is_within(path, folder) for path in named)
        is_valued = status is last_success or status.run in worth_keeping or _awaits_upload(status)
        return is_valued or is_source or links.is_promoted(status.run)

    return [(status, is_protected(status)) for status in statuses if not status.is_live]


def beyond_keep(finished: list[tuple[Status, bool]], keep: int | None) -> list[RunDir]:
    """Returns the runs that `keep` removes. The newest always stays, for `logs` and `--resume`."""
    older = [] if keep is None else finished[max(1, keep) :]
    return [status.run for status, protected in older if not protected and status.history.closed]


def surplus_runs(identity: Identity, run_root: str, keep: int | None) -> list[RunDir]:
    with passed_over(Unreachable):  # the next run that ends will remove them
        return [] if keep is None else beyond_keep(finished_runs(identity, run_root), keep)
    return []


def remove_run(run: RunDir) -> None:
    """Removes a run directory, following no link. plan.json goes last, so a half-removed run is still known."""
    for entry in list(os.scandir(run.path)):
        if entry.is_dir(follow_symlinks=False):
            shutil.rmtree(entry.path)
        elif entry.name not in (run.plan_file.name, run.events.name):
            os.unlink(entry.path)
    index.forget(run)
    run.events.unlink(missing_ok=True)
    run.plan_file.unlink()
    run.path.rmdir()
