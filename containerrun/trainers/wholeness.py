"""Inspects checkpoint files without loading them: whether one is whole, and the plain values in a torch.save archive.

A pickle is only scanned: nothing in it is imported or called.
"""

import json
import math
import pickletools
import re
import zipfile
import zlib
from collections.abc import Iterable
from itertools import islice
from typing import BinaryIO

from containerrun.trainers.files import File, Files, inside
from containerrun.trainers.in_rank.model_files import UNFINISHED_FOLDER, looks_like_model

# Such as Orbax's 200.orbax-checkpoint-tmp-123, transformers' tmp-checkpoint-200 and TensorFlow's ckpt-2_temp.
_UNFINISHED = re.compile(
    r"[-._](tmp|temp|partial|incomplete|unfinished|inprogress)$|\.part$|[.-](tmp|tempstate)[-.]?[\da-f]+$"
    r"|^(tmp[-_.]|temp[-_](checkpoint|ckpt))"
)
# Any other file in a folder may well be empty, as a DONE mark or an evaluation's results are.
_IS_PART_OF_A_SAVE = re.compile(
    r"\.(pt|pth|ckpt|bin|safetensors|npz|keras|pkl|tmp|temp|part|partial|incomplete)$"
    r"|(state|meta|config|index|step)[^/]*\.json$"
)
_LARGEST_JSON = 1 << 20
_ZIP_END_BYTES = 22 + 0xFFFF  # the end record, and the longest comment after it
_LONGEST_HEADER = 100 << 20
_LARGEST_PICKLE = 16 << 20  # the tensors are not in it
_NUMPY_HEADER_BYTES = 1024
_MOST_OPCODES = 1_000_000
_PLAIN = (pickletools.pyint, pickletools.pyinteger_or_bool, pickletools.pyunicode)
_sound: set[File] = set()
"""The files of folders that need not be read again while their size and time stay."""


def _is_torn_folder(folder: File, files: Files) -> bool:
    parts = [file for file in inside(files, folder.path, "**/*").values() if not file.is_folder]
    if inside(files, folder.path, f"{UNFINISHED_FOLDER}*"):  # some of its files may be of the save before
        return True
    # torch.distributed.checkpoint writes its index last.
    for shards in {file.path.rpartition("/")[0] for file in parts if file.path.endswith(".distcp")}:
        if not inside(files, shards, ".metadata"):
            return True
    return any_is_torn((file for file in parts if _IS_PART_OF_A_SAVE.search(file.path)), files)


def any_is_torn(parts: Iterable[File], files: Files) -> bool:
    for part in (file for file in parts if file not in _sound):
        if is_whole(part, files) is False:
            return True
        _sound.add(part)
    return False


def last_saved(file: File, files: Files) -> float:
    """When a checkpoint was last written. A folder's own time stays as it is when its files are written over."""
    parts = inside(files, file.path, "**/*").values() if file.is_folder else ()
    return max([file.modified, *(part.modified for part in parts if looks_like_model(part.path))])


def is_whole(file: File, files: Files) -> bool | None:
    """Whether a file is complete, or None if its format does not say. A zip archive's directory comes last."""
    if _UNFINISHED.search(file.path.rpartition("/")[2]) or not (file.size or file.is_folder):
        return False
    if file.is_folder:
        return False if _is_torn_folder(file, files) else None
    try:
        with files.open(file.path) as stream:
            head = stream.read(9)
            if head.startswith(b"PK\3\4"):
                stream.seek(max(0, file.size - _ZIP_END_BYTES))
                _, mark, end = stream.read(_ZIP_END_BYTES).rpartition(b"PK\5\6")
                return bool(mark) and len(end) == 18 + int.from_bytes(end[16:18], "little")
            if file.path.endswith(".json") and head[:1] == b"{" and file.size < _LARGEST_JSON:
                return None if (head + stream.read()).rstrip().endswith(b"}") else False
            if file.path.endswith((".pkl", ".pickle")) and re.match(b"\x80[\3-\5]", head):
                stream.seek(file.size - 1)
                return None if stream.read(1) == b"." else False  # any byte of data may be that mark too
            if head.startswith(b"\x93NUMPY\1"):
                return None if file.size >= _least_array_size(head + stream.read(_NUMPY_HEADER_BYTES)) else False
            length = int.from_bytes(head[:8], "little")
            if file.path.endswith(".safetensors") and head[8:] == b"{" and length < _LONGEST_HEADER:
                return _safetensors_size(head[8:] + stream.read(max(0, length - 1))) == file.size
    except OSError:
        return None
    return None


def _least_array_size(head: bytes) -> int:
    """Returns the size of a .npy file of plain numbers, or else that of its header."""
    plain = re.search(rb"'descr': '[<>|][biufc](\d+)'.*?'shape': \(([\d, ]*)\)", head)
    data = int(plain[1]) * math.prod(map(int, re.findall(rb"\d+", plain[2]))) if plain else 0
    return 10 + int.from_bytes(head[8:10], "little") + data


def _safetensors_size(header: bytes) -> int | None:
    try:
        ends = [int(entry["data_offsets"][1]) for name, entry in json.loads(header).items() if name != "__metadata__"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return 8 + len(header) + max(ends, default=0)


def _top_level(pickle: bytes) -> dict[object, object]:
    """Follows the pickle's stack, on which all but whole numbers, texts and dictionaries stands as None."""
    stack: list[object] = []
    marks: list[int] = []
    memo: dict[object, object] = {}
    for opcode, argument, _ in islice(pickletools.genops(pickle), _MOST_OPCODES):
        name, before = opcode.name, opcode.stack_before
        if name == "MARK":
            marks.append(len(stack))
        elif name == "MEMOIZE" or name.endswith("PUT"):
            memo[len(memo) if name == "MEMOIZE" else argument] = stack[-1]
        elif name.endswith("GET"):
            stack.append(memo[argument])
        else:
            if pickletools.markobject in before:
                start = marks.pop() - before.index(pickletools.markobject)
            else:
                start = len(stack) - len(before)
            taken, stack[start:] = stack[start:], []
            if name in ("SETITEM", "SETITEMS"):
                items = taken[0] if isinstance(taken[0], dict) else {}
                items.update(pair for pair in zip(taken[1::2], taken[2::2], strict=False) if isinstance(pair[0], str))
                stack.append(items)
            elif name == "BUILD":
                stack.append(taken[0])
            elif name == "STOP":
                return taken[0] if isinstance(taken[0], dict) else {}
            else:
                stack += [argument if kind in _PLAIN else None for kind in opcode.stack_after]
    return {}


def read_pickle(stream: BinaryIO) -> bytes:
    """Returns the pickle in a torch.save archive, or nothing if the file is torn, of another kind, or too large."""
    try:
        with zipfile.ZipFile(stream) as archive:
            member = next(entry for entry in archive.infolist() if entry.filename.partition("/")[2] == "data.pkl")
            if member.file_size > _LARGEST_PICKLE:
                return b""
            with archive.open(member) as pickle:
                return pickle.read(member.file_size)
    except (OSError, EOFError, ValueError, LookupError, RuntimeError, StopIteration, zipfile.BadZipFile, zlib.error):
        return b""


def top_level_int(stream: BinaryIO, key: str) -> int | None:
    """Returns `torch.load(stream)[key]` if the file is a whole archive and that is an integer, and otherwise None."""
    try:
        value = _top_level(read_pickle(stream)).get(key)
    except (ValueError, LookupError):
        return None
    return value if type(value) is int else None
