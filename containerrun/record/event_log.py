"""Reads and appends to events.jsonl, which has one JSON object a line."""

import errno
import json
import os
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

import msgspec

from containerrun import log
from containerrun.errors import NO_ROOM
from containerrun.record.events import KINDS, Closed, Event, HookStarted, Requeued, RunEnded, Unknown, now
from containerrun.record.layout import RunDir
from containerrun.secrets import hiding

T = TypeVar("T")
RESERVE_BYTES = 1 << 17
_PATIENCE_SECONDS = 60
# After one of these the driver ends, or does what must never be done twice.
_CANNOT_WAIT = (Requeued, RunEnded, HookStarted, Closed)
_FREE_TEXT = ("message", "reason", "problem", "hint", "before", "after")
_unwritten: dict[Path, list[bytes]] = {}
_parsed: dict[Path, tuple[bytes, list[Event]]] = {}
_writing = threading.RLock()


def encode(event: Event) -> bytes:
    fields = msgspec.to_builtins(event, enc_hook=str)
    for table in filter(None, (fields, fields.get("failure"))):
        table.update({name: hiding.cleaned(table[name]) for name in _FREE_TEXT if name in table})
    return json.dumps({"time": event.time, **fields}).encode() + b"\n"


def _write(run: RunDir, line: bytes) -> None:
    with open(run.events, "a+b", buffering=0) as file:
        # A crash or a full disk may have torn the last line.
        if (size := file.seek(0, os.SEEK_END)) and os.pread(file.fileno(), 1, size - 1) != b"\n":
            line = b"\n" + line
        if file.write(line) != len(line):
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(run.events))


def _write_or_make_room(run: RunDir, line: bytes) -> None:
    try:
        _write(run, line)
    except OSError as error:
        if error.errno not in NO_ROOM or not run.reserve.exists():
            raise
        # The reserve is there so that a run that filled its disk can still say so.
        run.reserve.unlink()
        _write(run, line)


def ride_out_errors(run: RunDir) -> None:
    """From now on, keep an event that cannot be written for `flush`, so that the driver and its ranks go on."""
    _unwritten.setdefault(run.events, [])


def flush(run: RunDir) -> None:
    with _writing:
        while lines := _unwritten.get(run.events):
            _write_or_make_room(run, lines[0])
            del lines[0]


def _patiently(action: Callable[[], T]) -> T:
    for _ in range(_PATIENCE_SECONDS):
        try:
            return action()
        except FileNotFoundError:
            raise
        except OSError as error:
            log.info("trying the record again after: %s", error)
            time.sleep(1)
    return action()


def append(run: RunDir, event: Event) -> None:
    event.time = now()
    log.info("%r", event)
    if run.events not in _unwritten:
        _write_or_make_room(run, encode(event))
        return
    with _writing:
        _unwritten[run.events].append(encode(event))
    if isinstance(event, _CANNOT_WAIT):
        _patiently(lambda: flush(run))
    else:
        with log.passed_over(OSError):
            flush(run)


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
    """Decode the events. A line counts once its newline is written, and torn lines are skipped."""
    return [event for event in map(_decode, text.split(b"\n")[:-1]) if event]


def _read_with_unwritten(run: RunDir) -> list[Event]:
    """Read the driver's own record. It does that often, so only the new lines are parsed."""
    with _writing:
        text = run.events.read_bytes()
        known, events = _parsed.get(run.events, (b"", []))
        events = events + parse(text[len(known) :]) if text.startswith(known) else parse(text)
        _parsed[run.events] = text[: text.rfind(b"\n") + 1], events
        return events + parse(b"".join(_unwritten[run.events]))


def read(run: RunDir) -> list[Event]:
    try:
        if run.events in _unwritten:
            return _patiently(lambda: _read_with_unwritten(run))
        return parse(run.events.read_bytes())
    except FileNotFoundError:
        return []
