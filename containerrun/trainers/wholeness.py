"""Telling a whole checkpoint file from a torn one, by its format alone. Nothing in it is ever loaded."""

import json

from containerrun.trainers.files import File, Files

_UNFINISHED = (".tmp", ".temp", ".part", ".partial", ".incomplete")
_ZIP_END_BYTES = 22 + 0xFFFF  # the end record, and the longest comment after it
_LONGEST_HEADER = 100 << 20


def is_whole(file: File, files: Files) -> bool | None:
    """None where the format does not say. torch.save and numpy write zip archives, whose directory comes last."""
    if file.path.endswith(_UNFINISHED) or not (file.size or file.is_folder):
        return False
    if file.is_folder:
        return None
    try:
        with files.open(file.path) as stream:
            head = stream.read(9)
            if head.startswith(b"PK\3\4"):
                stream.seek(max(0, file.size - _ZIP_END_BYTES))
                _, mark, end = stream.read(_ZIP_END_BYTES).rpartition(b"PK\5\6")
                return bool(mark) and len(end) == 18 + int.from_bytes(end[16:18], "little")
            length = int.from_bytes(head[:8], "little")
            if file.path.endswith(".safetensors") and head[8:] == b"{" and length < _LONGEST_HEADER:
                return _safetensors_size(head[8:] + stream.read(max(0, length - 1))) == file.size
    except OSError:
        return None
    return None


def _safetensors_size(header: bytes) -> int | None:
    try:
        ends = [int(entry["data_offsets"][1]) for name, entry in json.loads(header).items() if name != "__metadata__"]
    except (ValueError, LookupError, TypeError, RecursionError):
        return None
    return 8 + len(header) + max(ends, default=0)
