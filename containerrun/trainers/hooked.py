"""Ships the hooks of in_rank/ to the ranks, and reads the list of checkpoints that a trainer's hook writes."""

import glob
import json
import re
from contextlib import suppress
from pathlib import Path

from containerrun.logs.lines import LineReader, Reading
from containerrun.trainers.base import Setup
from containerrun.trainers.files import File, Files
from containerrun.trainers.in_rank import extra
from containerrun.trainers.in_rank.rank import PREFIX
from containerrun.trainers.in_rank.training import SAVED_LIST

# Read now, before an upgrade can replace them.
_SOURCES = {file.stem: file.read_text() for file in Path(__file__).with_name("in_rank").glob("*.py")}
_ON_REQUEST = {"stacks"}
"""All other hooks go into every rank."""
_NUMBER = r"-?(?:\d+(?:\.\d+)?(?:e[-+]\d+)?|nan|inf)"
_STEP = re.compile(rf"{PREFIX}step (\d{{1,15}})(?:/(\d{{1,15}}))?((?: \| [^|\s]+ {_NUMBER})*)$")


def hook_files(*hooks: str) -> dict[str, str]:
    """Returns the hooks' texts by relative path, for a folder that is put first on the ranks' PYTHONPATH."""
    names = sorted(_SOURCES.keys() - _ON_REQUEST - {"sitecustomize"} | {*hooks})
    files = {f"containerrun_hooks/{name}.py": _SOURCES[name] for name in names}
    return files | {"sitecustomize.py": _SOURCES["sitecustomize"]}


class HookedReader(LineReader):
    """Reads a program's own lines or, in a stored run whose hook printed its steps into the log, those."""

    _is_hooked = False

    def may_match(self, text: str) -> bool:
        return PREFIX in text or super().may_match(text)

    def read(self, line: str) -> Reading | None:
        if match := _STEP.search(line):
            self._is_hooked = True
            values = {name: float(value) for name, value in map(str.split, match[3].split(" | ")[1:])}
            loss, val_loss = values.pop("loss", None), values.pop("val_loss", None)
            return Reading(int(match[1]), int(match[2]) if match[2] else None, loss, val_loss, metrics=values or None)
        self._is_hooked |= line.endswith(PREFIX + "following the trainer")
        return None if self._is_hooked or PREFIX in line else self.read_own(line)

    def read_own(self, line: str) -> Reading | None:
        return super().read(line)


def is_on_request(path: str, files: Files) -> bool:
    """Tells whether a checkpoint is an extra one, which the hook saved because it was asked to."""
    return Path(path).name.startswith(f"{extra.NAME}-") or bool(files.glob(f"{glob.escape(path)}/{extra.NAME}"))


def saved_files(setup: Setup) -> list[File] | None:
    """Lists the files that the ranks have saved and nobody has rewritten since. None if no hook ran."""
    try:
        with setup.files.open(f"{setup.python_folder}/{SAVED_LIST}") as stream:
            lines = stream.read().splitlines()
    except OSError:
        return None
    times: dict[str, float] = {}
    for line in lines:
        with suppress(ValueError, TypeError):  # the rank was killed in mid-line
            path, modified = json.loads(line)
            times[path] = float(modified)
    # A long run has saved thousands, whose names differ only in their numbers.
    folders = {folder: setup.host_path(folder or "/") for folder in {path.rpartition("/")[0] for path in times}}
    on_host, patterns = {}, set()
    for path, modified in times.items():
        folder, _, name = path.rpartition("/")
        if found := folders[folder]:
            on_host[f"{found}/{name}"] = modified
            above, _, last = found.rpartition("/")
            patterns.add(glob.escape(above) + re.sub(r"\d+", "[0-9]*", glob.escape(f"/{last}/{name}")))
    files = (file for pattern in sorted(patterns) for file in setup.files.glob(pattern))
    return [file for file in files if file.path in on_host and abs(file.modified - on_host[file.path]) < 1]
