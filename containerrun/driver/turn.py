"""Queues a run, and is its process from when the waiter wakes it until it has its cards and becomes its driver."""

import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from containerrun import log
from containerrun.backends.registry import scheduler_for
from containerrun.checkpoints.saves import last_saved
from containerrun.diagnosis.blame import with_hint
from containerrun.driver.after import wait_for_other
from containerrun.driver.checks.trial import running_without_slot
from containerrun.driver.main import drive
from containerrun.errors import Error, Findings, Unreachable
from containerrun.finish import finalize
from containerrun.gpu.cards import BadGpus, GpuRequest, GpusBusy
from containerrun.gpu.line import Line, Need, Ticket, Waiter
from containerrun.gpu.nvml import NoDriver, kept_open
from containerrun.nodes import waiting_room
from containerrun.plan.data.shards import shards_for_spare
from containerrun.plan.secrets import carrying, hold, load_secrets, take_carried
from containerrun.record import event_log, events, release, requests
from containerrun.record.after import awaited
from containerrun.record.history import effective_plan, read_history
from containerrun.record.layout import RunDir, text_of, write_plan
from containerrun.record.states import Failure, State, failed
from containerrun.secrets.references import Secrets

_QUICKEST, _SLOWEST = 0.1, 0.4
_UNWATCHED_SLOT_SECONDS = 2
_SECONDS_AFTER_NO_ANSWER = 5

Ask = Callable[[RunDir, Callable[[float], object]], None]
"""Gives a trial of a TPE search its values. It is passed the way to pause."""


def enqueue(run: RunDir, queued: events.Queued, secrets: Secrets) -> None:
    """Hand a recorded run to the waiter. It has its place on return, so runs stand in the order of typing."""
    plan = run.plan
    release.keep([run])
    hold(plan, secrets)
    needs = [Need(frozenset(pool), count) for pool, count in queued.needs]
    waiter = Waiter(str(plan.identity), plan.uid, needs, has_spares=bool(plan.config.spare_hosts))
    waiter = replace(waiter, runs_per_gpu=plan.config.runs_per_gpu)
    after = plan.after if awaited(plan, read_history(run)) else ""
    argv = release.lasting_argv(run, "containerrun.operations.start.starter")
    shared = release.lasting_argv(run, "containerrun.driver.waiter")
    inherited = waiting_room.Inherited.of_this_process(carrying(plan))
    waits = (waiter, plan.is_remote, queued.group, queued.parallel)
    path = waiting_room.add(waiting_room.RoomEntry(str(run.path), *waits, argv, shared, inherited, after))
    try:
        process = waiting_room.ensure_waiter(path.parent)
        if waiter.needs and not (queued.parallel or after):
            Line().put(path.name, replace(waiter, holder=waiting_room.holder_name(path.parent)))
        event_log.append(run, replace(queued, process=process, entry=str(path)))
    except BaseException:
        waiting_room.withdraw(path)
        raise


class _Withdrawn(Exception):
    """The run was stopped or deleted. Whoever did that completes its record."""


class _Turn:
    def __init__(self, run: RunDir, entry: Path, waiter: Waiter, queued: events.Queued, ask: Ask | None) -> None:
        self._run, self._entry, self._waiter, self._queued, self._ask = run, entry, waiter, queued, ask
        self._load_plan()
        self._tickets: list[Ticket] = []

    def _load_plan(self) -> None:
        plan = effective_plan(self._run, read_history(self._run))
        self._scheduler = scheduler_for(replace(plan, config=replace(plan.config, gpu_pool=self._queued.gpu_pool)))

    def _pause(self, seconds: float) -> None:
        time.sleep(seconds)
        if requests.is_asked_to_stop(self._run.stop_request) or not self._entry.exists():
            raise _Withdrawn

    def _wait_for_slot(self, give_way: Callable[[], object]) -> None:
        """Wait for one of the sweep's `parallel` slots. A waiter counts only the trials that it started itself."""
        ticket = Line(self._queued.group).join(replace(self._waiter, needs=[Need(frozenset(["slot"]), 1)]))
        self._tickets.append(ticket)
        while True:
            free = self._queued.parallel - len(list(ticket.ahead()))
            unwatched = running_without_slot(self._run, ticket.line) if free > 0 else []
            if len(unwatched) < free:
                return
            give_way()
            self._pause(_UNWATCHED_SLOT_SECONDS if unwatched else _SLOWEST)

    def _take_spares(self, ticket: Ticket) -> bool:
        """Put spares in the place of hosts that are down or lack good cards. Returns whether any was taken."""
        run, before, findings = self._run, self._scheduler.known_hosts.names, Findings()
        plan = self._scheduler.known_hosts.with_spares(findings, last_saved(run, read_history(run)) or "")
        scheduler = scheduler_for(plan)
        if (hosts := scheduler.known_hosts.names) == before:
            return False
        with findings.collect():
            scheduler.check(self._queued.gpus, shards_for_spare(text_of(run.shards)), findings, lenient=False)
            needs = scheduler.gpus.needs(GpuRequest(self._queued.gpus, self._queued.share))
        if findings.problems:
            log.info("no spare will do: %s", findings.problems)
            return False
        self._pause(0)
        config = replace(run.plan.config, hosts=hosts, spare_hosts=plan.config.spare_hosts)
        write_plan(run, replace(run.plan, config=config))
        for node, (was, host) in enumerate(zip(before, hosts, strict=True)):
            if host != was:
                why = "it failed while the run was queued"
                event_log.append(run, events.HostReplaced(node=node, host=host, was=was, reason=why))
                event_log.append(run, events.Warned(f"{host} takes the place of {was}: {why}"))
        self._load_plan()
        ticket.change_needs(needs)
        return True

    def _choose_values(self, ticket: Ticket) -> None:
        """Ask TPE when the cards are free, so that the most is known, and before they are taken."""

        def pause(seconds: float) -> None:
            if seconds:
                ticket.step_aside()
            self._pause(seconds)

        ask, self._ask = self._ask, None
        try:
            if ask:
                ask(self._run, pause)
        except _Withdrawn:
            raise
        except Exception as error:  # the driver asks again, and reports it
            log.info("no values yet: %r", error)
        ticket.renew()

    def _reserve(self, ticket: Ticket) -> bool:
        kept = ticket.kept()
        if ticket.waiter.is_blocked_by(kept):
            return False
        gpus = GpuRequest(self._queued.gpus, self._queued.share, kept=kept)
        with suppress(GpusBusy), kept_open():
            if self._ask:
                self._scheduler.gpus.check_gpus_are_free(gpus)
                self._choose_values(ticket)
                return self._reserve(ticket)
            if len(ticket.waiter.needs) > 1:  # unlike reserving, it takes nothing on one host while another is busy
                self._scheduler.gpus.check_gpus_are_free(gpus)
            with self._scheduler.gpus.reserve(gpus, None):
                self._commit()
            return True
        return False

    def _wait_for_gpus(self, ticket: Ticket) -> None:
        """Wait for the cards. If a host is silent for `node_timeout`, the run takes a spare or lets others pass."""
        answered_at, warned, cost, woken_at = time.monotonic(), False, 0.0, time.monotonic()
        ticket.renew()
        while True:
            began = time.process_time()
            try:
                if self._reserve(ticket):
                    return
                answered_at = time.monotonic()
                ticket.renew()
            except BadGpus:
                if not self._take_spares(ticket):
                    raise
            except (Unreachable, NoDriver) as error:
                if not warned:
                    event_log.append(self._run, events.Warned(f"it stays in the queue: {error}"))
                warned = True
                if time.monotonic() - answered_at < self._run.plan.config.node_timeout:
                    ticket.renew()
                elif self._take_spares(ticket):
                    answered_at = time.monotonic()
                    continue
                else:
                    ticket.step_aside()
                self._pause(_SECONDS_AFTER_NO_ANSWER)
            # Where looking is dear each time, as on a machine with many processes, it is done less often.
            cost, before = time.process_time() - began, cost
            usual = min(_SLOWEST, max(_QUICKEST, 100 * min(cost, before)))
            # At first it most likely waits for a run ahead that is just taking its cards.
            self._pause(min(usual, 0.01 + (time.monotonic() - woken_at) / 10))

    def _commit(self) -> None:
        """Leave the room. A `down` that finds the entry in its place may count on the run never starting."""
        try:
            self._entry.rename(waiting_room.starting(self._entry))
        except FileNotFoundError:
            raise _Withdrawn from None
        if requests.is_asked_to_stop(self._run.stop_request) or not _queued_as(self._run, self._entry):
            raise _Withdrawn

    def take(self, ticket_name: str) -> None:
        if unmet := wait_for_other(self._run, self._pause):
            self._commit()
            finalize.close(self._run, unmet, load_secrets(self._run.plan, Findings()))
            return
        ticket = Line().join(self._waiter, ticket_name) if self._waiter.needs else None
        self._tickets += filter(None, [ticket])
        try:
            if self._queued.parallel:
                self._wait_for_slot(ticket.step_aside if ticket else lambda: None)
            if ticket:
                self._wait_for_gpus(ticket)
                ticket.leave()
            else:
                with self._scheduler.gpus.reserve(GpuRequest(self._queued.gpus, self._queued.share), None):
                    self._commit()
            drive(self._run, self._scheduler, started=lambda: waiting_room.withdraw(self._entry))
        finally:
            for held in self._tickets:
                held.leave()


def _queued_as(run: RunDir, entry: Path) -> events.Queued | None:
    """The event that queued the run with this entry. None if it has since ended, and perhaps been resumed."""
    # The command that queues it may have yet to record that.
    while (history := read_history(run)).phase == State.QUEUED and not (history.waiting or history.outcome):
        if not (history.driver and history.driver.is_alive):
            break
        time.sleep(0.02)
    queued = history.waiting
    return queued if queued and queued.entry == str(entry) and not history.outcome else None


def main(path: Path, ticket_name: str, lock: int, ask: Ask | None) -> None:
    """Take a woken run's turn. `lock` is its open entry, with the lock that says that it is awake."""
    os.lseek(lock, 0, os.SEEK_SET)
    with open(lock, "rb", closefd=False) as file:
        entry = waiting_room.RoomEntry.decode(file.read())
    entry.inherited.take_on()
    if queued := _queued_as(run := RunDir(entry.run_dir), path):
        with run.driver_log.open("ab") as output:
            os.dup2(output.fileno(), 1)
            os.dup2(output.fileno(), 2)
        log.start(run.activity_log)
        take_carried(run.plan)
        try:
            _Turn(run, path, entry.waiter, queued, ask).take(ticket_name)
        except _Withdrawn:
            pass
        except Error as error:
            if run.plan_file.exists():
                outcome = failed(with_hint(Failure("start", str(error).rstrip("."))))
                finalize.close(run, outcome, load_secrets(run.plan, Findings()))
    waiting_room.withdraw(path)
