"""Is the batch job that runs with `runs_per_gpu` share: it starts a driver for each seat, and ends after the last."""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

from containerrun.backends.slurm import commands as slurm
from containerrun.backends.slurm import seats
from containerrun.backends.slurm.batch_script import DRIVER
from containerrun.errors import Error, Unreachable
from containerrun.log import passed_over
from containerrun.record import events, release, requests
from containerrun.record.history import read_history
from containerrun.record.layout import RunDir


def _awaits_requeue(seat: Path, run: RunDir) -> bool:
    history = read_history(run)
    has_asked = any(isinstance(event, events.Requeued) for event in history.since(events.AllocationEntered))
    return has_asked and not history.driver and seats.seat_of(history) == seat and not history.outcome


class _Job:
    def __init__(self, folder: Path) -> None:
        self._folder, self._is_ending = folder, False
        self._seen: dict[Path, RunDir] = {}
        self._drivers: dict[Path, subprocess.Popen[bytes]] = {}
        signal.signal(signal.SIGTERM, self._on_terminate)
        for number in (signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
            signal.signal(number, lambda *_: None)

    def _on_terminate(self, *_: object) -> None:
        """Pass SIGTERM on, since Slurm may know the job by its process group, which the drivers are not in."""
        self._is_ending = True
        for driver in self._drivers.values():
            with suppress(ProcessLookupError):
                os.kill(driver.pid, signal.SIGTERM)

    def _start(self, seat: Path, run: RunDir) -> None:
        try:
            if seats.is_in_use(seat, run):
                with run.slurm_log.open("ab") as log:
                    argv = [*release.module_argv(run, DRIVER), str(run.path)]
                    self._drivers[seat] = subprocess.Popen(argv, stdout=log, stderr=log, preexec_fn=os.setpgrp)
        except (OSError, Error) as error:
            print(f"containerrun: cannot start {run.path}: {error}", flush=True)
            seats.note_gone(seat)

    def _reap_if_ended(self, seat: Path, driver: "subprocess.Popen[bytes]") -> None:
        run = self._seen[seat]
        if requests.is_asked(run.stop_request, seats.ABANDONED):
            os.killpg(driver.pid, signal.SIGKILL)
        # It is reaped only after its sruns are ended, so that the group's id is still its own.
        if not os.waitid(os.P_PID, driver.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
            return
        del self._drivers[seat]
        os.killpg(driver.pid, signal.SIGTERM)
        driver.wait()
        with passed_over(OSError, Error):
            if not (self._is_ending or _awaits_requeue(seat, run)):
                seats.note_gone(seat)

    def serve(self) -> None:
        while True:
            for seat, run in () if self._is_ending else seats.taken(self._folder):
                if seat not in self._seen:
                    self._seen[seat] = run
                    self._start(seat, run)
            for seat, driver in list(self._drivers.items()):
                self._reap_if_ended(seat, driver)
            if not self._drivers and (self._is_ending or seats.close(self._folder, len(self._seen))):
                return
            time.sleep(0.3)

    def requeue_if_asked(self) -> None:
        """Requeue the job if a run has asked. Doing so itself, it would leave the others no time to save."""
        job = os.environ["SLURM_JOB_ID"]
        while any(run.plan_file.exists() and _awaits_requeue(seat, run) for seat, run in self._seen.items()):
            try:
                fields = slurm.describe(job)
                is_this_start = fields.get("Restarts", "0") == str(slurm.restarts())
                if is_this_start and fields.get("JobState") not in slurm.WAITING:
                    slurm.command(["scontrol", "requeue", job])
                return
            except Unreachable:
                time.sleep(5)
            except Error as error:
                sys.exit(f"containerrun: {error}")


if __name__ == "__main__":
    this = _Job(Path(sys.argv[1]))
    this.serve()
    this.requeue_if_asked()
