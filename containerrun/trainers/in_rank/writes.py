"""Sees each write of a Python rank before it begins, and tells the hooks that guard, list and replace files.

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
SAVES_BY_OPEN = os.path.join(os.path.dirname(os.path.dirname(__file__)), "saves-by-open")
"""Is there once a rank of the stage has opened what may be a model itself."""
has_wrapped_open = False
unfinished: dict[str, tuple[str, int]] = {}
"""By the file that it is to replace, each that replacing.py has open, and the process that opened it."""


def is_watched() -> bool:
    return get_ident() not in _busy


class unwatched:
    """Keeps our own writes from coming back to this hook."""

    def __enter__(self) -> None:
        self._was_watched = is_watched()
        _busy.add(get_ident())

    def __exit__(self, *_: object) -> None:
        if self._was_watched:
            _busy.discard(get_ident())


def tell(hook: str, function: str, *args: Any) -> Any:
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


def absolute(given: Any, folder: int | None = None) -> str:
    """Makes a path absolute, following no link. Empty for a descriptor, a buffer, and what is never an output."""
    try:
        path = os.fsdecode(given)
        if not path.startswith("/"):
            above = os.getcwd() if folder is None or folder < 0 else os.readlink(f"/proc/self/fd/{folder}")
            path = f"{above}/{path}"
    except (TypeError, ValueError, OSError):
        return ""
    return "" if "/__pycache__/" in path or path.startswith(("/proc/", "/dev/null")) else path


def _before_use(*names: Any) -> None:
    for path in filter(None, map(absolute, names)) if unfinished else ():
        tell("replacing", "reveal", path)


def before_open(path: str, flags: int) -> None:
    if path:
        if not flags & os.O_EXCL:  # that fails on a link, as it would on the file
            tell("own_copy", "before_write", path, not flags & os.O_TRUNC)
        tell("written", "note", path)
        tell("saves", "before_open", path, flags)


def _before_database(name: Any) -> None:
    """Gives the run its own copy of a database. SQLite opens it natively, and by default for writing."""
    options = ""
    if isinstance(name, str) and name.startswith("file:"):
        name, _, options = name[len("file:") :].partition("?")
    if "mode=ro" not in options and "immutable=1" not in options and os.path.isfile(path := absolute(name)):
        tell("own_copy", "before_write", path, True)


def _audit(event: str, args: tuple[Any, ...]) -> None:
    # Even id() is an event. This function has no variables of its own, since each would be set up for every call.
    if event in _EVENTS and get_ident() not in _busy:
        _before(event, args)


def _before(event: str, args: tuple[Any, ...]) -> None:
    if unfinished:
        _before_use(*args[: 1 if event == "open" else 2])
    if event == "open":
        if args[2] & _WRITING:
            before_open(path := absolute(args[0]), args[2])
            if path and args[1] and args[2] & os.O_TRUNC and not has_wrapped_open:
                tell("replacing", "before_first_open", path)
    elif event == "sys.excepthook":  # a second audit hook would slow down every call of id()
        tell("fatal", "on_excepthook", *args)
    elif event == "os.truncate":
        before_open(absolute(args[0]), os.O_WRONLY)
    elif event == "sqlite3.connect":
        _before_database(args[0])
    elif event == "tempfile.mkdtemp":
        tell("saves", "before_temporary_folder", absolute(args[0]))
    elif all(paths := [absolute(args[name], *args[folder : folder + 1]) for name, folder in _EVENTS[event]]):
        if event in ("os.chmod", "os.utime"):
            tell("own_copy", "before_write", *paths, True)
            return
        for path in paths:
            tell("own_copy", "before_change", path)
            tell("written", "note", path)
        if event == "shutil.rmtree":  # it refuses a link
            tell("own_copy", "before_write", *paths, True)
        if event == "os.rename":
            tell("saves", "before_rename", *paths)
            if f"{__package__}.saved" in sys.modules:
                tell("saved", "before_rename", *paths)
        elif event in ("os.remove", "shutil.rmtree"):
            tell("saves", "before_remove", *paths)


def _replace_whole(path: str, save_to: Any, beside: str) -> Any:
    from . import replacing

    with unwatched():
        try:
            result = save_to(beside)
        except BaseException:
            replacing.end(beside, path, is_whole=False)
            raise
        replacing.end(beside, path, is_whole=True)
        return result


def _watch_saver(original: Any, position: int, keyword: str) -> Any:
    def save(*args: Any, **kwargs: Any) -> Any:
        place = args[position] if len(args) > position else kwargs.get(keyword)

        def save_to(other: str) -> Any:
            if len(args) > position:
                return original(*args[:position], other, *args[position + 1 :], **kwargs)
            return original(*args, **{**kwargs, keyword: other})

        def save_there() -> Any:
            if os.path.isfile(path) and (beside := tell("replacing", "begin", real := os.path.realpath(path))):
                result = _replace_whole(real, save_to, beside)
            else:
                result = original(*args, **kwargs)
                _before_use(getattr(place, "name", None))
            tell("saved", "note", place)
            return result

        if not (path := absolute(place)):
            return save_there()
        is_folder = keyword == "save_directory"
        if not is_folder:
            tell("own_copy", "before_write", path, False)
        tell("written", "note", path)
        if not (refusal := tell("saves", "before_save", path, is_folder)):
            try:
                return save_there()
            finally:
                tell("saves", "after_save", path)
        taken, instead = refusal
        try:  # what has been trained is kept, in the run's own place
            save_to(instead)
        finally:
            tell("saves", "refuse", taken, "saved over", instead)

    return save


def _watch_hdf5(original: Any) -> Any:
    def init(self: Any, name: Any, mode: str = "r", *args: Any, **kwargs: Any) -> None:
        flags = {"w": os.O_CREAT | os.O_TRUNC, "a": 0, "r+": 0, "x": os.O_EXCL, "w-": os.O_EXCL}
        if mode in flags:
            before_open(absolute(name), os.O_RDWR | flags[mode])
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
    if os.path.exists(SAVES_BY_OPEN):
        tell("replacing", "wrap_open")
