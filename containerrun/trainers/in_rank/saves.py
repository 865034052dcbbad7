"""Lists the models that a rank saves, and ends the rank before it changes one that is not its run's."""

from __future__ import annotations

import glob
import json
import os
import shutil
import time
from contextlib import suppress

from .fence import end_if_fenced
from .model_files import could_be_model, is_cache, is_surely_model, looks_like_model, may_be_result
from .written import LIST

SETTINGS = "CONTAINERRUN_SAVES"
"""A variable with a JSON object, which nodes/task_files.py describes."""
REFUSAL = "is a checkpoint that this run did not write"
_DESCRIBES_A_MODEL = ("config.json", ".index.json")
_JUST_MADE_SECONDS = 2
_SURELY_ABANDONED_SECONDS = 3600
_MOST_COPIES, _LARGEST_COPY = 20, 2 << 30
_settings = json.loads(os.environ.get(SETTINGS) or "{}")
_own: set[str] = set()
_reserved: set[str] = set()
_doubted: set[str] = set()
_temporary_folders: list[str] = []


def read_list(text: str) -> list[tuple[str, int]]:
    """Returns each save's path, and the size of the first rank's log then. A path that ends in / is a folder."""
    entries = []
    for line in text.splitlines():
        with suppress(ValueError, TypeError):  # the rank was killed in mid-line
            path, log_size = json.loads(line)
            entries.append((str(path), int(log_size)))
    return entries


def _note(path: str) -> None:
    if path.startswith(tuple(_temporary_folders)):
        return
    _own.add(path.rstrip("/"))
    log_size = 0
    with suppress(OSError):
        log_size = os.path.getsize(_settings["log"])
    with open(_settings["list"], "a") as file:
        file.write("\n" + json.dumps([path, log_size]))
    _heed_fence()


def _heed_fence() -> None:
    if _settings.get("may_be_fenced"):
        end_if_fenced(os.path.dirname(_settings["list"]))


def _is_within(path: str, folders: list[str]) -> bool:
    return any((path + "/").startswith(os.path.realpath(folder).rstrip("/") + "/") for folder in folders)


def _is_guarded(path: str) -> bool:
    """Tells whether a path is protected from overwriting. Files directly in the temporary folder are only scratch."""
    is_scratch = os.path.dirname(path) in ("/tmp", "/dev/shm", os.environ.get("TMPDIR"))
    if is_scratch or _settings["run_id"] in path:
        return False
    return _is_within(path, _settings["guarded"]) and not _is_within(path, _settings["free"])


def _is_listed(path: str) -> bool:
    while path not in _own and path != "/":
        path = os.path.dirname(path)
    return path in _own


def _is_recent(path: str) -> bool:
    return bool(os.stat(path).st_mtime >= _settings["since"])


def _is_by_a_program_of_ours(path: str) -> bool:
    """Tells whether a program such as `cp` wrote the file for this run: it is new, and no other run's Python wrote it.

    A container cannot see the other runs, so there it is never known.
    """
    with suppress(OSError):
        found, runs = os.stat(path), set(map(os.path.realpath, glob.glob(_settings["runs"])))
        own = os.path.realpath(os.environ.get("CR_RUN_DIR", ""))
        if found.st_ctime < _settings["since"] + 1 or found.st_uid != os.getuid() or own not in runs:
            return False
        for name in (f"{run}/{LIST}" for run in runs - {own}):
            if os.path.exists(name):
                with open(name, "rb") as file:
                    if not {path, os.path.dirname(path)}.isdisjoint(os.fsdecode(file.read()).split("\0")):
                        return False
        return True
    return False


def _is_anothers(path: str) -> bool:
    if _is_listed(path) or not os.path.isfile(path) or os.path.islink(path):
        return False
    try:
        found = os.stat(path)
        if _settings["lists_are_apart"] and _is_recent(path):
            return False
    except FileNotFoundError:
        return False
    age = time.time() - found.st_mtime
    if not found.st_size and age > _SURELY_ABANDONED_SECONDS:
        return False
    # Another rank of this run may have made it, and be about to list it.
    deadline = time.monotonic() + (_JUST_MADE_SECONDS if age < 60 else 0)
    while True:
        for name in glob.glob(_settings["lists"]):
            with open(name) as file:
                _own.update(listed.rstrip("/") for listed, _ in read_list(file.read()))
        if _is_listed(path) or time.monotonic() >= deadline:
            return not (_is_listed(path) or _is_by_a_program_of_ours(path))
        time.sleep(0.05)


def _keep_a_copy(path: str) -> None:
    """Backs up a file that may be another run's model or just a result, so that neither is lost on a guess."""
    if path in _doubted or len(_doubted) >= _MOST_COPIES or not (could_be_model(path) and _is_guarded(path)):
        return
    if path.endswith((".json", ".txt", ".yaml")) and "model" not in os.path.basename(path):
        return
    copy = f"{_settings['replaced']}{path}"
    with suppress(OSError):
        if not os.path.isfile(path) or not 0 < os.path.getsize(path) <= _LARGEST_COPY:
            return
        _doubted.add(path)
        is_new = os.path.getmtime(path) > _settings["since"] + 1
        if _is_listed(path) or (is_new and (_is_by_a_program_of_ours(path) or not glob.glob(_settings["runs"]))):
            return
        os.makedirs(os.path.dirname(copy), exist_ok=True)
        with open(path, "rb") as old, open(copy, "xb") as new:  # of several ranks, only the first
            shutil.copyfileobj(old, new)
        os.write(2, os.fsencode(f"containerrun: this run replaces {path}. What it held is kept in {copy}.\n"))


def _take(path: str, *, creates: bool) -> bool:
    """Claims a file for this run, or returns False if it is another's. In a race, the run that creates it wins."""
    if may_be_result(path):
        _keep_a_copy(path)
    elif _is_guarded(path):
        try:
            if creates:
                os.close(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666))
                _reserved.add(path)
            elif _is_anothers(path):
                return False
        except FileExistsError:
            if _is_anothers(path):
                return False
        except OSError:  # the script's own call will say why
            return True
    _note(path)
    return True


def _anothers_model_in(folder: str, *, deep: bool = False) -> str:
    for above, _, names in os.walk(folder) if _is_guarded(folder + "/.") and not _is_listed(folder) else ():
        for path in (os.path.join(above, name) for name in names):
            if is_surely_model(path) and _is_anothers(path):
                return path
        if not deep:
            break
    return ""


def _named(path: str) -> str:
    """Resolves the links in a path's folders, but not its last name."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _own_place(path: str) -> str:
    instead = f"{_settings['instead']}{path}"
    with suppress(OSError):
        os.makedirs(os.path.dirname(instead), exist_ok=True)
        _note(instead)
    return instead


def refuse(path: str, what: str, instead: str = "") -> None:
    """Ends the process, since a script that caught an exception would go on to a success with no model."""
    kept = f" This run's own is in {instead}." if instead and os.path.exists(instead) else ""
    message = os.fsencode(f"{path} {REFUSAL}, so it was not {what}.{kept}\n")
    with suppress(OSError):
        os.write(2, b"\nFileExistsError: " + message)
    with suppress(OSError), open(_settings["refusal"], "ab") as file:
        file.write(message)
    os._exit(1)


def before_open(path: str, flags: int) -> None:
    if not _settings:
        return
    path = os.path.realpath(path)
    if looks_like_model(path):
        if flags & os.O_EXCL:
            if not os.path.exists(path):
                _note(path)
        elif not _take(path, creates=bool(flags & os.O_CREAT)):
            refuse(path, "saved over")
        _reserved.discard(path)
    elif path.endswith(_DESCRIBES_A_MODEL) and os.path.exists(path) and not is_cache(path):
        weights = _anothers_model_in(os.path.dirname(path))
        if weights.endswith((".safetensors", ".bin")):
            refuse(weights, f"given another {os.path.basename(path)}")
    elif flags & os.O_TRUNC:
        _keep_a_copy(path)


def before_save(path: str, is_folder: bool) -> tuple[str, str] | None:
    """Claims the path of a model's save. If it is taken, returns the file in the way and where to save instead."""
    path = os.path.realpath(path)
    if not _settings or is_cache(path):
        return None
    taken = _anothers_model_in(path) if is_folder else "" if _take(path, creates=True) else path
    return (taken, _own_place(path)) if taken else None


def after_save(path: str) -> None:
    """Removes the empty file that reserved a name, if the save has failed."""
    if (path := os.path.realpath(path)) in _reserved:
        _reserved.discard(path)
        with suppress(OSError):
            if not os.path.getsize(path):
                os.remove(path)


def before_temporary_folder(path: str) -> None:
    """Lists a new temporary folder as this run's, with whatever a library or another program puts in it."""
    if _settings and _is_guarded(_named(path) + "/."):
        _note(_named(path) + "/")
        _temporary_folders.append(_named(path) + "/")


def _anothers_at(path: str) -> str:
    if os.path.isdir(path) and not os.path.islink(path):
        return _anothers_model_in(path, deep=True)
    return path if is_surely_model(path) and _is_guarded(path) and _is_anothers(path) else ""


def before_remove(path: str) -> None:
    if _settings.get("may_be_fenced") and (looks_like_model(path) or os.path.isdir(path)):
        _heed_fence()
    if _settings and (taken := _anothers_at(_named(path))):
        refuse(taken, "removed")


def before_rename(source: str, target: str) -> None:
    source, target = _named(source), _named(target)
    if not _settings or not os.path.exists(source) or os.path.islink(source):
        return
    # A new one may be the work of a program that this run has started, such as curl.
    if not _is_recent(source) and (taken := _anothers_at(source)):
        refuse(taken, "moved")
    if os.path.isdir(source):
        if not os.path.exists(target) and not is_cache(target + "/."):
            _note(target + "/")
    elif looks_like_model(target) or (source in _own and not is_cache(target)):
        if not _take(target, creates=True):
            instead = _own_place(target)
            with suppress(OSError):
                source = shutil.move(source, instead)
            refuse(target, "saved over", source)
        _reserved.discard(target)
    else:
        _keep_a_copy(target)
