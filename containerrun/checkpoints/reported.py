"""Finds the checkpoints of a stage that has no `checkpoint_glob` or trainer, among the saves that its ranks report."""

import glob
import os
import re
from collections.abc import Callable
from contextlib import suppress
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from containerrun.checkpoints.rules import is_named_best
from containerrun.config.schema import Stage
from containerrun.logs.reports import Message, Reports
from containerrun.plan.bind import Binding
from containerrun.record.layout import RunDir
from containerrun.trainers.base import Checkpoint, Setup
from containerrun.trainers.files import File, Files
from containerrun.trainers.in_rank.model_files import has_model_word, is_cache, is_surely_model, may_be_result
from containerrun.trainers.in_rank.saves import read_list
from containerrun.trainers.wholeness import is_whole

_MOST_CHECKED = 20
_REPORTED = (".pt", ".pth", ".ckpt", ".bin", ".tar", ".safetensors", ".distcp", "/")
_PART = re.compile(r"(?<![a-z])(optim|sched|(opt|scaler|rng|random|ema|args|config)(?![a-z]))", re.IGNORECASE)


class Save(NamedTuple):
    path: str
    """On the host. A folder's ends with a slash."""
    attempt: int
    log_size: int
    """Of the first rank's log, as the save began."""


def task_files_named(name: str, run: RunDir, stage: Stage, files: Files) -> list[File]:
    """Finds the file of that name in the folder of each of the stage's tasks, over all attempts."""
    return files.glob(f"{glob.escape(str(run.private))}/attempt*/{glob.escape(stage.name)}/*/{name}")


def seen_saves(run: RunDir, stage: Stage, files: Files) -> list[Save]:
    """Lists the saves that the stage's Python ranks have begun, oldest first."""
    view, saves = Binding(run.plan, stage, run.facts(1, stage.name)).view, []
    for file in task_files_named(run.task(1, stage.name, 0).saves.name, run, stage, files):
        attempt = int(file.path.split("/")[-4].removeprefix("attempt"))
        with suppress(OSError), files.open(file.path) as stream:
            for path, log_size in dict(read_list(os.fsdecode(stream.read()))).items():
                if on_host := view.outside(path):
                    saves.append(Save(on_host + "/" * path.endswith("/"), attempt, log_size))
    return sorted(saves, key=lambda save: (save.attempt, save.log_size))


def _preferred(paths: list[str], is_better: Callable[[str], object]) -> list[str]:
    return list(filter(is_better, paths)) or paths


def likely_checkpoints(paths: list[str]) -> list[str]:
    """Leave out data and results, and what is only saved beside a model, such as an optimizer's state."""
    paths = [path for path in paths if not (is_cache(path) or _is_result(path))]
    return _preferred(_preferred(paths, lambda path: not _PART.search(os.path.basename(path))), has_model_word)


def unreported_checkpoints(begun: list[str]) -> list[str]:
    """Pick the latest models among the saves that no hook reports with a step, such as numpy's, joblib's or Keras's."""
    paths = [path for path in dict.fromkeys(begun) if is_surely_model(path) and not path.endswith(_REPORTED)]
    return [path for path in likely_checkpoints(paths) if not _PART.search(os.path.basename(path))][-_MOST_CHECKED:]


def _is_result(path: str) -> bool:
    # With no suffix, `step_40` or `final` might be a note of some result, but not when torch has saved it.
    return may_be_result(path) and not re.fullmatch(r"[a-z]*[\d_-]*", os.path.basename(path))


class ReportedSaves:
    def __init__(self, run: RunDir, stage: str, setup: Setup) -> None:
        self._setup = setup
        self._pattern = f"attempt*/{glob.escape(stage)}/{run.reports(1, stage, 0).name}"
        self._run, self._followed = run, dict[Path, Reports]()
        self._saves: dict[str, Message] = {}
        """The last of each path, as rank 0 names it, oldest first."""
        self._training, self._last = 0, (Path(), dict[str, object]())
        self._whole: dict[tuple[str, float], bool | None] = {}

    def _read(self) -> None:
        for file in sorted(self._run.private.glob(self._pattern), key=lambda file: (len(str(file)), file)):
            for save in self._followed.setdefault(file, Reports(file, "saved")).read():
                if isinstance(path := save.get("path"), str) and isinstance(save.get("modified"), int | float):
                    self._saves.pop(path, None)
                    self._training += self._is_of_next_training(file, save)
                    self._saves[path], self._last = {**save, "training": self._training}, (file, save)

    def _is_of_next_training(self, file: Path, save: Message) -> bool:
        """Tell whether another program has begun since the last save, as fine-tuning does after pre-training."""
        last_file, last = self._last
        began, saved_at = save.get("began"), last.get("time")
        is_later = isinstance(began, float) and isinstance(saved_at, float) and began > saved_at
        # The same program in a later attempt goes on with the same training.
        return is_later and (file == last_file or save.get("program") != last.get("program", save.get("program")))

    def _checked(self, save: Message) -> Checkpoint | None:
        """Return it if it is still as it was saved."""
        files, host_path = self._setup.files, self._setup.host_path
        path, last = host_path(save["path"]), host_path(save.get("file") or save["path"])
        if not (path and last and (found := files.glob(glob.escape(path)))):
            return None
        witness = found if last == path else files.glob(glob.escape(last))
        if not witness or abs(witness[0].modified - save["modified"]) >= 1:
            return None
        if (key := (path, witness[0].modified)) not in self._whole or self._whole[key] is False:
            self._whole[key] = is_whole(found[0], files)
        if self._whole[key] is False:
            return None
        # best.pt may hold earlier weights than those of the step at which it was written.
        step = None if is_named_best(path) else save.get("step")
        return Checkpoint(path, step, witness[0].modified, tuple(dict.fromkeys((path, last))), proven=True)

    def whole(self) -> list[Checkpoint]:
        """List the last training's latest that are whole, one for each step."""
        self._read()
        outermost = [path for path in self._saves if os.path.dirname(path) not in self._saves]
        trainings = groupby(outermost[::-1][: 10 * _MOST_CHECKED], key=lambda path: self._saves[path]["training"])
        return next(filter(None, (self._whole_among([*paths][::-1]) for _, paths in trainings)), [])

    def _whole_among(self, paths: list[str]) -> list[Checkpoint]:
        latest = likely_checkpoints(paths)[-_MOST_CHECKED:]
        by_step: dict[int | str, Checkpoint] = {}
        # Of one step's files, the largest is the one that has the optimizer too.
        for path in sorted(latest, key=lambda path: self._saves[path].get("size", 0)):
            if found := self._checked(self._saves[path]):
                by_step[path if found.step is None else found.step] = found
        return list(by_step.values())
