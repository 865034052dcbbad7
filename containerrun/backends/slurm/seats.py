"""Keeps the seats of a job that runs with `runs_per_gpu` share. The job starts a driver for each: see `shared_job`.

A seat is a numbered link to a run directory, in the job's own folder. The job takes the next number itself when its
last run has ended, so a run that comes at that moment either has a seat and is started, or knows that it has none.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from containerrun.log import passed_over
from containerrun.record import events, release
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir, text_of

LOG = "job.log"
"""What Slurm has said to the job as a whole, since it last started."""
ABANDONED = "abandoned"
"""A request to the job, to kill a driver that does not stop."""
_CLOSED, _GONE = "closed", "gone"


def new_folder(runs: list[RunDir]) -> Path:
    """Make the folder of one submission, and remove those whose runs have all been removed."""
    home = release.own_folder(runs[0].plan.config.run_root)
    for old in home.glob("shared-*"):
        with passed_over(OSError):
            if (theirs := [run for job in old.iterdir() for _, run in taken(job)]) and not any(
                run.path.exists() for run in theirs
            ):
                shutil.rmtree(old)
    (folder := home / f"shared-{os.urandom(8).hex()}").mkdir()
    return folder


def fill(folder: Path, runs: list[RunDir]) -> list[Path]:
    """Make a job's folder, with a seat for each run."""
    folder.mkdir()
    (folder / _GONE).touch()
    for number, run in enumerate(runs):
        (folder / str(number)).symlink_to(run.path)
    return [folder / str(number) for number in range(len(runs))]


def taken(folder: Path) -> Iterator[tuple[Path, RunDir]]:
    for seat in (folder / str(number) for number in count()):
        try:
            target = os.readlink(seat)
        except OSError:
            return
        if target == _CLOSED:
            return
        yield seat, RunDir(target)


def _take(folder: Path, number: int, target: str) -> Path | None:
    with suppress(OSError):
        (seat := folder / str(number)).symlink_to(target)
        return seat
    return None


def seat_of(history: History) -> Path | None:
    submitted = history.last(events.Submitted) if history.slurm_job else None
    return Path(submitted.seat) if submitted and submitted.seat else None


def is_in_use(seat: Path, run: RunDir) -> bool:
    """Tell whether the run still wants the seat. It is taken a moment before the run's record says so."""
    if not run.plan_file.exists() or is_gone(seat):
        return False
    history = read_history(run)
    is_recorded = any(event.seat == str(seat) for event in history.of_kind(events.Submitted))
    return not history.outcome and (seat_of(history) == seat or not (is_recorded or history.slurm_job))


def join(folder: Path, run: RunDir, most: int) -> Path | None:
    """Take a seat, unless the job is full or about to end."""
    while True:
        seats = list(taken(folder))
        if sum(is_in_use(*one) for one in seats) >= most:
            return None
        if (seat := _take(folder, len(seats), str(run.path))) or len(list(taken(folder))) == len(seats):
            return seat


def close(folder: Path, seats: int) -> bool:
    """Let no more runs in. Returns False if there are more seats than so many."""
    if _take(folder, seats, _CLOSED):
        return True
    with suppress(OSError):
        return os.readlink(folder / str(seats)) == _CLOSED
    return not os.access(folder, os.W_OK)  # otherwise a file server has yet to show the new seat


def note_gone(seat: Path) -> None:
    """Say that the seat's driver has exited for good. For its run that is as if the job had ended."""
    with passed_over(OSError), seat.with_name(_GONE).open("a") as file:
        file.write(f"{seat.name}\n")


def is_gone(seat: Path) -> bool:
    return seat.name in text_of(seat.with_name(_GONE)).split("\n")[:-1]
