"""Compares a stored record with what today's code makes of it."""

import json

from containerrun.record import event_log


def _fields(text: bytes) -> list[dict]:
    """A field that is null says no more than one that is left out."""

    def said(table: dict) -> dict:
        return {name: value for name, value in table.items() if value is not None}

    return [json.loads(line, object_hook=said) for line in text.splitlines()]


def assert_events_are_read_whole(stored: bytes) -> None:
    assert _fields(b"".join(map(event_log.encode, event_log.parse(stored)))) == _fields(stored)
