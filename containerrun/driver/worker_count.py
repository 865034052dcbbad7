"""Warns if a launcher has started too few workers. One that trains alone still exits 0."""

import time

from containerrun.driver.stage import StageRun
from containerrun.record import event_log, events
from containerrun.record.journal import LAUNCHER
from containerrun.record.layout import RunDir

_WORKERS_START_SECONDS = 30


class WorkerCount:
    def __init__(self, run: RunDir) -> None:
        self._run = run
        self._uncounted: dict[StageRun, float | None] = {}
        """The stages under a launcher, and when each one's first worker was seen."""

    def follow(self, running: StageRun) -> None:
        self._uncounted[running] = None

    def look(self) -> None:
        for running, first_seen in list(self._uncounted.items()):
            workers = {who for journal in running.journals.values() for who in journal.started} - {LAUNCHER}
            if workers and not first_seen:
                self._uncounted[running] = time.monotonic()
            if not running.alive or (first_seen and time.monotonic() - first_seen > _WORKERS_START_SECONDS):
                del self._uncounted[running]
                if len(workers) < len(running.offsets):
                    message = f"{running.stage.launcher} started {len(workers)} of {len(running.offsets)} ranks"
                    event_log.append(self._run, events.Warned(f"{message}. Check launcher_args, and any file in them."))
