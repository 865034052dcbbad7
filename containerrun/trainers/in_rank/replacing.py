"""Has a save over a file go beside it first, so that a crash or a full disk in mid-save leaves the old one whole.

A library's function that takes a path is simply given another. For a script that opens the file itself, as with
pickle or NumPy, `open` has to be wrapped, which is done only in a stage that has been seen to save that way.
"""

from __future__ import annotations

import atexit
import builtins
import io
import os
import sys
import zlib
from contextlib import suppress

from . import writes
from .model_files import UNFINISHED_FOLDER, could_be_model

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_OURS = f"{UNFINISHED_FOLDER}{zlib.crc32(os.fsencode(os.environ.get('CR_RUN_ID', ''))):08x}-"
_ATTEMPT = os.environ.get("CR_ATTEMPT", "1")
_TO_REPLACE = ("wb", "bw", "w+b", "wb+")
_NEWER_PICKLES = (b"\x80\x03", b"\x80\x04", b"\x80\x05")
_LIBRARIES = (__package__, "numpy", "torch", "joblib", "zipfile", "gzip", "tarfile", "shutil")
"""These flush or use the descriptor in mid-save, and close a file that an error has cut short."""
_NO_ERRORS = ("SystemExit", "GeneratorExit", "StopIteration", "EOFError", "Empty")
"""With these a script leaves a block, or a loop, when its work is done."""
_tidied: set[str] = set()


def _remove_abandoned(folder: str) -> None:
    """Frees the room of the saves in which earlier attempts were killed."""
    import shutil

    _tidied.add(folder)
    for name in os.listdir(folder):
        if name.startswith(_OURS) and not name.startswith(f"{_OURS}{_ATTEMPT}-"):
            shutil.rmtree(f"{folder}/{name}", ignore_errors=True)


def begin(path: str) -> str:
    """Returns where to save in the place of this file, or nothing if it is to be written as it is."""
    folder, name = os.path.split(path)
    # A file with a second name must change under both.
    if not (os.path.isfile(path) and os.access(path, os.W_OK)) or os.stat(path).st_nlink > 1:
        return ""
    if not (os.path.getsize(path) and os.access(folder, os.W_OK)):
        return ""
    if _ATTEMPT != "1" and folder not in _tidied:
        _remove_abandoned(folder)
    # The name stays, since torch puts it in the file and others take the format from it.
    os.mkdir(beside := f"{folder}/{_OURS}{_ATTEMPT}-{os.urandom(4).hex()}")
    return f"{beside}/{name}"


def end(beside: str, path: str, is_whole: bool) -> None:
    """Puts the new file in the old one's place, or drops it."""
    import shutil

    if is_whole and os.path.exists(beside):
        with suppress(OSError):
            shutil.copymode(path, beside)
            os.chown(beside, -1, (old := os.stat(path)).st_gid)
            os.chown(beside, old.st_uid, -1)  # only root may
        try:
            os.replace(beside, path)
        except OSError:  # the file is mounted by itself, or its file system cannot rename
            shutil.copyfile(beside, path)
    shutil.rmtree(os.path.dirname(beside), ignore_errors=True)


def _is_cut_short(path: str) -> bool:
    with io.FileIO(path) as file:
        if not (head := file.read(2)):
            return True
        file.seek(-1, os.SEEK_END)
        return head in _NEWER_PICKLES and file.read(1) != b"."


def _has_interrupted(error: BaseException) -> bool:
    """Tells whether it is an error, or comes from a signal's handler, which is passed the frame that it cut into."""
    entry = error.__traceback__
    while entry and entry.tb_next:
        for value in entry.tb_next.tb_frame.f_locals.values():
            if value is entry.tb_frame or (type(value) is tuple and any(one is entry.tb_frame for one in value)):
                return True
        entry = entry.tb_next
    return type(error).__name__ not in _NO_ERRORS


def _is_called_by_script() -> bool:
    caller = sys._getframe(1).f_back
    return not caller or str(caller.f_globals.get("__name__")).partition(".")[0] not in _LIBRARIES


class _Replacing:
    """A file that takes another's place once it is closed, unless an error has closed it."""

    def __init__(self, raw: io.FileIO, beside: str, path: str) -> None:
        super().__init__(raw)  # type: ignore[call-arg]
        # A script may well save while it handles an error, such as Ctrl-C.
        self._path, self._beside, self._handled = path, beside, sys.exc_info()[1]
        writes.unfinished[path] = beside, os.getpid()

    def flush(self) -> None:
        super().flush()  # type: ignore[misc]
        if _is_called_by_script():  # it wants others to see it
            writes.tell("replacing", "reveal", self._path)

    def fileno(self) -> Any:
        if _is_called_by_script():  # another process may write to it, also after it has been closed here
            writes.tell("replacing", "reveal", self._path)
        return super().fileno()  # type: ignore[misc]

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        is_whole, error = False, None if sys.exc_info()[1] is self._handled else sys.exc_info()[1]
        try:
            super().close()  # type: ignore[misc]
            # The script's own call may stand in the handler of any error, which need not concern this file.
            is_whole = error is None or _is_called_by_script() or not _has_interrupted(error)
        finally:
            if writes.unfinished.get(self._path) == (self._beside, os.getpid()):
                with writes.unwatched():
                    self._finish(is_whole, has_error=error is not None)

    def _finish(self, is_whole: bool, has_error: bool) -> None:
        # In `pickle.dump(state, open(path, "wb"))` the file goes without a sign of the error.
        was_dropped = getattr(self, "_finalizing", False)
        if was_dropped and not (has_error or os.path.getsize(self._beside)):
            return  # it may be meant to be empty, which its next use or a good end of the script will show
        del writes.unfinished[self._path]
        end(self._beside, self._path, is_whole and not ((has_error or was_dropped) and _is_cut_short(self._beside)))


class _Writer(_Replacing, io.BufferedWriter):
    pass


class _ReaderAndWriter(_Replacing, io.BufferedRandom):
    pass


def reveal(path: str) -> None:
    """Gives a file its name while it is still open, since the script now uses that name and means the new content."""
    beside, pid = writes.unfinished.get(path := os.path.realpath(path), ("", 0))
    if pid == os.getpid():
        del writes.unfinished[path]
        end(beside, path, is_whole=True)


def _reveal_all() -> None:
    with writes.unwatched():
        for path, (beside, _) in list(writes.unfinished.items()):
            with suppress(OSError):
                if not (hasattr(sys, "last_value") and _is_cut_short(beside)):
                    reveal(path)
        writes.unfinished.clear()


def _open_beside(file: Any, mode: str) -> Any:
    path = writes.absolute(file)
    if not (path and could_be_model(path) and os.path.isfile(path)):
        return None
    writes.tell("replacing", "reveal", path)
    writes.before_open(path, os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    path = os.path.realpath(path)
    if not (beside := writes.tell("replacing", "begin", path)):
        return None
    with writes.unwatched():
        raw = io.FileIO(beside, mode.replace("b", ""))
    raw.name = os.fspath(file)
    return (_ReaderAndWriter if "+" in mode else _Writer)(raw, beside, path)


class _Open:
    """Stands for `open`. It is no function, which would become a method in a class that keeps it."""

    def __init__(self, original: Any) -> None:
        self.__wrapped__, self.__module__, self.__doc__ = original, "io", original.__doc__
        self.__name__ = self.__qualname__ = "open"

    def __reduce__(self) -> str:
        return "open"

    def __call__(self, file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        is_plain = mode in _TO_REPLACE and all(value in (None, -1) for value in (*args, *kwargs.values()))
        if is_plain and writes.is_watched() and (beside := _open_beside(file, mode)):
            return beside
        try:
            return self.__wrapped__(file, mode, *args, **kwargs)
        except OSError as error:  # the traceback should end at the script's own line
            error.__traceback__ = None
            raise


def wrap_open() -> None:
    if not writes.has_wrapped_open:
        writes.has_wrapped_open = True
        atexit.register(_reveal_all)
        if builtins.open is io.open:  # otherwise a library has its own use for it
            builtins.open = io.open = _Open(io.open)


def before_first_open(path: str) -> None:
    """Wraps `open` for the saves that follow this one, also in the stage's later programs and attempts."""
    if could_be_model(path):
        wrap_open()
        with suppress(OSError):
            os.close(os.open(writes.SAVES_BY_OPEN, os.O_WRONLY | os.O_CREAT, 0o666))
