"""Checks, records and submits one request, for `up`, `run` and `rerun`. An identity starts one run at a time."""

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from containerrun.backends.base import Scheduler
from containerrun.config.file import read_config
from containerrun.errors import NO_ROOM, Busy, Error, Findings, Unreachable
from containerrun.gpu import nvml
from containerrun.gpu.cards import GpuRequest, GpusBusy
from containerrun.log import passed_over
from containerrun.operations.resume.checks import check_nothing_is_missed
from containerrun.operations.start import changes, launch, queueing
from containerrun.operations.start.planning import Planned
from containerrun.operations.start.preflight import Preflight
from containerrun.operations.stop import settle
from containerrun.plan.data.shards import Progress
from containerrun.plan.draft import Draft
from containerrun.plan.model import Plan, Request
from containerrun.plan.suggested import command
from containerrun.record import events, index
from containerrun.record.layout import RunDir
from containerrun.record.locks import Lock
from containerrun.record.privacy import make_state_folder
from containerrun.record.states import State
from containerrun.status.model import Status
from containerrun.status.observer import Observer


class AlreadyLive(Busy):
    pass


class Skipped(Exception):
    """There is nothing to do, and this is why."""


class _MustWait(Exception):
    def __init__(self, busy: GpusBusy, scheduler: Scheduler, gpus: GpuRequest) -> None:
        self.busy, self.scheduler, self.gpus = busy, scheduler, gpus


class Options(NamedTuple):
    if_changed: bool = False
    wait_gpus: float = 0.0
    allow_busy_gpus: bool = False
    queue: bool = False


def latest_run(plan: Plan) -> RunDir | None:
    return next(index.runs_of(plan.identity, plan.config.run_root), None)


class Start:
    def __init__(self, request: Request, options: Options, progress: Progress, warn: Callable[[str], None]) -> None:
        self._request, self._options, self._progress, self._warn = request, options, progress, warn
        self._observer = Observer()
        self._turn = -1
        self._wait = queueing.ForegroundWait(options.wait_gpus, progress)
        self._preflight: Preflight | None = None
        self._latest: Status | None = None
        self.live: Status | None = None
        """The earlier run that is in the way."""
        self.unwatched_failures: list[Status] = []
        """Earlier runs that were lost, or failed with no driver, and whose records this `up` completed."""

    @property
    def draft(self) -> Draft | None:
        return self._preflight.draft if self._preflight else None

    @property
    def _queues(self) -> bool:
        return self._options.queue or bool(self._preflight and self._preflight.waits_for_a_run)

    def start(self) -> RunDir:
        """Check, record and submit the request. Raises Error or Skipped, with nothing changed."""
        if self._request.document is None:
            self._request = self._request._replace(document=read_config(Path(self._request.identity.file)))
        try:
            while True:
                try:
                    return self._try()
                except _MustWait as wait:
                    # Afterwards everything is checked again, with the same runs.toml: the wait may have been hours.
                    self._wait.until_free(wait.scheduler, wait.gpus, wait.busy)
        finally:
            self._wait.leave()
            if self._turn >= 0:
                os.close(self._turn)

    def _take_turn(self) -> None:
        identity = self._request.identity
        if self._turn >= 0:
            return
        folder = index.state_folder() / "starting"
        try:
            make_state_folder()
            folder.mkdir(exist_ok=True)
            self._turn = os.open(folder / identity.key, os.O_RDWR | os.O_CREAT, 0o666)
            fcntl.flock(self._turn, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise AlreadyLive(f"another `up` is already starting {identity}. To run a second one, add --tag.") from None
        except OSError as error:
            if self._turn < 0:
                raise Error(
                    f"cannot write in {folder}: {error.strerror}. Point XDG_STATE_HOME at a writable folder."
                ) from None

    def _settle_earlier_runs(self, plan: Plan) -> Status | None:
        """Refuse if one is live, and complete those that are not. Returns the latest."""
        latest = latest_run(plan)
        others = index.open_runs([index.identity_folder(plan.identity)])
        status = None
        for run in [*(run for run in others if not latest or run.id != latest.id), *filter(None, [latest])]:
            status = self._observer.status(run)
            was_unwatched = not status.history.outcome
            status = status if status.is_live else settle(self._observer, status)
            if was_unwatched and status.state in (State.LOST, State.FAILED):
                self.unwatched_failures.append(status)
            if status.state == State.UNREACHABLE and status.found:
                raise Unreachable(f"{run.label} may still be running: {status.reason}")
            if status.is_live:
                self.live = status
                attach, down = (command(plan.file, name, str(plan.identity)) for name in ("attach", "down"))
                raise AlreadyLive(
                    f"{run.label} is already {status.state}. Watch it with `{attach}`, "
                    f"stop it with `{down}`, or run a second one with --tag."
                )
        return status

    @contextmanager
    def _last_look(self, plan: Plan, latest: Status | None) -> Iterator[None]:
        """Lock out an `up` on another host or with another state directory, which our own lock does not hold back."""
        launch.make_run_root(plan.config.run_root)
        lock = Lock(Path(plan.config.run_root, f".starting.{plan.identity.key}"))
        try:
            if not lock.take():
                raise AlreadyLive(f"another `up` is already starting {plan.identity}. To run a second one, add --tag.")
            now = self._settle_earlier_runs(plan)
            if (now and (now.run.id, now.history.attempt)) != (latest and (latest.run.id, latest.history.attempt)):
                raise AlreadyLive(f"another `up` has just run {plan.identity}. Try again if you want one more.")
            yield
        except OSError as error:
            if error.errno not in NO_ROOM:
                raise
            raise Error(
                f"run_root: cannot record the run in {error.filename2 or error.filename or plan.config.run_root}: "
                f"{error.strerror}. Make room: try `{command(plan.file, 'prune', '--checkpoints')}`."
            ) from None
        finally:
            lock.release()

    def _to_resume(self, plan: Plan) -> Status | None:
        """Make sure that no other run of the identity is starting or live, and return the one to resume, if any."""
        request = self._request
        self._take_turn()
        self._latest = latest = self._settle_earlier_runs(plan)
        if request.resume:
            check_nothing_is_missed(plan, latest)
        if not (request.resume and latest):
            if request.from_stage:
                raise Error(f"--from-stage: {plan.identity} has no run to go on with. Start one without it.")
            return None
        if latest.state == State.SUCCEEDED and not request.from_stage:
            raise Skipped(f"{latest.run.label} has already succeeded")
        if latest.history.waiting and not self._options.wait_gpus:  # it ended in the queue, and goes back there
            self._options = self._options._replace(queue=True)
        return latest

    @nvml.kept_open()
    def _try(self) -> RunDir:
        self._preflight = Preflight(self._request, findings := Findings(), self._progress)
        checked = self._preflight.check(self._to_resume)
        work, plan, scheduler, latest = checked.work, checked.plan, checked.scheduler, self._latest
        gpus = GpuRequest(checked.gpus, self._options.allow_busy_gpus)
        self._refuse_if_unsound(findings, scheduler, gpus)
        if isinstance(work, Planned) and work.selection.too_little:
            raise Skipped(work.selection.too_little)
        images = scheduler.known_hosts.get_images(checked.images, self._progress)
        for name, known in checked.images.items() if self._request.rerun_of else ():
            if name in images and images[name].id != known.id:
                self._warn(f"cannot restore the image {name}: {known.id[:19]} is gone, so today's is used.")
        if isinstance(work, Planned) and self._options.if_changed:
            success = changes.last_success(plan)
            if success and not changes.changes_since(success, work, images):
                counted = f" (if_changed counts {', '.join(plan.config.if_changed)})" if plan.config.if_changed else ""
                raise Skipped(f"nothing has changed since {success.label} succeeded{counted}")
        with self._reserved(scheduler, gpus, latest) as queued, self._last_look(plan, latest):
            return launch.launch([launch.Launch(work, scheduler, work.secrets, queued)], private=[self._turn])[0]

    def _refuse_if_unsound(self, findings: Findings, scheduler: Scheduler, gpus: GpuRequest) -> None:
        for warning in findings.warnings:
            self._warn(warning)
        reachable = not findings.is_cut_off
        if findings.problems and reachable and gpus.wanted and not (self._options.wait_gpus or self._queues):
            with passed_over(Error):
                try:
                    scheduler.gpus.check_gpus_are_free(gpus)
                except GpusBusy as busy:
                    findings.add(busy)
        findings.refuse()

    @contextmanager
    def _reserved(
        self, scheduler: Scheduler, gpus: GpuRequest, latest: Status | None
    ) -> Iterator[events.Queued | None]:
        """Hold the GPUs, or give what the run is to wait for."""
        unfinished = latest.run if latest and latest.state != State.SUCCEEDED else None
        if self._queues and (queued := queueing.entry(scheduler, gpus, unfinished)):
            yield queued
            return
        try:
            with scheduler.gpus.reserve(self._wait.in_turn(scheduler, gpus), unfinished):
                self._wait.leave()
                yield None
        except GpusBusy as busy:
            raise _MustWait(busy, scheduler, gpus) from None
