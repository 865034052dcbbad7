"""events.jsonl: what happened, one JSON object a line, only ever appended to."""

import errno
import json
import os
from datetime import datetime
from typing import Any

from containerrun.errors import NO_ROOM
from containerrun.record.layout import RunDir

Event = dict[str, Any]
RESERVE_BYTES = 1 << 17


def now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def seconds_of(moment: str) -> float:
    return datetime.fromisoformat(moment).timestamp()


def _write(run: RunDir, line: bytes) -> None:
    with open(run.events, "a+b", buffering=0) as file:
        # A crash or a full disk may have torn the last line.
        if (size := file.seek(0, os.SEEK_END)) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            line = b"\n" + line
        if file.write(line) != len(line):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(run.events))


def append(run: RunDir, event: str, **fields: Any) -> None:
    line = json.dumps({"time": now(), "event": event, **fields}).encode() + b"\n"
    try:
        _write(run, line)
    except OSError as error:
        if error.errno not in NO_ROOM or not run.reserve.exists():
            raise
        # The reserve is there so that a run that filled its disk can still say so.
        run.reserve.unlink()
        _write(run, line)


def parse(text: bytes) -> list[Event]:
    """A line counts once its newline is written. Torn lines are skipped."""
    events = []
    for line in text.split(b"\n")[:-1]:
        try:
            event = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(event, dict) and "event" in event and "time" in event:
            events.append(event)
    return events


def read(run: RunDir) -> list[Event]:
    try:
        return parse(run.events.read_bytes())
    except FileNotFoundError:
        return []
