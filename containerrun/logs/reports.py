"""Reads the messages that a rank's hooks report. trainers/in_rank/channel.py writes them."""

import json
from pathlib import Path
from typing import Any

from containerrun.logs.files import Follower

Message = dict[str, Any]
"""Each has `kind`, `time` by its node's clock, `pid`, and `at`, the size of the rank's log at that time."""
_START = b'{"kind":'


def message_in(line: bytes) -> Message | None:
    """Decode a line. What a killed rank left of an earlier one is passed over."""
    try:
        message = json.loads(line[line.rindex(_START) :])
    except (ValueError, RecursionError):
        return None
    return message if isinstance(message.get("at"), int) else None


def _messages(lines: bytes, kind: str) -> list[Message]:
    start = _START + f'"{kind}"'.encode() if kind else _START
    found = (message_in(line) for line in lines.split(b"\n")[:-1] if start in line) if start in lines else ()
    return list(filter(None, found))


class Reports:
    """Follows one rank's file, for all its messages or for those of one kind."""

    def __init__(self, path: Path, kind: str = "") -> None:
        self._follower, self._kind = Follower(path), kind

    def read(self) -> list[Message]:
        """Return those that are new since the last call."""
        messages = []
        while data := self._follower.read():
            messages += _messages(self._follower.whole_lines(data), self._kind)
        return messages
