"""events.jsonl: one JSON object a line, only ever appended to."""

import errno
import json
import os

import msgspec

from containerrun import log
from containerrun.errors import NO_ROOM
from containerrun.record.events import KINDS, Event, Unknown, now
from containerrun.record.layout import RunDir

RESERVE_BYTES = 1 << 17


def encode(event: Event) -> bytes:
    return json.dumps({"time": event.time, **msgspec.to_builtins(event, enc_hook=str)}).encode() + b"\n"


def _write(run: RunDir, line: bytes) -> None:
    with open(run.events, "a+b", buffering=0) as file:
        # A crash or a full disk may have torn the last line.
        if (size := file.seek(0, os.SEEK_END)) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            line = b"\n" + line
        if file.write(line) != len(line):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(run.events))


def append(run: RunDir, event: Event) -> None:
    event.time = now()
    log.info("%r", event)
    try:
        _write(run, encode(event))
    except OSError as error:
        if error.errno not in NO_ROOM or not run.reserve.exists():
            raise
        # The reserve is there so that a run that filled its disk can still say so.
        run.reserve.unlink()
        _write(run, encode(event))


def _decode(line: bytes) -> Event | None:
    try:
        fields = json.loads(line)  # msgspec's own parser refuses the escapes of a path that is not UTF-8
        time, kind = str(fields["time"]), KINDS.get(fields["event"])
    except (ValueError, RecursionError, TypeError, KeyError):
        return None
    try:
        return msgspec.convert(fields, kind, str_keys=True) if kind else Unknown(time=time)
    except msgspec.ValidationError:
        return Unknown(time=time)


def parse(text: bytes) -> list[Event]:
    """A line counts once its newline is written. Torn lines are skipped."""
    return [event for event in map(_decode, text.split(b"\n")[:-1]) if event]


def read(run: RunDir) -> list[Event]:
    try:
        return parse(run.events.read_bytes())
    except FileNotFoundError:
        return []
