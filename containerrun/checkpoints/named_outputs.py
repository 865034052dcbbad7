"""Keeps a run from saving over a model at an absolute path that its settings name.

This is checked beforehand, since no hook sees the saves of a program that is not Python.
"""

import os
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from containerrun.checkpoints.ownership import is_running
from containerrun.code.left_behind import Traces, changed_at
from containerrun.code.named_data import absolute_words, named_in_settings, walk
from containerrun.config.scripts import MENTIONS_PYTHON
from containerrun.errors import WouldOverwrite
from containerrun.plan.model import Plan, digest
from containerrun.plan.paths import host_path, is_within
from containerrun.record import index
from containerrun.record.layout import RunDir, text_of
from containerrun.trainers.in_rank.model_files import is_surely_model

WAYS_ON = "To keep both, write ${run_dir} in place of that folder. To let this run save over it, add --overwrite."
_NOT_A_SAVE = re.compile(r"(?i)cache|_home|glob|shared|resume|load|init|pretrained|(?<![a-z])(from|base|teacher)")
_FOR_LOGS = re.compile(r"(?i)^(>+|tee)$|(?<![a-z])(log(s|dir|file|ging)?|results?|wandb|tensorboard)(?![a-z])")
_DOWNLOAD = re.compile(r"\b(wget|curl|aria2c|gdown|download|rclone|gsutil|s3)\b")
_TIME_OR_HASH = re.compile(r"\d{4}-\d\d-\d\d|(?<![\d_])_?[1-9]\d{7}|(?=\d*[a-f])(?=[a-f]*\d)[0-9a-f]{8}")
_IN_STEP_FOLDER = re.compile(r"(?i)/((step|iter|epoch|checkpoint|ckpt|last|best|final)[^/]*)?")
_PYTHON = re.compile(rf"{MENTIONS_PYTHON}|\b(uv|trl)\b")
_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_SAY_WHAT_RUNS = ("command", "shell", "launcher")
_MOST_ENTRIES = 2000


class NamedOutput(NamedTuple):
    path: str
    is_output: bool
    """Whether its flag says that it is written. Otherwise it may as well be read."""
    key: str
    """Its key in the index of writers, which runs share if they use the path for the same purpose."""
    flag: str


def _places(plan: Plan) -> Iterator[NamedOutput]:
    config = plan.config
    free = [config.run_root, *(host_path(config.workspace, text) for text in config.shared)]
    lines = [line for stage in plan.stages for line in f"{stage.prelude}\n{stage.shell}".splitlines()]
    fetched = " ".join(filter(_DOWNLOAD.search, lines))
    for path, flag, is_output in sorted(absolute_words(plan)):
        is_free = any(is_within(path, folder) for folder in free) or os.path.dirname(path) in ("/tmp", "/dev/shm")
        is_fetched = os.path.basename(path) in fetched
        if not (is_free or is_fetched or _NOT_A_SAVE.search(flag) or is_within(config.workspace, path)):
            use = "" if is_output else f"{plan.file}\0{plan.name}\0{flag}"
            yield NamedOutput(path, is_output, f"{path}/{digest(f'{use}{plan.hosts}')}", flag)


def _is_model_file(place: NamedOutput) -> bool:
    return "." in os.path.basename(place.path) and is_surely_model(place.path) and not os.path.isdir(place.path)


def _is_empty(path: str) -> bool:
    return not (index.listing(Path(path)) if os.path.isdir(path) else os.path.lexists(path))


def models_to_be_saved(plan: Plan) -> list[str]:
    """List the model files that the plan names for outputs, or that are not there to be read."""
    return [p.path for p in _places(plan) if _is_model_file(p) and (p.is_output or _is_empty(p.path))]


def claim_named_places(plan: Plan, run: RunDir) -> None:
    for place in _places(plan):
        if place.is_output or _is_empty(place.path):
            index.add_writer(place.key, run, plan.main_stage.name)


def _saved_unseen(plan: Plan, place: NamedOutput, other: RunDir) -> Iterator[str]:
    """List what a program of the other run saved there, under a name that this run would choose too."""
    traces, theirs = Traces(other), other.plan
    differing = [str(value) for key, value in theirs.settings.items() if plan.settings.get(key) != value]
    marks = [*differing, *(set(theirs.args) - set(plan.args)), theirs.tag if theirs.tag != plan.tag else ""]
    for path, _ in islice(walk(place.path, plan.config.run_root), _MOST_ENTRIES):
        name = path.removeprefix(place.path)
        words = (rf"(?<![^\W_]){re.escape(mark)}(?![^\W_])" for mark in marks if mark)
        if is_surely_model(path) and os.path.isfile(path) and traces.in_attempt(changed_at(path)):
            is_apart = _TIME_OR_HASH.search(name) or any(re.search(word, name) for word in words)
            was_seen = traces.was_seen(path) or (
                name and traces.was_seen(os.path.dirname(path)) and name.count("/") > 1
            )
            if not (is_apart or was_seen):
                yield path


def _starts_python(plan: Plan) -> bool:
    """Tell whether the hook will see the saves. The commands may leave it to a shell script to start Python."""
    texts = [str(value) for key, value in plan.settings.items() if key.rpartition(".")[2] in _SAY_WHAT_RUNS]
    texts += [text_of(Path(path)) for path in named_in_settings(plan) if path.endswith((".sh", ".bash"))]
    return any(_PYTHON.search(_COMMENT.sub("", text)) for text in texts)


def unwatched_outputs(plan: Plan) -> list[str]:
    """List the absolute places that the settings name for outputs, if no hook sees what is saved there."""
    places = [place.path for place in _places(plan) if place.is_output]
    return places if places and not _starts_python(plan) else []


def _models_by_hand(plan: Plan, place: NamedOutput) -> Iterator[str]:
    """List the models that lie in an output folder as a trainer would save them, and that the run is not given."""
    given = {path for path, _, is_output in absolute_words(plan) if not is_output} | {plan.from_checkpoint}
    runs = [run for run, _ in index.writers_to(place.key)]
    if any(map(is_running, runs)):  # what is there may be theirs, and they have been through this check
        return
    writers = list(map(Traces, runs))
    for path, _ in islice(walk(place.path, plan.config.run_root), _MOST_ENTRIES):
        folder, name = os.path.split(path.removeprefix(place.path))
        is_candidate = _IN_STEP_FOLDER.fullmatch(folder) and not _TIME_OR_HASH.search(name) and is_surely_model(path)
        if is_candidate and os.path.isfile(path) and os.path.getsize(path):
            is_given = any(other and other != place.path and is_within(path, other) for other in given)
            if not (is_given or any(traces.in_attempt(changed_at(path)) for traces in writers)):
                yield path


def check_named_places_are_free(plan: Plan) -> None:
    """Raise WouldOverwrite if a run that has saved nothing yet would save over a model that is not its own."""
    for place in () if plan.overwrite else _places(plan):
        is_file = _is_model_file(place)
        if is_file and place.is_output and os.path.isfile(place.path) and os.path.getsize(place.path):
            raise WouldOverwrite(f"this run would save over {place.path}, which is not its own. {WAYS_ON}")
        if place.is_output and not is_file and not _starts_python(plan):
            for path in _models_by_hand(plan, place):
                raise WouldOverwrite(f"this run could save over {path}, which is not its own. {WAYS_ON}")
    check_no_other_run_saves_there(plan)


def check_no_other_run_saves_there(plan: Plan, own: RunDir | None = None) -> None:
    """Raise WouldOverwrite if another run is saving, or has saved, in a named place. `own` has trained before."""
    for place in () if plan.overwrite else _places(plan):
        # Until the other has saved in a folder, nothing shows that the two would choose different names.
        may_get_models = place.is_output and not _FOR_LOGS.search(place.flag)
        is_for_one = _is_model_file(place) or (may_get_models and not _starts_python(plan))
        for other, _ in index.writers_to(place.key):
            if other.plan.uid == plan.uid or None not in (plan.node_rank, other.plan.node_rank):
                continue
            if is_for_one and other.plan.identity != plan.identity and is_running(other):
                raise WouldOverwrite(f"this run would save to {place.path}, as {other.label} is doing. {WAYS_ON}")
            for path in _saved_unseen(plan, place, other):
                if not (own and Traces(own).in_attempt(changed_at(path))):
                    raise WouldOverwrite(f"this run could save over {path}, which {other.label} saved. {WAYS_ON}")
