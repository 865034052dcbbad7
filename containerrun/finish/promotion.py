"""Decides which successful run becomes `promoted`, the one that the next run starts from, and links its model.

`promoted_model` is a relative link, and is replaced in one step. A file of the user's with that name is left alone.
History belongs to the path of runs.toml, so moving that file starts afresh.
"""

import os
import re
import shutil
from pathlib import Path
from typing import NamedTuple

import msgspec

from containerrun.checkpoints.saves import saved_models
from containerrun.config.objective import parse
from containerrun.diagnosis.training import early_end
from containerrun.errors import Error
from containerrun.plan import promote_if
from containerrun.plan.data.selection import SeenShard
from containerrun.plan.data.shards import parse_shard_table
from containerrun.plan.model import Plan
from containerrun.plan.paths import is_within
from containerrun.record import event_log, events, index, links
from containerrun.record.history import History, fold, read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import SUCCEEDED, State
from containerrun.status import score
from containerrun.status.model import Status
from containerrun.trainers.files import LocalFiles, inside, local_files
from containerrun.trainers.in_rank.model_files import may_be_result
from containerrun.trainers.wholeness import last_saved

NAME = "promoted_model"
_SUFFIX = r"\.[A-Za-z][A-Za-z0-9_]*"


def _stem(run: RunDir) -> str:
    """Returns the model link's name without its suffix. It has the identity's mark if the `promoted` link does."""
    identity = run.plan.identity
    usual = links.usual(run.path.parent, links.PROMOTED, identity)
    has_usual = usual.is_symlink() and Path(os.readlink(usual)).name == run.id
    return NAME + (f"@{identity.tag}" if identity.tag else "") + ("" if has_usual else links.own_mark(identity))


def _target(root: Path, checkpoint: str) -> str:
    folder, name = os.path.split(checkpoint.rstrip("/"))
    return os.path.relpath(os.path.join(os.path.realpath(folder), name), os.path.realpath(root))


def _run_behind(link: Path) -> RunDir | None:
    first = os.readlink(link).partition("/")[0]
    return RunDir(link.parent / first) if index.RUN_ID.fullmatch(first) else None


def _is_anothers(link: Path, run: RunDir) -> bool:
    """Whether a link is another identity's. The tag `a` with a `.pt` file is named as the tag `a.pt` with a folder."""
    other = _run_behind(link)
    return bool(other and links.identity_of(other) not in (None, run.plan.identity) and links.is_promoted(other))


def _remove_stale(run: RunDir, kept: Path | None, replaced: str) -> None:
    """Removes our own older model links: those into a run directory, or to the checkpoint promoted before."""
    root, identity = run.path.parent, run.plan.identity
    marked = NAME + (f"@{identity.tag}" if identity.tag else "") + links.own_mark(identity)
    ours = re.compile(f"({re.escape(_stem(run))}|{re.escape(marked)})({_SUFFIX})?")
    for link in root.glob(f"{NAME}*"):
        if link == kept or not ours.fullmatch(link.name) or not link.is_symlink() or _is_anothers(link, run):
            continue
        if _run_behind(link) or (replaced and os.readlink(link) == _target(root, replaced)):
            link.unlink()


def point(run: RunDir, checkpoint: str, replaced: str) -> str | None:
    """Link the checkpoint of a run that has just been promoted, in place of `replaced`. Returns what went wrong."""
    root = run.path.parent
    suffix = re.search(f"{_SUFFIX}$", os.path.basename(checkpoint)) if os.path.isfile(checkpoint) else None
    link = root / (_stem(run) + (suffix[0] if suffix else ""))
    try:
        is_taken = _is_anothers(link, run) if link.is_symlink() else link.exists()
        is_here = os.path.exists(checkpoint)  # it may be on another host's own disk
        if is_here and not is_taken:
            links.replace_link(link, _target(root, checkpoint), run)
        _remove_stale(run, link if is_here else None, replaced)
    except OSError as error:
        return f"cannot point {link} at the promoted checkpoint: {error.strerror}"
    if is_here and is_taken:
        return f"{link} is not this run's link, so it was left as it is. Move it away to have the promoted model there"
    return None


_ASIDE = "promoted_model"


class _Promoted(NamedTuple):
    run: RunDir
    history: History
    """As of its promotion: it may have been resumed since."""
    checkpoint: str


def promoted_run(plan: Plan) -> RunDir | None:
    return links.linked(plan.config.run_root, links.PROMOTED, plan.identity)


def _promoted(plan: Plan) -> _Promoted | None:
    if not (run := promoted_run(plan)):
        return None
    log = event_log.read(run)
    # A link that the user has pointed by hand promotes the run as it first ended.
    last = max((number for number, event in enumerate(log) if isinstance(event, events.Promoted)), default=0)
    ends = (n for n, event in enumerate(log) if isinstance(event, events.RunEnded) and event.state == State.SUCCEEDED)
    history = fold(log[: (last or next(ends, len(log))) + 1])
    path = _checkpoint_path(run, history)
    aside = run.private / _ASIDE / os.path.basename(path)
    return _Promoted(run, history, str(aside) if path and aside.exists() else path)


def _broken_link(plan: Plan) -> str:
    """Returns a message if the `promoted` link dangles, which does not mean that nothing has been promoted."""
    if not (broken := links.broken(plan.config.run_root, links.PROMOTED, plan.identity)):
        return ""
    return (
        f"{broken} points at {os.readlink(broken)}, which is gone or cannot be read. "
        "Point it at the right run with `ln -sfn`, or remove it to start afresh."
    )


def _check_link(plan: Plan, key: str) -> None:
    if problem := _broken_link(plan):
        raise Error(f"{key}: {problem}")


def _checkpoint_path(run: RunDir, history: History) -> str:
    path = history.checkpoint.path if history.checkpoint else ""
    # The run directory may have been moved or renamed since.
    below = re.fullmatch(rf".*/{re.escape(run.id[:15])}[^/]*/(.+)", path, re.DOTALL)
    return str(run.path / below[1]) if below and (run.path / below[1]).exists() else path


def previous_checkpoint(plan: Plan) -> str:
    if not (current := _promoted(plan)):
        if plan.uses_previous_checkpoint:
            _check_link(plan, "previous_checkpoint")
        return ""
    promoted, history, path = current
    if not history.checkpoint:
        return ""
    is_its_own = is_within(path, str(promoted.path)) and os.path.exists(path)
    if plan.uses_previous_checkpoint and not (is_its_own or plan.is_remote):  # other hosts are asked for it later
        _check_intact(promoted, history, path, history.checkpoint.modified)
    return path


def seen_shards(plan: Plan) -> list[SeenShard]:
    """Lists the shards that the promoted model has been trained on, where `data.only_new` asks."""
    if not (plan.config.data and plan.config.data.only_new):
        return []
    if not (promoted := promoted_run(plan)):
        _check_link(plan, "data.only_new")
        return []
    data = promoted.plan.config.data
    if not (data and data.train) or (plan.uses_previous_checkpoint and not read_history(promoted).checkpoint):
        return []
    file = promoted.seen_shards if data.only_new else promoted.shards
    try:
        if data.only_new:
            seen = msgspec.json.Decoder(SeenShard).decode_lines(file.read_bytes())
        else:
            seen = [
                SeenShard(*shard[:3]) for shard in parse_shard_table(os.fsdecode(file.read_bytes()))["train"].shards
            ]
    except (OSError, msgspec.DecodeError, ValueError, LookupError, SyntaxError):
        seen = []
    if not seen:
        raise Error(
            f"data.only_new: {file} is missing or damaged, so what the promoted model has seen is not known. "
            "Restore it, or train on every shard once with --set data.only_new=false."
        )
    return seen


def _check_intact(promoted: RunDir, history: History, path: str, modified: float) -> None:
    """Raises Error if the promoted checkpoint is gone, or another run has overwritten it since."""
    afresh = f"remove the `promoted` link in {promoted.path.parent} to start afresh"
    if not (found := local_files([path])):
        raise Error(f"previous_checkpoint: {path}, of the promoted run, is gone. Restore it, or {afresh}.")
    # A folder is recorded with its own time or with that of one of its files, and others may be a little later.
    times = [file.modified for file in (*found, *inside(LocalFiles(), path, "**/*").values())]
    ended = max([modified, *(event.seconds for event in history.of_kind(events.StageEnded))])
    if all(abs(time - modified) > 0.002 for time in times) or last_saved(found[0], LocalFiles()) > ended + 0.002:
        raise Error(
            f"previous_checkpoint: {path} has been written again since {promoted.label} was promoted. "
            f"Have each run save under ${{run_dir}}, and {afresh}."
        )


def _started_from(plan: Plan, promoted: RunDir, checkpoint: str) -> bool:
    given = [plan.from_checkpoint, plan.previous_checkpoint if plan.uses_previous_checkpoint else ""]
    places = [os.path.realpath(place) for place in (checkpoint, promoted.path) if place]
    return any(is_within(os.path.realpath(path), place) for path in filter(None, given) for place in places)


def _objection(run: RunDir, history: History, current: _Promoted | None) -> str | None:
    plan, rule = run.plan, run.plan.config.promote_if
    if not history.data and (skip := history.last(events.TooLittleData)):
        return skip.reason
    # Without a model to go on from, the shards would count as seen and what was learned from them would be lost.
    continues = plan.config.data and plan.config.data.only_new and plan.uses_previous_checkpoint
    if continues and not history.checkpoint:
        return "it wrote no checkpoint"
    guards_the_model = rule != promote_if.ALWAYS or not plan.rules.promotes_without_model
    if guards_the_model and current and _loses_the_model(run, history, current):
        return "it wrote no checkpoint" + _doubtful_model(current)
    if rule == promote_if.ALWAYS:
        return None
    if not current and promote_if.needs_promoted_run(rule) and (problem := _broken_link(plan)):
        return problem.rstrip(".")
    own, previous = snapshots(history), snapshots(current.history) if current else None
    is_itself = bool(current and current.run.id == run.id)
    measures = {"loss", "val_loss", *["metrics"] * bool(plan.config.objective)}
    if is_itself and not any(found.keys() & measures for found in own[len(previous or ()) :]):
        previous = None  # only stages that do not train have run again, so there is nothing to compare
    if rule:
        theirs = previous + _evaluated(current.history) if current and previous is not None else []
        return promote_if.objection(rule, own + _evaluated(history), theirs)
    why = _default_objection(run, history, current if previous is not None else None)
    return why and f'{why}. promote_if = "always" takes every success'


def _default_objection(run: RunDir, history: History, current: _Promoted | None) -> str | None:
    objective, own = parse(run.plan.config.objective), snapshots(history)
    status = Status(run, history, SUCCEEDED)
    value = score.score(status, objective)
    theirs = score.score(Status(current.run, current.history, SUCCEEDED), objective) if current else None
    if current and current.run.id != run.id and _started_from(run.plan, current.run, current.checkpoint):
        theirs = initial if (initial := promote_if.initial_score(own, objective)) is not None else theirs
    early = early_end(run, history) if current else ""
    why = promote_if.default_objection(own, objective, value, theirs, ended_early=early)
    # It may be NaN, or the name may be misspelled. Neither must let a worse model through.
    is_unjudged = current and run.plan.config.objective and value is None
    return why or (f"it gave no finite {objective.name}, its objective" if is_unjudged else None)


def _loses_the_model(run: RunDir, history: History, current: _Promoted) -> bool:
    """Whether promoting this run would replace a model by none. Only a recorded checkpoint can replace another."""
    if current.history.checkpoint:
        return not history.checkpoint
    return any(
        not has_model(run, history, if_in_doubt=doubt) and has_model(current.run, current.history, if_in_doubt=doubt)
        for doubt in (False, True)
    )


def _doubtful_model(current: _Promoted) -> str:
    """Name the file for which the promoted run is kept, if its owner may not think of it as a model."""
    files = [] if has_model(current.run, current.history) else saved_models(current.run, if_in_doubt=True)
    return f", and the promoted run wrote {files[-1].path}, which may be a model" if files else ""


def has_model(run: RunDir, history: History, *, if_in_doubt: bool = False) -> bool:
    """Whether the run saved a model, even one that no checkpoint_glob names. `if_in_doubt` counts `clf.pkl` too."""
    if history.checkpoint or any(run.path.glob("rescued/*")):
        return True
    if if_in_doubt and run.plan.config.snapshot and saved_models(run, if_in_doubt=True):
        return True
    return any(if_in_doubt or not may_be_result(file.path) for file in saved_models(run))


def snapshots(history: History) -> list[promote_if.Snapshot]:
    return [event.snapshot for event in history.of_kind(events.StageEnded) if event.snapshot]


def _evaluated(history: History) -> list[promote_if.Snapshot]:
    """Gives what the evaluations of checkpoints measured the form of a last stage's progress."""
    metrics = {name: value for event in history.evaluations for name, value in event.metrics.items()}
    losses = {name: value for found in snapshots(history) for name, value in found.items() if name.endswith("val_loss")}
    return [{"metrics": metrics} | (losses | {"val_loss": metrics["val_loss"]} if "val_loss" in metrics else {})]


def promote_if_better(run: RunDir, history: History) -> None:
    if run.plan.config.objective and not history.trial:  # a sweep tells of it once
        try:
            score.check_given([Status(run, history, SUCCEEDED)], parse(run.plan.config.objective))
        except Error as error:
            event_log.append(run, events.Warned(str(error).replace("no run has given", "the run gave no", 1)))
    current = _promoted(run.plan)
    # A driver may have been killed just after it moved the link.
    is_judged = current and current.run.id == run.id and len(current.history.events) >= len(history.events)
    if not is_judged and (objection := _objection(run, history, current)):
        event_log.append(run, events.NotPromoted(objection))
        return
    links.point(links.PROMOTED, run)
    if problem := point(run, _checkpoint_path(run, history), current.checkpoint if current else ""):
        event_log.append(run, events.Warned(problem))
    event_log.append(run, events.Promoted())
    shutil.rmtree(run.private / _ASIDE, ignore_errors=True)


def set_promoted_model_aside(run: RunDir, history: History, reset: events.StagesReset | None) -> None:
    """Copies the promoted model to safety before its run trains again, until the new one has been judged."""
    current, saved = _promoted(run.plan), history.checkpoint
    if not (current and current.run.id == run.id and saved and reset and saved.stage in reset.again):
        return
    model, aside = current.checkpoint, run.private / _ASIDE
    if aside.exists() or not os.path.exists(model):
        return
    partial = aside.with_suffix(".partial")
    try:
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir()
        (shutil.copytree if os.path.isdir(model) else shutil.copy2)(model, partial / os.path.basename(model))
        partial.rename(aside)
    except OSError as error:
        shutil.rmtree(partial, ignore_errors=True)
        raise Error(
            f"--from-stage: {model} is the promoted model, and cannot be copied to safety: {error.strerror or error}. "
            "Make room, or start a new run with --from-checkpoint."
        ) from None
    point(run, str(aside / os.path.basename(model)), model)
