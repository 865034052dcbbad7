"""Reading plain values from a torch.save archive. Its pickle is only scanned: nothing in it is imported or called."""

import pickletools
import zipfile
import zlib
from itertools import islice
from typing import BinaryIO

_LARGEST_PICKLE = 16 << 20  # the tensors are not in it
_MOST_OPCODES = 1_000_000
_PLAIN = (pickletools.pyint, pickletools.pyinteger_or_bool, pickletools.pyunicode)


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
    """Empty for a file that is torn, of another kind, or past the limit."""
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
    """`torch.load(stream)[key]`, if that is a whole number. None too for a file that is torn or of another kind."""
    try:
        value = _top_level(read_pickle(stream)).get(key)
    except (ValueError, LookupError):
        return None
    return value if type(value) is int else None
