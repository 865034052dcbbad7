"""Frames the messages between a forwarding command and its agent: a kind, some fields, and a body of bytes."""

import json
import struct
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

NOTES = "CONTAINERRUN_NOTES"
"""The variable that names the file in which a forwarded command notes the host's runs."""
HERE = "here"
"""What `--on` is given to forward nothing."""
_SIZES = struct.Struct("!II")


class Message(NamedTuple):
    kind: str
    fields: dict[str, Any]
    body: bytes


def framed(kind: str, body: bytes = b"", **fields: Any) -> bytes:
    head = zlib.compress(json.dumps([kind, fields]).encode(), 1)
    return _SIZES.pack(len(head), len(body)) + head + body


def read_message(read: Callable[[int], bytes]) -> Message:
    """Read one message. `read` gives exactly as many bytes as it is asked for, or raises."""
    head_size, body_size = _SIZES.unpack(read(_SIZES.size))
    kind, fields = json.loads(zlib.decompress(read(head_size)))
    return Message(kind, fields, read(body_size))
