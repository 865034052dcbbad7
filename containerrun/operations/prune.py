"""Finds what `prune` removes: runs beyond `keep`, superseded checkpoints, and leftover containers."""

import os
import re
import shutil
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from stat import S_ISDIR
from typing import NamedTuple

from containerrun.backends.registry import scheduler_for
from containerrun.checkpoints.choosing import Checkpoints
from containerrun.code.model import Code
from containerrun.config.merge import read_runs
from containerrun.config.objective import Objective, parse
from containerrun.errors import Error, Findings
from containerrun.finish import promotion, retention
from containerrun.nodes.runtimes.base import Leftover
from containerrun.nodes.runtimes.registry import users_by_runtime
from containerrun.operations.stop import settle
from containerrun.plan.draft import quick_draft
from containerrun.plan.model import Identity, Plan, Request
from containerrun.plan.paths import is_within
from containerrun.record import events, index, links
from containerrun.record.layout import RunDir
from containerrun.record.provenance import is_ours
from containerrun.record.states import State
from containerrun.status import score
from containerrun.status.model import Status
from containerrun.status.observer import Observer

# The record's own files, which a loose checkpoint_glob may match.
_RECORD_SUFFIXES = (".log", ".txt", ".csv", ".tsv", ".jsonl", ".diff")


class Removal(NamedTuple):
    what: str
    size: int | None
    """In bytes; None for a container."""
    remove: Callable[[], object]


def current_plan(identity: Identity) -> Plan:
    """Read the plan with the newest run's --set values, which may hold its run_root or a larger `keep`."""
    overrides = tuple(run.plan.overrides) if (run := index.newest_indexed(identity)) else ()
    findings = Findings()
    plan = quick_draft(Request(identity, overrides), findings).plan()
    findings.refuse()
    return plan


def current_objective(statuses: list[Status]) -> Objective | None:
    """Find the runs' objective. That of runs.toml comes first, as it may have been added or mended since they ran."""
    if len({status.run.plan.identity[:2] for status in statuses}) == 1:
        with suppress(Error):
            newest = max(statuses, key=lambda status: status.history.started_at or "")
            if text := current_plan(newest.run.plan.identity).config.objective:
                return parse(text)
    return score.stated_objective(statuses)


def all_plans(file: Path, findings: Findings) -> list[Plan]:
    """Read the plan of every run of the file, and of every tag that has been run."""
    unknown_keys = Findings()
    names = read_runs(file, unknown_keys)[1]
    unknown_keys.refuse()
    plans = []
    for label in sorted({*names, *(folder.name for folder in index.identity_folders(file))}):
        name, _, tag = label.partition(":")
        identity = Identity(str(file), name, tag or None)
        try:
            plans.append(current_plan(identity))
        except Error as error:
            if index.newest_indexed(identity):
                findings.warn(f"{identity} is left alone: {error}")
    return plans


def _size(path: str) -> int:
    try:
        stat = os.lstat(path)
        inside = os.listdir(path) if S_ISDIR(stat.st_mode) else []
    except OSError:
        return 0
    return stat.st_blocks * 512 + sum(_size(os.path.join(path, name)) for name in inside)


def _remove_files(paths: tuple[str, ...]) -> None:
    for path in reversed(paths):  # the file that marks a checkpoint as complete is its last
        if S_ISDIR(os.lstat(path).st_mode):
            shutil.rmtree(path)
        else:
            os.unlink(path)


def _link_targets(run: RunDir) -> set[str]:
    """Resolve the links in the run's directory, and those directly in run_root and the workspace."""
    paths = [os.path.join(folder, name) for folder, folders, names in os.walk(run.path) for name in folders + names]
    paths += [
        str(top / name) for top in (run.path.parent, Path(run.plan.config.workspace)) for name in index.listing(top)
    ]
    return {os.path.realpath(path) for path in paths if os.path.islink(path)} - {os.path.realpath(run.path)}


def _checkpoints(status: Status) -> Iterator[Removal]:
    run, history, top = status.run, status.history, os.path.realpath(status.run.path)
    stages = [Checkpoints(run, history, stage) for stage in run.plan.stages if stage.name in history.stages]
    thinned = [stage.superseded(succeeded=status.state == State.SUCCEEDED) for stage in stages]
    # Stages may share a folder, so what one of them keeps stays.
    kept = [
        checkpoint
        for stage, going in zip(stages, thinned, strict=True)
        for checkpoint in stage.own()
        if checkpoint not in going
    ]
    needed = {os.path.realpath(file) for checkpoint in kept for file in checkpoint.files}
    needed |= {target for target in _link_targets(run) if is_within(target, top)}

    if run.plan.config.snapshot:
        needed |= {os.path.join(top, run.code.name, name) for name in Code.read(run).files}

    def may_go(path: str) -> bool:
        place = os.path.realpath(path)
        first = os.path.relpath(place, top).partition("/")[0]
        is_record = first in (".", run.private.name, run.build.name) or place.endswith(_RECORD_SUFFIXES)
        is_needed = any(is_within(place, other) or is_within(other, place) for other in needed)
        return is_within(place, top) and not (is_record or is_needed or os.path.islink(path))

    found = {
        checkpoint.path: checkpoint for going in thinned for checkpoint in going if all(map(may_go, checkpoint.files))
    }
    for path, checkpoint in sorted(found.items(), key=lambda item: (item[1].step, item[0])):
        if found.keys().isdisjoint(map(str, Path(path).parents)):  # otherwise it goes with its folder
            yield Removal(
                f"checkpoint {path}", sum(map(_size, checkpoint.files)), partial(_remove_files, checkpoint.files)
            )


def _remove_named(run: RunDir, findings: Findings) -> None:
    """Remove a run, and point `latest` at the one before it. A link to a promoted model is left for the user."""
    identity, root, was_promoted = run.plan.identity, run.path.parent, links.is_promoted(run)
    latest = [link for link in root.glob(f"{links.LATEST}*") if link.is_symlink() and os.readlink(link) == run.id]
    retention.remove_run(run)
    for link in latest:
        link.unlink()
        if earlier := next((one for one in index.runs_of(identity, str(root)) if one.path.parent == root), None):
            links.point(links.LATEST, earlier)
    if was_promoted and not index.newest_indexed(identity):  # no run is left that a later one would go on from
        for link in root.glob(f"{links.PROMOTED}*"):
            if link.is_symlink() and os.readlink(link).partition("/")[0] == run.id:
                link.unlink()
    elif was_promoted:
        findings.warn(
            f"{links.usual(root, links.PROMOTED, identity)} now leads nowhere. "
            "Point it at another run with `ln -sfn`, or remove it to start afresh."
        )


def _is_linked(run: RunDir) -> bool:
    """Tell whether a link in run_root or the workspace leads into the run, other than those of its own tag."""
    tops = (run.path.parent, Path(run.plan.config.workspace))
    own = re.compile(rf"({links.LATEST}|{links.PROMOTED}|{promotion.NAME})[.@]{re.escape(run.plan.tag or '')}\b")
    paths = (top / name for top in tops for name in index.listing(top) if not own.match(name))
    return any(path.is_symlink() and is_within(os.path.realpath(path), os.path.realpath(run.path)) for path in paths)


def _outdone_trials(statuses: list[Status], observer: Observer) -> set[Path]:
    """Find the finished trials that a success of their sweep has beaten. Each is the best only of its own tag."""
    sweeps: dict[tuple[Identity, Path], list[Status]] = {}
    for status in statuses:
        trial, called_off = status.history.last(events.Trial), status.history.called_off
        if trial and (status.state == State.SUCCEEDED or (called_off and called_off.is_loser)):
            sweep = status.run.plan.identity._replace(tag=trial.sweep)
            sweeps.setdefault((sweep, status.run.path.parent), []).append(status)
    found = set()
    for place, named in sweeps.items():
        trials = observer.statuses(index.TrialFinder(*place).newest().values())
        by = current_objective(trials) or score.objective_of(trials)
        for best in score.best_first([one for one in trials if one.state == State.SUCCEEDED], by)[:1]:
            least = by.cost(score.score(best, by) or 0)
            beaten = (one for one in named if (value := score.score(one, by)) is not None and by.cost(value) > least)
            found |= {one.run.path for one in beaten if not _is_linked(one.run)}
    return found


def named_runs(runs: list[RunDir], observer: Observer, findings: Findings, *, force: bool) -> list[Removal]:
    """List those of the runs that `rm` may remove, oldest first. Why it may not remove the others is in `findings`."""
    removals, judged = [], dict[tuple[Identity, Path], dict[str, str]]()
    statuses = observer.statuses(sorted(runs, key=lambda run: index.age_order(run.id)))
    outdone = set() if force else _outdone_trials(statuses, observer)
    for status in statuses:
        run, place = status.run, (status.run.plan.identity, status.run.path.parent)
        if not is_ours(run):
            findings.add(f"{run.label} is another user's, and is not removed.")
            continue
        if status.is_live or (status := settle(observer, status)).is_live:
            findings.add(f"{run.label} is {status.state}. Stop it first: `containerrun down {run.label}`.")
            continue
        if not force and place not in judged:
            objective = current_objective([status])
            finished = retention.finished_runs(place[0], str(place[1]), objective, even_one=True, outdone=outdone)
            judged[place] = {os.path.realpath(one.run.path): why for one, why in finished}
        if not force and (why := judged[place].get(os.path.realpath(run.path), "it has been copied or renamed")):
            findings.add(f"{run.label} is kept, since {why}. --force removes it.")
        elif run.plan_file.exists():  # completing its record may have applied `keep`
            removals.append(Removal(f"run {run.path}", _size(str(run.path)), partial(_remove_named, run, findings)))
    return removals


def files(plan: Plan, *, checkpoints: bool) -> Iterator[Removal]:
    if plan.config.keep is None and not checkpoints:
        return
    objective = parse(plan.config.objective) if plan.config.objective else None
    finished = retention.finished_runs(plan.identity, plan.config.run_root, objective)
    surplus = retention.beyond_keep(finished, plan.config.keep)
    for run in reversed(surplus):
        yield Removal(f"run {run.path}", _size(str(run.path)), partial(retention.remove_run, run))
    for number, (status, protected) in enumerate(finished if checkpoints else []):
        # `--resume` may have to fall back on any of the newest run's.
        is_resumable = number == 0 and status.state != State.SUCCEEDED
        if not (protected or is_resumable or status.run in surplus) and status.history.closed:
            yield from _checkpoints(status)


def _is_orphan(leftover: Leftover, observer: Observer, only: Plan | None) -> bool:
    run = RunDir(leftover.run_dir)
    try:
        owner = run.plan_file.stat().st_uid
    except FileNotFoundError:
        is_meant = not only or str(run.path.parent) == only.config.run_root
        return is_meant and leftover.is_from_here
    except OSError:
        return False
    identity = links.identity_of(run)
    if not identity or owner != os.getuid() or run.plan.uid != leftover.uid:
        return False
    return (not only or identity == only.identity) and not observer.status(run).is_live


def _jobs(plans: list[Plan], findings: Findings) -> Iterator[Removal]:
    observer = Observer()
    for plan in (plan for plan in plans if plan.config.cluster):
        try:
            for status in observer.statuses(index.runs_of(plan.identity, plan.config.run_root)):
                run, history, batch = status.run, status.history, observer.scheduler(status.run).batch
                if not (status.is_live or observer.is_closing(status)) and (job := batch.leftover(run, history)):
                    yield Removal(f"{job} of {run.label}", None, partial(settle, observer, status))
        except Error as error:
            findings.warn(f"{plan.identity}: cannot look for leftover jobs: {error}")


def containers(plans: list[Plan], only: Plan | None, findings: Findings) -> Iterator[Removal]:
    """Find leftover containers on this machine, and on those that the plans have been run on."""
    yield from _jobs([only] if only else plans, findings)
    started = [plan for plan in plans if index.identity_folder(plan.identity).exists()]
    for runtime, users in users_by_runtime(started):
        places = [(host, plan) for plan in users for host in scheduler_for(plan).known_hosts.names]
        # Listed before any run is looked at, so that one that is resumed meanwhile cannot lose its new container.
        leftovers, observer = list(runtime.leftovers(places, findings)), Observer()
        yield from (Removal(found.what, None, found.remove) for found in leftovers if _is_orphan(found, observer, only))
