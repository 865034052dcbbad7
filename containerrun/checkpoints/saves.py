"""Finds the models that a run has written, without a `checkpoint_glob` or a trainer to point at them."""

import glob
import os
import re
from collections.abc import Iterator
from shlex import join

from containerrun.checkpoints.named_outputs import unwatched_outputs
from containerrun.checkpoints.reported import seen_saves, task_files_named
from containerrun.config.schema import Stage
from containerrun.errors import Error
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.machines.local import LocalMachine
from containerrun.plan.bind import Binding
from containerrun.plan.model import launcher_of
from containerrun.plan.paths import is_within
from containerrun.record import events
from containerrun.record.history import History, read_history
from containerrun.record.layout import PRIVATE, RunDir, text_of
from containerrun.trainers.files import File, Files
from containerrun.trainers.in_rank import written
from containerrun.trainers.in_rank.model_files import UNFINISHED_FOLDER, could_be_model, looks_like_model
from containerrun.trainers.wholeness import is_whole

_NEVER_ENTERED = (PRIVATE, ".git", "site-packages", "node_modules", "__pycache__", f"{UNFINISHED_FOLDER}*")
_PATIENCE_SECONDS = 600


def last_saved(run: RunDir, history: History) -> str:
    """Returns the path that a host must be able to see if the run is to move there."""
    if history.checkpoint:
        return history.checkpoint.path
    stages = [stage for stage in run.plan.stages if stage.name == history.stage]
    paths = [save.path for stage in stages for save in seen_saves(run, stage, LocalMachine())]
    outside = (path for path in reversed(paths) if not is_within(os.path.realpath(path), os.path.realpath(run.path)))
    return next((path for path in outside if not path.endswith("/")), "")


def _files_at(machine: Machine, places: list[str], left_out: list[str]) -> Iterator[File]:
    """Yields the plain files at or below those paths. No link is followed."""
    tests = [("-name", name) for name in _NEVER_ENTERED] + [("-path", glob.escape(path)) for path in left_out]
    pruned = [word for test in tests for word in ("-o", *test)][1:]
    for start in range(0, len(places), 500):
        find = ["find", *places[start : start + 500], "(", *pruned, ")", "-prune", "-o", "-type", "f", "-size", "+0"]
        script = join([*find, "-exec", "stat", "-c", "%s %.9Y %n", "{}", "+"]) + " 2>/dev/null; true"
        for size, modified, path in re.findall(r"(?m)^(\d+) ([\d.]+) (/.+)$", machine.sh(script, _PATIENCE_SECONDS)):
            yield File(path, int(size), float(modified))


def _first_start(run: RunDir, history: History, stage: Stage, files: Files) -> float | None:
    """Tells when the stage first started, by the file system's clock where that can be read."""
    starts = [start.seconds for start in history.of_kind(events.StageStarted) if start.stage == stage.name]
    scripts = task_files_named(run.task(1, stage.name, 0).script.name, run, stage, files)
    return min((script.modified for script in scripts), default=starts[0]) if starts else None


def written_models(
    run: RunDir, history: History, stage: Stage, machine: Machine, *, if_in_doubt: bool = False
) -> list[File]:
    """Lists, oldest first and whole or not, the models in the run's directory and those seen to be saved elsewhere.

    With `if_in_doubt`, all that a later attempt could save over and that may be a model, whoever has written it.
    """
    if (since := _first_start(run, history, stage, machine)) is None:
        return []
    top, real_top = str(run.path), os.path.realpath(run.path)
    seen = {
        top + save.path[len(real_top) :] if is_within(save.path, real_top) else save.path
        for save in seen_saves(run, stage, machine)
    }
    places = [top + "/", *sorted(path for path in seen if not is_within(path, top)), *unwatched_outputs(run.plan)]
    left_out, config = [run.set_aside, run.build], run.plan.config
    if if_in_doubt:
        left_out += [run.path / "rescued", run.diverted]
        view = Binding(run.plan, stage, run.facts(1, stage.name)).view
        others = map(view.outside, filter(could_be_model, set(text_of(run.path / written.LIST).split("\0")) - {""}))
        places += [path for path in others if path and os.path.isfile(path) and not path.startswith("/dev/shm/")]
    found = set(_files_at(machine, places, list(map(str, left_out))))
    if if_in_doubt and not config.snapshot:
        found.update(_files_at(machine, [config.workspace + "/"], [config.run_root, top]))
    trains = launcher_of(stage).trains or stage == run.plan.main_stage
    is_model = could_be_model if if_in_doubt and trains else looks_like_model
    # The names above the run's directory, or its own tag, say nothing of a file in it.
    models = (file for file in found if file.path in seen or is_model(file.path.removeprefix(top + "/")))
    return sorted((file for file in models if file.modified >= since), key=lambda file: (file.modified, file.path))


def saved_models(run: RunDir, *, if_in_doubt: bool = False) -> list[File]:
    """Lists, oldest first, the run's models that this machine can see and that are not known to be torn."""
    history, here, found = read_history(run), LocalMachine(), set[File]()
    for stage in run.plan.stages:
        with passed_over(Error):
            found.update(written_models(run, history, stage, here, if_in_doubt=if_in_doubt))
    return sorted((file for file in found if is_whole(file, here) is not False), key=lambda file: file.modified)
