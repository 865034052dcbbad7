"""Decides which run directories may be removed, and removes them."""

import os
import re
import shutil
from collections.abc import Container
from itertools import islice
from pathlib import Path

from containerrun.config.objective import Objective
from containerrun.errors import Error, Unreachable
from containerrun.finish.promotion import has_model
from containerrun.log import passed_over
from containerrun.plan.bind import view_of
from containerrun.plan.model import Identity
from containerrun.plan.paths import is_within
from containerrun.record import events, index, links
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import SUCCEEDED, State
from containerrun.status import score
from containerrun.status.model import Status
from containerrun.status.observer import Observer


def _named_paths(run: RunDir) -> set[str]:
    """Lists every host path that the run's settings may name. A word that is no path matches nothing."""
    plan, config = run.plan, run.plan.config
    values = [*plan.settings.values(), *config.requires, *plan.args, plan.from_checkpoint, plan.previous_checkpoint]
    values.append(plan.after)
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


def _worth_keeping(finished: list[Status], objective: Objective | None) -> dict[Path, str]:
    """Finds the newest run that has a model, and the best. A success may have one where we cannot see it."""
    by = objective or Objective()
    kept = [one for one in score.best_first(finished, by) if not one.exit_code or has_model(one.run, one.history)]
    newest = (status for status in finished if has_model(status.run, status.history))
    doubtful = (status for status in finished if has_model(status.run, status.history, if_in_doubt=True))
    found = {one.run.path: "it is the newest run with a model" for one in (*islice(newest, 1), *islice(doubtful, 1))}
    return found | {one.run.path: f"it has the best {by.name}" for one in kept[:1]}


def finished_runs(
    identity: Identity,
    run_root: str,
    objective: Objective | None = None,
    *,
    even_one: bool = False,
    outdone: Container[Path] = (),
) -> list[tuple[Status, str]]:
    """Lists the identity's finished runs, newest first, each with why it is protected from pruning, if it is.

    Those in `outdone` are not protected for being their tag's promoted, best or last.
    Raises Error if no run has given the objective, since the best is then not known.
    """
    statuses = Observer().statuses(filter(_has_our_name, index.runs_of(identity, run_root)))
    finished = [status for status in statuses if not status.is_live]
    last_success = next((status for status in statuses if status.state == State.SUCCEEDED), None)
    is_weighed = even_one or len(statuses) > 1
    objective = objective or score.stated_objective(statuses)
    if objective and len(finished) > 1 and not even_one:
        score.check_given(finished, objective)
    worth_keeping = _worth_keeping(finished, objective) if is_weighed else {}
    in_use = _paths_in_use(run_root) if is_weighed else {}

    def protection(status: Status) -> str:
        named = (path for uid, paths in in_use.items() if uid != status.run.plan.uid for path in paths)
        folder = os.path.realpath(status.run.path)
        counts = status.run.path not in outdone
        reasons = {
            "it is the promoted run": counts and links.is_promoted(status.run),
            "a live or resumable run uses its files": any(is_within(path, folder) for path in named),
            "its on_success failed, so its model may be nowhere else": _awaits_upload(status),
            worth_keeping.get(status.run.path, ""): counts and status.run.path in worth_keeping,
            "it is the last success": counts and status is last_success,
        }
        return next((why for why, holds in reasons.items() if holds), "")

    return [(status, protection(status)) for status in finished]


def beyond_keep(finished: list[tuple[Status, str]], keep: int | None) -> list[RunDir]:
    """Returns the runs that `keep` removes. The newest always stays, for `logs` and `--resume`."""
    older = [] if keep is None else finished[max(1, keep) :]
    return [status.run for status, protected in older if not protected and status.history.closed]


def surplus_runs(identity: Identity, run_root: str, keep: int | None) -> list[RunDir]:
    # The next run that ends will remove them. One that lacks its objective has been warned of that.
    with passed_over(Error):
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
