"""Follows runs to their end, for `up`, `rerun`, `sweep`, `attach`, `wait`, `down` and `logs -f`."""

import time
from collections.abc import Callable, Iterator

from containerrun.operations.resume.adopt import adopt, is_orphan
from containerrun.status.model import Status
from containerrun.status.observer import Observer


def follow(
    observer: Observer,
    statuses: list[Status],
    *,
    is_group: bool = False,
    cannot_adopt: Callable[[str], None] | None = None,
    goes_on: Callable[[Status], bool] = lambda status: status.is_live,
) -> Iterator[list[Status]]:
    """Yield the runs' statuses again and again, until none `goes_on`. A run that is done with is not read again.

    A group, such as a sweep, is read less often, and goes on without any run that is removed meanwhile.
    With `cannot_adopt`, a run that loses its driver is given a new one, and that is called with the reason if it fails.
    """
    known = {status.run.path: status for status in statuses}
    began, reading_seconds, tried = time.monotonic(), 0.0, set()
    while True:
        for path, status in known.items():
            if cannot_adopt and (path, status.history.driver) not in tried and is_orphan(status):
                tried.add((path, status.history.driver))
                if problem := adopt(status.run):
                    cannot_adopt(problem)
                known[path] = observer.status(status.run)
        yield list(known.values())
        if not (live := [status for status in known.values() if goes_on(status)]):
            return
        if is_group:
            time.sleep(min(5, max(0.25, 20 * reading_seconds)))
            known = {path: status for path, status in known.items() if status.run.plan_file.exists()}
        else:
            # Quick when someone is waiting for the start or the end. In between, the ranks need the cores more.
            least = 0.01 if not live[0].is_live else 0.05 if live[0].history.ranks_started else 0.02
            time.sleep(min(0.25, least + (time.monotonic() - began) / 50))
        read_at = time.monotonic()
        fresh = observer.statuses(status.run for status in live if status.run.path in known)
        known |= {status.run.path: status for status in fresh}
        reading_seconds = time.monotonic() - read_at
