"""Shows a run as plain lines: its first rank's log on stdout, and what happens to it on stderr."""

import os
import sys

from containerrun.cli.messages import Messages
from containerrun.cli.views.explain import event_text
from containerrun.cli.views.log_stream import LogStream, current_stage
from containerrun.record import events
from containerrun.record.history import fold
from containerrun.status.model import Status

_LINES_OF_CONTEXT = 20


class EventView:
    """Shows only events. `seen` is how many had happened before the watching began."""

    def __init__(self, messages: Messages, seen: int) -> None:
        self._messages, self._seen = messages, seen
        self._reason: str | None = None

    def news(self, status: Status) -> list[str]:
        new, self._seen = status.history.events[self._seen :], len(status.history.events)
        news = [text for event in new if (text := event_text(status.run, event))]
        if status.is_live and status.reason and status.reason != self._reason:
            news.append(f"{status.state}: {status.reason}")
        self._reason = status.reason
        return news

    def show(self, status: Status) -> None:
        for text in self.news(status):
            self._messages.say(text)

    def pause(self) -> None:
        """Give the terminal back, for a question or for good. The next `show` takes it again."""


class PlainView(EventView):
    def __init__(self, messages: Messages, seen: int, first: Status, *, attaching: bool) -> None:
        super().__init__(messages, seen)
        self._stream: LogStream | None = LogStream(first.run)
        run, history = first.run, first.history
        if attaching:
            self._stream.add(current_stage(run, history), _LINES_OF_CONTEXT)
            return
        # A resume shows its own attempt only.
        finished = fold(history.events[:seen]).finished
        stage = next((later.name for later in run.plan.stages if later.name not in finished), run.plan.stages[-1].name)
        new = history.events[seen:]
        starts = [event for event in new if isinstance(event, events.StageStarted) and event.stage == stage]
        self._stream.add(stage, 0 if seen and not starts else None, starts[0].offsets if starts else None)

    def show(self, status: Status) -> None:
        super().show(status)
        if not self._stream:
            return
        self._stream.follow_into_later_stages(status.history)
        try:
            sys.stdout.buffer.writelines(self._stream.read(final=not status.is_live))
            sys.stdout.buffer.flush()
        except OSError:
            # Whoever read the log has gone, as with `| head`. The exit code is still owed.
            self._stream = None
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
