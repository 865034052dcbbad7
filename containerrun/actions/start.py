"""`up`, as far as the driver: one run of an identity at a time, pre-flight, images, GPUs, and then the launch."""

import fcntl
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from containerrun.actions import changes, interrupts, launch, preflight, resume
from containerrun.actions.stop import settle
from containerrun.backends.direct.executor import DirectExecutor
from containerrun.backends.direct.host_checks import get_images
from containerrun.errors import NO_ROOM, Busy, Error, Findings, Unreachable
from containerrun.gpu.cards import Wanted
from containerrun.plan.draft import Draft
from containerrun.plan.make import load_secrets
from containerrun.plan.model import Plan, Request
from containerrun.plan.preflight import check_files
from containerrun.plan.shards import Progress
from containerrun.plan.suggested import command
from containerrun.record import index
from containerrun.record.history import effective_plan
from containerrun.record.layout import RunDir
from containerrun.record.locks import Lock
from containerrun.record.states import State
from containerrun.status.model import Status
from containerrun.status.observer import Observer
from containerrun.text import duration


class AlreadyLive(Busy):
    pass


class Skipped(Exception):
    """There is nothing to do, and this is why."""


class _GpusBusy(Exception):
    def __init__(self, error: Busy, executor: DirectExecutor, wanted: Wanted) -> None:
        self.error, self.executor, self.wanted = error, executor, wanted


class Options(NamedTuple):
    resume: bool = False
    if_changed: bool = False
    wait_gpus: float = 0.0
    allow_busy_gpus: bool = False


def latest_run(plan: Plan) -> RunDir | None:
    return next(index.runs_of(plan.identity, plan.config.run_root), None)


class Start:
    def __init__(self, request: Request, options: Options, progress: Progress, warn: Callable[[str], None]) -> None:
        self._request, self._options, self._progress, self._warn = request, options, progress, warn
        self._observer = Observer()
        self._turn = -1
        self.draft: Draft | None = None
        self.unwatched_failures: list[Status] = []
        """Earlier runs that were lost, or failed with no driver, and whose records this `up` completed."""

    def start(self) -> RunDir:
        """Returns once the run has a driver or is queued. Raises Error or Skipped, with nothing changed."""
        deadline = time.monotonic() + self._options.wait_gpus
        try:
            while True:
                try:
                    return self._try()
                except _GpusBusy as busy:
                    # Afterwards everything is checked again: the wait may have been hours.
                    self._wait_for_gpus(busy, deadline)
        finally:
            if self._turn >= 0:
                os.close(self._turn)

    def _take_turn(self) -> None:
        identity = self._request.identity
        if self._turn >= 0:
            return
        folder = index.state_folder() / "starting"
        try:
            folder.mkdir(parents=True, exist_ok=True)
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
        others = [run for run in index.open_runs() if run.plan.identity == plan.identity]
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
                attach, down = (command(plan.file, name, str(plan.identity)) for name in ("attach", "down"))
                raise AlreadyLive(
                    f"{run.label} is already {status.state}. Watch it with `{attach}`, "
                    f"stop it with `{down}`, or run a second one with --tag."
                )
        return status

    @contextmanager
    def _last_look(self, plan: Plan, latest: Status | None) -> Iterator[None]:
        """For an `up` on another host or with another state directory, which our own lock does not hold back."""
        launch.make_run_root(plan.config.run_root)
        lock = Lock(Path(plan.config.run_root, f".starting.{plan.identity.key}"))
        try:
            if not lock.take():
                raise AlreadyLive(f"another `up` is already starting {plan.identity}. To run a second one, add --tag.")
            now = self._settle_earlier_runs(plan)
            if (now and (now.run.id, now.history.attempt)) != (latest and (latest.run.id, latest.history.attempt)):
                raise AlreadyLive(f"another `up` has just run {plan.identity}. Try again if you want one more.")
            interrupts.hold()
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

    def _draft(self, request: Request) -> tuple[Draft, Plan]:
        self.draft = preflight.new_draft(request, Findings(), self._progress)
        return self.draft, self.draft.plan()

    def _try(self) -> RunDir:
        draft, plan = self._draft(self._request)
        self._take_turn()
        latest = self._settle_earlier_runs(plan)
        if self._options.resume and latest:
            return self._resume(latest)
        planned, executor = preflight.check(draft, plan, self._progress)
        self._refuse_if_unsound(draft.findings, executor, plan.config.gpus)
        if planned.selection.too_little:
            raise Skipped(planned.selection.too_little)
        images = get_images(executor, {}, self._progress) if executor else {}
        success = changes.last_success(plan) if self._options.if_changed else None
        if success and not changes.changes_since(success, planned, images):
            counted = f" (if_changed counts {', '.join(plan.config.if_changed)})" if plan.config.if_changed else ""
            raise Skipped(f"nothing has changed since {success.label} succeeded{counted}")
        with self._gpus(executor, plan.config.gpus, latest), self._last_look(plan, latest):
            return launch.start_new(planned, executor, [self._turn])

    def _resume(self, latest: Status) -> RunDir:
        run, history = latest.run, latest.history
        if latest.state == State.SUCCEEDED:
            raise Skipped(f"{run.label} has already succeeded")
        draft, now = self._draft(changes.as_started(self._request, run.plan))
        plan, findings, gpus = effective_plan(run, history), draft.findings, now.config.gpus
        plan = replace(plan, config=replace(plan.config, gpu_pool=now.config.gpu_pool))
        secrets = load_secrets(plan, findings)
        # Once the run has a checkpoint of its own, it no longer needs the one that it started from.
        check_files(replace(plan, from_checkpoint="") if history.checkpoint else plan, findings)
        scans = changes.check_resumable(run, now, secrets, findings, self._progress)
        executor = preflight.check_site(plan, gpus, scans, findings, lenient=False)
        if executor and not findings.problems:
            executor.on_each(lambda node: executor.find_who_shares(run, node))
        if not findings.problems:
            resume.choose_checkpoints(run, history, executor, findings)
        self._refuse_if_unsound(findings, executor, gpus)
        if executor:
            get_images(executor, {name: image.ids for name, image in history.images.items()}, self._progress)
        with self._gpus(executor, gpus, latest), self._last_look(plan, latest):
            launch.resume(run, executor, secrets, [self._turn])
        return run

    def _refuse_if_unsound(self, findings: Findings, executor: DirectExecutor | None, gpus: Wanted) -> None:
        for warning in findings.warnings:
            self._warn(warning)
        reachable = not any(isinstance(problem, Unreachable) for problem in findings.problems)
        if findings.problems and reachable and executor and gpus and not self._options.wait_gpus:
            with suppress(Error):
                try:
                    executor.on_each(lambda node: node.free_gpus(gpus, share=self._options.allow_busy_gpus))
                except Busy as busy:
                    findings.add(busy)
        findings.refuse()

    @contextmanager
    def _gpus(self, executor: DirectExecutor | None, wanted: Wanted, latest: Status | None) -> Iterator[None]:
        if not executor:
            yield
            return
        try:
            if latest and latest.state != State.SUCCEEDED and executor.plan.config.hosts:
                # A node that was lost may have come back with the last run's ranks and claims still on it.
                executor.on_each(lambda node: node.clear(latest.run.plan.uid))
                executor.on_each(lambda node: node.machine.release())
            try:
                if wanted:
                    executor.on_each(lambda node: node.claim_gpus(wanted, share=self._options.allow_busy_gpus))
            except Busy as error:
                raise _GpusBusy(error, executor, wanted) from None
            yield
        except BaseException:
            executor.on_each(lambda node: node.machine.release())
            raise

    def _wait_for_gpus(self, busy: _GpusBusy, deadline: float) -> None:
        began, error = time.monotonic(), busy.error
        while (left := deadline - time.monotonic()) > 0:
            self._progress(f"waiting for GPUs, {duration(left)} left: {str(error).splitlines()[-1].strip()}")
            # The jitter keeps two runs that need the same hosts from colliding for ever.
            time.sleep(min(left, 5, 0.3 + (time.monotonic() - began) / 20 + os.getpid() % 10 / 50))
            try:
                busy.executor.on_each(lambda node: node.free_gpus(busy.wanted))
                return
            except Busy as still:
                error = still
        waited = self._options.wait_gpus
        raise Busy(f"gave up after waiting {duration(waited)}. {error}") if waited else error
