"""Sees each write of a Python rank before it begins, and tells own_copy.py, written.py, saves.py and saved.py.

Python's audit events show what is written from Python. What is written from native code has to be wrapped.
"""

from __future__ import annotations

import os
import sys
from _thread import get_ident
from importlib import import_module

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

SAVERS = {
    "torch.serialization": ("save", 1, "f"),
    "torch.jit._script": ("RecursiveScriptModule.save", 1, "f"),
    "safetensors": ("serialize_file", 1, "filename"),
    "transformers.modeling_utils": ("PreTrainedModel.save_pretrained", 1, "save_directory"),
    "xgboost.core": ("Booster.save_model", 1, "fname"),
    "lightgbm.basic": ("Booster.save_model", 1, "filename"),
}
"""By module: the function, and the position and name of the argument that says where it saves."""
_OPENED_NATIVELY = "h5py._hl.files"
_EVENTS = {
    "open": (),
    "sys.excepthook": (),
    "os.truncate": (),
    "tempfile.mkdtemp": (),
    "sqlite3.connect": (),
    "os.chmod": ((0, 2),),
    "os.utime": ((0, 3),),
    "os.rename": ((0, 2), (1, 3)),
    "os.remove": ((0, 1),),
    "shutil.rmtree": ((0, 1),),
    "os.mkdir": ((0, 2),),
    "os.rmdir": ((0, 1),),
    "os.link": ((1, 3),),
    "os.symlink": ((1, 2),),
}
"""For each path that an event changes: which of its arguments are that path and the folder that it is relative to."""
_WRITING = os.O_WRONLY | os.O_RDWR
_busy: set[int] = set()
"""The threads that are inside this hook, whose own writes must not come back to it."""
_told: set[str] = set()


def _tell(hook: str, function: str, *args: Any) -> Any:
    if get_ident() in _busy:
        return None
    _busy.add(get_ident())
    try:
        return getattr(import_module(f"{__package__}.{hook}"), function)(*args)
    except Exception as error:
        if hook == "own_copy" and isinstance(error, OSError):
            raise  # with no copy of its own, the write would reach the workspace
        if hook not in _told and not isinstance(error, ImportError):  # as when Python is shutting down
            _told.add(hook)
            print(f"containerrun: passed over in {function}: {error!r}", file=sys.stderr)
        return None
    finally:
        _busy.discard(get_ident())


def _path(given: Any, folder: int | None = None) -> str:
    """Makes a path absolute, following no link. Empty for a descriptor, a buffer, and what is never an output."""
    try:
        path = os.fsdecode(given)
        if not path.startswith("/"):
            above = os.getcwd() if folder is None or folder < 0 else os.readlink(f"/proc/self/fd/{folder}")
            path = f"{above}/{path}"
    except (TypeError, ValueError, OSError):
        return ""
    return "" if "/__pycache__/" in path or path.startswith(("/proc/", "/dev/null")) else path


def _before_open(path: str, flags: int) -> None:
    if path:
        if not flags & os.O_EXCL:  # that fails on a link, as it would on the file
            _tell("own_copy", "before_write", path, not flags & os.O_TRUNC)
        _tell("written", "note", path)
        _tell("saves", "before_open", path, flags)


def _before_database(name: Any) -> None:
    """Gives the run its own copy of a database. SQLite opens it natively, and by default for writing."""
    options = ""
    if isinstance(name, str) and name.startswith("file:"):
        name, _, options = name[len("file:") :].partition("?")
    if "mode=ro" not in options and "immutable=1" not in options and os.path.isfile(path := _path(name)):
        _tell("own_copy", "before_write", path, True)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    # Even id() is an event. This function has no variables of its own, since each would be set up for every call.
    if event in _EVENTS and get_ident() not in _busy:
        _before(event, args)


def _before(event: str, args: tuple[Any, ...]) -> None:
    if event == "open":
        if args[2] & _WRITING:
            _before_open(_path(args[0]), args[2])
    elif event == "sys.excepthook":  # a second audit hook would slow down every call of id()
        _tell("fatal", "on_excepthook", *args)
    elif event == "os.truncate":
        _before_open(_path(args[0]), os.O_WRONLY)
    elif event == "sqlite3.connect":
        _before_database(args[0])
    elif event == "tempfile.mkdtemp":
        _tell("saves", "before_temporary_folder", _path(args[0]))
    elif all(paths := [_path(args[name], *args[folder : folder + 1]) for name, folder in _EVENTS[event]]):
        if event in ("os.chmod", "os.utime"):
            _tell("own_copy", "before_write", *paths, True)
            return
        for path in paths:
            _tell("own_copy", "before_change", path)
            _tell("written", "note", path)
        if event == "shutil.rmtree":  # it refuses a link
            _tell("own_copy", "before_write", *paths, True)
        if event == "os.rename":
            _tell("saves", "before_rename", *paths)
            if f"{__package__}.saved" in sys.modules:
                _tell("saved", "before_rename", *paths)
        elif event in ("os.remove", "shutil.rmtree"):
            _tell("saves", "before_remove", *paths)


def _replace_whole(path: str, save_to: Any) -> Any:
    """Saves beside a file and then replaces it, since a save that we have asked for may be cut short."""
    folder, name = os.path.split(path)
    beside = f"{folder}/.saving{os.environ.get('RANK', '')}-{name}"
    if not os.access(folder, os.W_OK) or get_ident() in _busy:
        return save_to(path)
    _busy.add(get_ident())
    try:
        result = save_to(beside)
        os.replace(beside, path)
        return result
    finally:
        if os.path.exists(beside):
            os.remove(beside)
        _busy.discard(get_ident())


def _watch_saver(original: Any, position: int, keyword: str) -> Any:
    def save(*args: Any, **kwargs: Any) -> Any:
        place = args[position] if len(args) > position else kwargs.get(keyword)

        def save_to(other: str) -> Any:
            if len(args) > position:
                return original(*args[:position], other, *args[position + 1 :], **kwargs)
            return original(*args, **{**kwargs, keyword: other})

        def save_there() -> Any:
            plain_loop = sys.modules.get(f"{__package__}.plain_loop")
            if plain_loop and plain_loop.is_open() and os.path.isfile(path):
                result = _replace_whole(os.path.realpath(path), save_to)
            else:
                result = original(*args, **kwargs)
            _tell("saved", "note", place)
            return result

        if not (path := _path(place)):
            return save_there()
        is_folder = keyword == "save_directory"
        if not is_folder:
            _tell("own_copy", "before_write", path, False)
        _tell("written", "note", path)
        if not (refusal := _tell("saves", "before_save", path, is_folder)):
            try:
                return save_there()
            finally:
                _tell("saves", "after_save", path)
        taken, instead = refusal
        try:  # what has been trained is kept, in the run's own place
            save_to(instead)
        finally:
            _tell("saves", "refuse", taken, "saved over", instead)

    return save


def _watch_hdf5(original: Any) -> Any:
    def init(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        flags = {"w": os.O_CREAT | os.O_TRUNC, "a": 0, "r+": 0, "x": os.O_EXCL, "w-": os.O_EXCL}
        if mode in flags:
            _before_open(_path(name), os.O_RDWR | flags[mode])
        original(self, name, mode, *args, **kwargs)

    return init


def attach(module: Any) -> None:
    from functools import wraps

    if module.__name__ == _OPENED_NATIVELY:
        module.File.__init__ = wraps(module.File.__init__)(_watch_hdf5(module.File.__init__))
        return
    dotted, position, keyword = SAVERS[module.__name__]
    holder, _, name = dotted.rpartition(".")
    owner = getattr(module, holder, None) if holder else module
    if original := getattr(owner, name, None):
        setattr(owner, name, wraps(original)(_watch_saver(original, position, keyword)))


MODULES = (*SAVERS, _OPENED_NATIVELY)


def start() -> None:
    sys.addaudithook(_audit)
