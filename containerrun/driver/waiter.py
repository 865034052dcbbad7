"""The one process that looks after a user's queued runs. It ends when none is left.

It holds their places in the line, and wakes each run when its turn is near: see `turn`. It reaches no host and
starts no rank itself, so nothing of one run's environment can affect another.
"""

import fcntl
import os
import select
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from containerrun.driver.woken import Starters, Woken, kind_of
from containerrun.errors import Error
from containerrun.gpu import nvml
from containerrun.gpu.claims import Claims, Seats
from containerrun.gpu.line import Line, Waiter, is_locked
from containerrun.machines.local import LocalMachine
from containerrun.nodes import waiting_room
from containerrun.record import heartbeat, requests
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir
from containerrun.record.states import SUCCEEDED

_QUICKEST, _SLOWEST = 0.1, 0.4
_MOST_WAKES = 3
"""A run whose process is killed so often before it starts is given up, and reads as lost."""


@dataclass
class _Run:
    """The little that is kept of an entry, as there may be a thousand."""

    entry: Path
    kind: str
    run_dir: str
    waiter: Waiter
    is_remote: bool
    group: str
    parallel: int
    ticket: str
    """Empty while a trial waits for one of its sweep's `parallel` slots, or a run for that of its `--after`."""
    after: str = ""
    """The directory of that run, until it has succeeded."""
    must_look: bool = False
    """That run has ended otherwise, or its record does not show it alive. This one is woken to find out."""
    process: Woken | None = None
    wakes: int = 0


def _idle(cards: set[str]) -> set[str]:
    """Those of this machine's cards that have no claim and no process. A run that is woken looks more closely."""
    if left := cards.difference(Claims().holders(list(cards))):
        with nvml.kept_open():
            left -= nvml.compute_processes([gpu for gpu in nvml.list_gpus() if gpu.uuid in left]).keys()
    return left


def _shared(cards: set[str]) -> dict[str, Seats]:
    """Find those of the cards that this user's runs share, with their seats."""
    if not cards:
        return {}
    with nvml.kept_open():
        return LocalMachine().shared_gpus([gpu for gpu in nvml.list_gpus() if gpu.uuid in cards])


def _look_at_awaited(path: str, runs: list[_Run]) -> None:
    history = read_history(other := RunDir(path))
    is_queued = history.waiting and waiting_room.is_waiting(Path(history.waiting.entry))
    is_alive = not history.outcome and (is_queued or heartbeat.driver_is_alive(other, history))
    for run in runs:
        if history.outcome == SUCCEEDED:
            run.after = ""
        else:
            run.must_look = not is_alive


class _Room:
    def __init__(self, folder: Path) -> None:
        self._folder, self._line, self._holder = folder, Line(), waiting_room.holder_name(folder)
        self.runs: dict[str, _Run] = {}
        self._woken: list[_Run] = []
        """Those whose process lives, before or after it has become their driver."""
        self._starters = Starters()

    def _admit(self, name: str) -> None:
        with suppress(FileNotFoundError):
            entry = waiting_room.RoomEntry.decode((path := self._folder / name).read_bytes())
            waiter, ticket = replace(entry.waiter, holder=self._holder), "" if entry.parallel or entry.after else name
            waits = (waiter, entry.is_remote, entry.group, entry.parallel, ticket, entry.after)
            self.runs[name] = _Run(path, kind_of(entry), entry.run_dir, *waits)

    def catch_up(self) -> None:
        """Take note of the runs that have come or gone."""
        for run in [run for run in self._woken if run.process and run.process.has_ended()]:
            self._woken.remove(run)
            if (run.process and not run.process.was_killed) or run.wakes >= _MOST_WAKES:
                waiting_room.withdraw(run.entry)
            run.process = None
        names = waiting_room.entries(self._folder)
        for name in self.runs.keys() - names:
            if ticket := self.runs.pop(name).ticket:
                self._line.remove(ticket)
        for name in names:
            if name not in self.runs:
                self._admit(name)
        self._starters.keep_only({run.kind for run in self.runs.values()})

    def sleep(self, seconds: float) -> None:
        """Sleep, but not past the end of a run that was woken here, which frees its cards and its slot."""
        poll = select.poll()
        for process in filter(None, (run.process for run in self._woken)):
            poll.register(process.pipe, select.POLLIN)
        poll.poll(seconds * 1000)

    def _wake(self, run: _Run) -> None:
        """Start the run's process. That holds a lock on the entry, so that no waiter wakes a run twice."""
        if run.process:
            return
        with suppress(FileNotFoundError, BlockingIOError), run.entry.open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            entry = waiting_room.RoomEntry.decode(file.read())
            try:
                run.process = self._starters.start(entry, run.entry, run.ticket, file.fileno())
            except (FileNotFoundError, PermissionError) as error:
                print(f"cannot start {run.run_dir}: {error}", flush=True)
                waiting_room.withdraw(run.entry)
                return
            run.wakes += 1
            self._woken.append(run)

    def _with_slots(self) -> list[_Run]:
        """The runs that neither a sweep's `parallel` nor `--after` holds back. Only these join the line."""
        taken = Counter(run.group for run in self._woken if run.entry.name not in self.runs)
        found = []
        for run in self.runs.values():
            if run.after and run.must_look:
                self._wake(run)
            has_slot = not run.parallel or taken[run.group] < run.parallel
            if has_slot and not (run.ticket or run.after or run.process):
                run.ticket = self._line.next_name()
            if run.ticket:
                taken[run.group] += 1
                found.append(run)
        return found

    def _wake_those_who_can_start(self, runs: dict[str, _Run]) -> None:
        """Hand out the idle cards in the order of the line. Another host's cards are seen only by the run itself."""
        here = set().union(*{run.waiter.cards for run in runs.values() if not run.is_remote})
        unseen = set().union(*{run.waiter.cards for run in runs.values() if run.is_remote})
        try:
            free, will_share = _idle(here) | unseen, any(run.waiter.runs_per_gpu > 1 for run in runs.values())
            shared = _shared(here - free) if will_share else {}
        except (nvml.NoDriver, Error):
            free, unseen, shared = unseen | here, unseen | here, {}
        seats = shared | dict.fromkeys(free, Seats(0, sys.maxsize))
        for name, waiter in self._line.contenders() if seats else ():
            usable = {uuid for uuid, there in seats.items() if there.admits(waiter.runs_per_gpu)}
            if is_due := name in runs and all(len(need.pool & usable) >= need.count for need in waiter.needs):
                self._wake(runs[name])
            for need in waiter.needs:
                if is_due and need.pool.isdisjoint(unseen):
                    for uuid in sorted(need.pool & usable, key=lambda uuid: (seats[uuid].taken, uuid))[: need.count]:
                        seats[uuid] = Seats(seats[uuid].taken + 1, min(seats[uuid].most, waiter.runs_per_gpu))
                    usable = {uuid for uuid in usable if seats[uuid].admits(waiter.runs_per_gpu)}
                else:
                    seats, usable = {uuid: seats[uuid] for uuid in seats.keys() - need.pool}, usable - need.pool
            if all(there.taken >= there.most for there in seats.values()):
                break

    def serve(self) -> None:
        runs, listed = self._with_slots(), set(self._line.names())
        for run in runs:
            if not run.waiter.needs:
                self._wake(run)
            elif run.ticket not in listed and run.entry.exists() and not is_locked(run.entry):
                self._line.put(run.ticket, run.waiter)
        self._wake_those_who_can_start({run.ticket: run for run in runs if run.waiter.needs})

    def watch_records(self) -> None:
        """Withdraw runs that were deleted, or stopped from another host, and see to those that wait for another.

        It has a thread, as a file server may hang.
        """
        while True:
            began, runs = time.thread_time(), list(self.runs.values())
            for path in {run.after for run in runs} - {""}:
                with suppress(OSError, Error):
                    _look_at_awaited(path, [run for run in runs if run.after == path])
            for run in runs:
                with suppress(OSError):
                    folder = RunDir(run.run_dir)
                    if requests.is_asked_to_stop(folder.stop_request) or not folder.plan_file.exists():
                        waiting_room.withdraw(run.entry)
            time.sleep(max(1, 100 * (time.thread_time() - began)))


def main(folder: Path) -> None:
    """Serve a room until it is empty. Standard input is the locked file that holds its runs' places."""
    room, cost = _Room(folder), 0.0
    threading.Thread(target=room.watch_records, daemon=True).start()
    while os.fstat(0).st_nlink:  # or else /tmp has been cleaned, and a new waiter takes over
        began = time.thread_time()
        os.utime(0)
        try:
            room.catch_up()
            if not room.runs:
                Line().remove(waiting_room.holder_name(folder))
                break
            room.serve()
        except (OSError, Error) as error:  # such as a full /tmp, which may pass
            print(error, flush=True)
            time.sleep(5)
        # Where looking is dear each time, as with a long line, it is done less often.
        cost, before = time.thread_time() - began, cost
        room.sleep(min(_SLOWEST, max(_QUICKEST, 100 * min(cost, before))))
    with suppress(OSError):
        folder.rmdir()
    if waiting_room.entries(folder):  # it came as we were leaving
        waiting_room.ensure_waiter(folder)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
