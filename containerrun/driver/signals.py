"""How the driver waits, shows that it is alive, and hears that it should stop."""

import os
import select
import signal
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from itertools import pairwise

from containerrun.log import passed_over
from containerrun.record import event_log, events, heartbeat, requests
from containerrun.record.layout import RunDir
from containerrun.record.processes import ProcessId

_MISSING_BEATS = 6
_HELD_UP_SECONDS = 3


class Signals:
    def __init__(self, run: RunDir) -> None:
        self._run, self._stop_request = run, run.stop_request
        self._plan_file = run.plan_file
        self.directory_is_gone = False
        """The run was deleted or renamed, so nobody could find it to stop it."""
        self.terminated = False
        """Whether SIGTERM has come: from a user, from systemd, or from Slurm."""
        self._wake, wake_write = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        signal.set_wakeup_fd(wake_write, warn_on_full_buffer=False)
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, self._on_terminate)
        # A handler and not SIG_IGN, which the ranks would inherit.
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)
        event_log.ride_out_errors(run)
        threading.Thread(target=self._beat, daemon=True).start()

    def _on_terminate(self, *_: object) -> None:
        self.terminated = True

    def _is_missing(self) -> bool:
        try:
            self._plan_file.stat()
        except OSError as error:
            return isinstance(error, FileNotFoundError)
        return False

    def _was_replaced(self) -> bool:
        started = [event for event in event_log.read(self._run) if isinstance(event, events.DriverStarted)]
        own = ProcessId.of(os.getpid())
        return any(old.process == own and new.adopted for old, new in pairwise(started))

    def _beat(self) -> None:
        """Keep the heartbeat going, for readers on other hosts, which cannot see this process."""
        missing, beat_at = 0, time.monotonic()
        while True:
            before, beat_at = beat_at, time.monotonic()
            # One that was frozen out of sight, as in a paused container, has looked dead. It must touch nothing more.
            with passed_over(OSError):
                if beat_at - before > _HELD_UP_SECONDS and self._was_replaced():
                    os._exit(0)
            with passed_over(OSError):
                heartbeat.beat(self._run)
            with passed_over(OSError):
                event_log.flush(self._run)
            # Several times running, and by no other error, so that a file server's hiccup ends no run.
            missing = missing + 1 if self._is_missing() else 0
            self.directory_is_gone = missing >= _MISSING_BEATS
            time.sleep(heartbeat.SECONDS)

    @property
    def stop_requested(self) -> bool:
        return self.directory_is_gone or requests.is_asked_to_stop(self._stop_request)

    @property
    def should_stop(self) -> bool:
        return self.terminated or self.stop_requested

    def sleep(self, seconds: float, wakers: Iterable[int] = ()) -> None:
        poll = select.poll()
        for descriptor in (self._wake, *wakers):
            poll.register(descriptor, select.POLLIN)
        if poll.poll(max(0, seconds) * 1000):
            with suppress(BlockingIOError):
                os.read(self._wake, 4096)
