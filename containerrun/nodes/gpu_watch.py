"""Watches a node's cards during an attempt, and writes what it notices to a file, as the driver may be elsewhere."""

import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import Enum
from functools import partial
from shlex import join, quote

import msgspec

from containerrun.errors import Error
from containerrun.gpu import nvml
from containerrun.gpu.cards import BadGpus, Gpu, describe_bad
from containerrun.gpu.health import CARD_XIDS, CONTAINED_XID, PROGRAM_XIDS, xid_fault
from containerrun.log import passed_over
from containerrun.machines import gpu_health
from containerrun.machines.base import Machine
from containerrun.machines.ssh import POLL_PATIENCE, SshMachine, machine_named
from containerrun.nodes.node import Node
from containerrun.nodes.runtimes.base import RUN_VARIABLE
from containerrun.nodes.scripts import script_text
from containerrun.nodes.task import Task, taken_gpus
from containerrun.record import events, requests
from containerrun.record.history import History, read_history
from containerrun.record.layout import RunDir

_LISTENER = script_text("xids.py")
_XID_SECONDS, _LONGEST_INTERVAL, _PATIENCE_SECONDS = 1.0, 10.0, 10.0
_LASTING_READINGS = 3
Xids = Callable[[], list[tuple[str, int]]]


class Noticed(Enum):
    FAULT = "fault"
    PROGRAM_XID = "program_xid"
    SLOWED = "slowed"
    RECOVERED = "recovered"
    WARNING = "warning"
    NOT_HELD = "not_held"


class CardNotice(msgspec.Struct, frozen=True):
    kind: Noticed
    text: str
    gpu: Gpu | None = None

    def is_about(self, gpus: list[Gpu]) -> bool:
        return any(self.gpu and gpu.uuid == self.gpu.uuid for gpu in gpus)


def write_notice(run: RunDir, attempt: int, node: int, notice: CardNotice) -> None:
    file = run.gpu_notices(attempt, node)
    file.parent.mkdir(exist_ok=True)
    with file.open("ab") as output:
        output.write(msgspec.json.encode(notice) + b"\n")


def write_faults(run: RunDir, attempt: int, node: int, bad: dict[Gpu, str]) -> None:
    for gpu, why in bad.items():
        write_notice(run, attempt, node, CardNotice(Noticed.FAULT, why, gpu))


def read_notices(run: RunDir, attempt: int, node: int) -> list[CardNotice]:
    notices = []
    # Opened so as to make it: an NFS client that has looked for a file in vain may not see it for a minute.
    with passed_over(OSError), run.gpu_notices(attempt, node).open("a+b") as file:
        file.seek(0)
        for line in file.read().split(b"\n")[:-1]:
            with passed_over(msgspec.DecodeError):
                notices.append(msgspec.json.decode(line, type=CardNotice))
    return notices


@contextmanager
def _xids_over_ssh(machine: Machine, gpus: list[Gpu]) -> Iterator[Xids | None]:
    file, seen = machine.sh(join(["cr_listen", _LISTENER, *(gpu.uuid for gpu in gpus)])).strip(), 0

    def new_xids() -> list[tuple[str, int]]:
        nonlocal seen
        found = re.findall(r"(?m)^(\S+) (\d+)\n", machine.sh(f"cat {quote(file)}", POLL_PATIENCE))[seen:]
        seen += len(found)
        return [(uuid, int(xid)) for uuid, xid in found]

    yield new_xids if file else None


class CardWatch:
    """Watches the cards from a thread with its own connection, so that a hung NVIDIA driver holds up nothing."""

    def __init__(self, run: RunDir, attempt: int, node: int, host: str, gpus: list[Gpu]) -> None:
        self._run, self._attempt, self._node, self._gpus = run, attempt, node, gpus
        self._machine = machine_named(host)
        self._interval = min(run.plan.config.metrics_interval, _LONGEST_INTERVAL)
        self._told: set[CardNotice] = set()
        self._slow_readings: Counter[str] = Counter()
        self._listening, self._stop, self._look_last = threading.Event(), threading.Event(), False
        self._thread = threading.Thread(target=self._loop, daemon=True)
        self._thread.start()

    def wait_until_listening(self) -> None:
        """Wait until the watch has begun, since an Xid reaches only those who are listening when it comes."""
        self._listening.wait(_PATIENCE_SECONDS)

    def stop(self, *, look: bool) -> None:
        """Stop watching. With `look`, read the cards once more: ranks die of a bad one before we would notice it."""
        self._look_last = look
        self._stop.set()
        self._thread.join(_PATIENCE_SECONDS if look else 0.1)

    def _tell(self, kind: Noticed, text: str, gpu: Gpu | None = None) -> None:
        if (notice := CardNotice(kind, text, gpu)) not in self._told:
            write_notice(self._run, self._attempt, self._node, notice)
            self._told |= set() if kind in (Noticed.SLOWED, Noticed.RECOVERED) else {notice}

    def _take_xid(self, gpu: Gpu, xid: int) -> None:
        if xid in CARD_XIDS:
            with passed_over(Error):
                gpu_health.set_aside(self._machine, gpu, xid)
            self._tell(Noticed.FAULT, xid_fault(xid), gpu)
        elif xid in PROGRAM_XIDS:
            self._tell(Noticed.PROGRAM_XID, f"Xid {xid}, which is no fault of the card's", gpu)
        elif xid == CONTAINED_XID:
            self._tell(Noticed.PROGRAM_XID, f"Xid {xid}, a memory error that ends only the process that met it", gpu)
        else:
            self._tell(Noticed.WARNING, f"{xid_fault(xid)}, which may or may not be the card's fault", gpu)

    def _read(self) -> None:
        for card in gpu_health.readings_of(self._machine, self._gpus):
            gpu, before = card.gpu, self._slow_readings[card.gpu.uuid]
            if card.fault:
                self._tell(Noticed.FAULT, card.fault, gpu)
            elif card.unreadable or card.recovery:
                self._tell(Noticed.WARNING, card.why_unusable(), gpu)
            elif card.uncorrected_errors:
                self._tell(Noticed.WARNING, f"{card.warning}. Have it reset", gpu)
            self._slow_readings[gpu.uuid] = before + 1 if card.slowdown else 0
            if bool(card.slowdown) != bool(before):
                self._tell(Noticed.SLOWED if card.slowdown else Noticed.RECOVERED, card.slowdown, gpu)
            if self._slow_readings[gpu.uuid] == _LASTING_READINGS:
                fix = "and every rank waits for the slowest. Check its cooling and power"
                self._tell(Noticed.WARNING, f"it is lastingly slowed by {card.slowdown}, {fix}", gpu)

    def _look_at_other_cards(self) -> None:
        if not self._run.plan.rules.detects_placement:
            return
        taken = read_history(self._run).gpus.get(self._node)  # a service has some of them
        held = self._gpus + (taken_gpus(taken) if taken else [])
        for gpu in gpu_health.used_without_claim(self._machine, held, f"{RUN_VARIABLE}={self._run.plan.uid}"):
            self._tell(Noticed.NOT_HELD, "the run does not hold it", gpu)

    def _listen(self) -> AbstractContextManager[Xids | None]:
        return _xids_over_ssh(self._machine, self._gpus) if self._machine.host else nvml.xids(self._gpus)

    def _watch(self, stack: ExitStack) -> None:
        try:
            new_xids = stack.enter_context(self._listen())
        finally:
            self._listening.set()
        if not new_xids:
            need = "python3 on the host, and " * bool(self._machine.host)
            self._tell(Noticed.WARNING, f"Xids cannot be heard, which takes {need}a driver that reports them")
        next_reading, by_uuid = time.monotonic() + self._interval, {gpu.uuid: gpu for gpu in self._gpus}
        while True:
            is_last = self._stop.wait(min(_XID_SECONDS, self._interval))
            if is_last and not self._look_last:
                return
            if is_last or time.monotonic() >= next_reading:
                next_reading = time.monotonic() + self._interval
                with passed_over(nvml.NoDriver):
                    self._read()
                    if not is_last:  # the ranks have ended by then, and a retry may be waiting
                        self._look_at_other_cards()
            for uuid, xid in new_xids() if new_xids else ():
                self._take_xid(by_uuid[uuid], xid)
            if is_last:
                return

    def _loop(self) -> None:
        while True:
            # The listener on a host ends with the connection, so both start again after an error.
            with passed_over(Error, OSError), ExitStack() as stack:
                if isinstance(self._machine, SshMachine):
                    stack.callback(self._machine.channel.close)
                self._watch(stack)
            if self._stop.wait(self._interval):
                return


@contextmanager
def taking_granted_cards(run: RunDir, history: History, node: Node) -> Iterator[None]:
    """Wrap `Node.prepare` in a node agent: report bad cards, and before a retry wait for their memory to be freed."""
    try:
        yield
    except BadGpus as error:
        write_faults(run, history.attempt, node.rank, error.bad)
        raise Error(describe_bad(error.bad)) from None
    started = history.last(events.AttemptStarted)
    is_watched = run.plan.config.gpu_health and run.plan.config.runs_per_gpu == 1
    used = node.gpus if is_watched and started and started.cause == "retry" else []
    if warning := gpu_health.wait_for_memory(
        node.machine, used, {}, partial(requests.is_asked_to_stop, run.stop_request)
    ):
        write_notice(run, history.attempt, node.rank, CardNotice(Noticed.WARNING, warning))


def watch_here(run: RunDir, task: Task) -> CardWatch | None:
    """Start watching the cards of a task that is about to start on this machine."""
    if not (task.gpus and run.plan.config.gpu_health):
        return None
    watch = CardWatch(run, task.attempt, task.node, "", task.gpus)
    watch.wait_until_listening()
    return watch
