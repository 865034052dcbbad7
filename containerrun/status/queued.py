"""Tells whether a run still has its place in our own queue, which is the same under every backend."""

from pathlib import Path

from containerrun.backends.base import Alive, Gone
from containerrun.nodes import waiting_room
from containerrun.record import events, requests
from containerrun.record.layout import RunDir


def describe_queued(run: RunDir, queued: events.Queued) -> Alive | Gone:
    """A run looks for a request to stop after it has left its room, so one that is asked while there never starts."""
    is_asked = requests.is_asked_to_stop(run.stop_request)
    if queued.process and not queued.process.is_local:
        if not is_asked:
            return Alive(reason=f"in line on {queued.process.host}")
    elif queued.entry:
        if not is_asked and waiting_room.is_waiting(Path(queued.entry)):
            waiting_room.revive_waiters()
            return Alive()
        if not waiting_room.is_waiting(Path(queued.entry)) and waiting_room.is_starting(Path(queued.entry)):
            return Alive()
    return Gone(why_lost="it lost its place in the queue: the machine restarted, or its process could not start")
