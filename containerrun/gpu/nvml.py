"""Reads this machine's GPUs through NVML."""

import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from datetime import datetime
from functools import partial
from typing import Any

from containerrun.errors import Error
from containerrun.gpu.cards import Gpu
from containerrun.gpu.health import DESKTOP_MIB, DRAIN, LOST, NEEDS_RESET, REBOOT, RESET, CardState, silent_card
from containerrun.log import passed_over

_MIB = 1 << 20
_RECOVERY_ACTION = 230
_RECOVERIES = {0: "", 1: RESET, 2: REBOOT, 6: RESET, 7: REBOOT}
"""Any other action is a kind of drain."""
_PATIENCE_SECONDS = 60


class NoDriver(Error):
    pass


def no_driver(detail: object) -> NoDriver:
    return NoDriver(
        f"gpus: cannot reach the NVIDIA driver ({detail}). Install or reload it until nvidia-smi works, "
        "or run without GPUs: --set gpus=0."
    )


class _Session:
    """Shares one start of NVML, which can take seconds, among those who use it at the same time.

    It is shut down when idle, so that a driver that was reloaded is found again and a card can be reset. It is never
    open across a fork, after which its calls may fail.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: Any = None
        self._users = self.keepers = 0

    def enter(self) -> None:
        import pynvml

        with self._lock:
            if not self._open:
                pynvml.nvmlInit()
                self._open = pynvml
            self._users += 1

    def leave(self) -> None:
        with self._lock:
            self._users -= 1
        self.close_unless_kept()

    def close_unless_kept(self) -> None:
        if not self.keepers:
            self.close_if_idle()

    def close_if_idle(self) -> None:
        if not self._open:
            return
        with self._lock:
            if self._open and not self._users:
                nvml, self._open = self._open, None
                with passed_over(nvml.NVMLError):
                    nvml.nvmlShutdown()


_session = _Session()


def _start_afresh() -> None:
    global _session
    _session = _Session()


os.register_at_fork(before=lambda: _session.close_if_idle(), after_in_child=_start_afresh)


@contextmanager
def kept_open() -> Iterator[None]:
    """Keep NVML open, once it is started in this block, until the block ends or the process forks."""
    session = _session
    session.keepers += 1
    try:
        yield
    finally:
        session.keepers -= 1
        session.close_unless_kept()


@contextmanager
def _library() -> Iterator[Any]:
    import pynvml

    session = _session
    try:
        session.enter()
        try:
            yield pynvml
        finally:
            session.leave()
    except pynvml.NVMLError as error:
        raise no_driver(error) from None


def _first(nvml: Any, *readers: Callable[[], Any]) -> Any:
    """Return the first reading that succeeds. Fields fail one at a time, on MIG and on some cards."""
    for read in readers:
        with passed_over(nvml.NVMLError):
            return read()
    return None


def _describe(nvml: Any, index: int) -> Gpu:
    handle = nvml.nvmlDeviceGetHandleByIndex(index)
    capability = _first(nvml, lambda: nvml.nvmlDeviceGetCudaComputeCapability(handle)) or ()
    name = _first(nvml, lambda: nvml.nvmlDeviceGetName(handle)) or "[N/A]"
    return Gpu(index, nvml.nvmlDeviceGetUUID(handle), name, "".join(map(str, capability)))


def list_gpus() -> list[Gpu]:
    """List the cards. One that has fallen off the bus is left out, and the others keep their indexes."""
    with _library() as nvml:
        found = [_first(nvml, partial(_describe, nvml, index)) for index in range(nvml.nvmlDeviceGetCount())]
    return [gpu for gpu in found if gpu]


def _memory(nvml: Any, handle: Callable[[], Any]) -> Any:
    # Version 1 counts reserved memory as used, which nvidia-smi does not.
    return _first(
        nvml,
        lambda: nvml.nvmlDeviceGetMemoryInfo(handle(), version=nvml.nvmlMemory_v2),
        lambda: nvml.nvmlDeviceGetMemoryInfo(handle()),
    )


def _card(nvml: Any, index: int) -> CardState | None:
    """Read a card. It is None if it is not ours to see, as under Slurm's device cgroups."""
    faults = {nvml.NVML_ERROR_GPU_IS_LOST: LOST, nvml.NVML_ERROR_RESET_REQUIRED: NEEDS_RESET}
    try:
        gpu, handle = _describe(nvml, index), nvml.nvmlDeviceGetHandleByIndex(index)
    except nvml.NVMLError as error:
        if error.value in faults:
            return silent_card(index, error=faults[error.value])
        return None if error.value == nvml.NVML_ERROR_NO_PERMISSION else silent_card(index, unreadable=str(error))
    codes = []

    def read(function: Callable[..., Any], *arguments: Any) -> Any:
        try:
            return function(handle, *arguments)
        except nvml.NVMLError as error:
            codes.append(error.value)
            return None

    errors = read(nvml.nvmlDeviceGetTotalEccErrors, nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, nvml.NVML_VOLATILE_ECC)
    _, _, pending, failed = read(nvml.nvmlDeviceGetRemappedRows) or (0, 0, 0, 0)
    mig, _ = read(nvml.nvmlDeviceGetMigMode) or (0, 0)
    clock_events = read(nvml.nvmlDeviceGetCurrentClocksThrottleReasons)
    fields = read(nvml.nvmlDeviceGetFieldValues, [_RECOVERY_ACTION]) or ()
    action = next((field.value.uiVal for field in fields if field.nvmlReturn == nvml.NVML_SUCCESS), 0)
    # The driver remembers a card's name, so it may tell that of one which answers nothing else.
    failures = [code for code in codes if code in (nvml.NVML_ERROR_UNKNOWN, nvml.NVML_ERROR_TIMEOUT)]
    memory = _memory(nvml, lambda: handle)
    return CardState(
        gpu,
        error=next((faults[code] for code in codes if code in faults), ""),
        unreadable=str(nvml.NVMLError(failures[0])) if len(failures) > 1 and not memory else "",
        recovery=_RECOVERIES.get(action, DRAIN),
        uncorrected_errors=errors or 0,
        remap_failed=bool(failed),
        remap_pending=bool(pending),
        clock_events=clock_events or 0,
        is_mig=bool(mig),
        used_mib=memory.used // _MIB if memory else 0,
    )


def read_cards() -> list[CardState]:
    """Read every card, in a thread: when a card's system processor has failed, a call may never return."""
    answer: Future[list[CardState]] = Future()

    def read() -> None:
        try:
            answer.set_result(_read_cards())
        except Exception as error:
            answer.set_exception(error)

    (thread := threading.Thread(target=read, daemon=True)).start()
    thread.join(_PATIENCE_SECONDS)
    if not answer.done():
        raise no_driver(f"it has not answered for {_PATIENCE_SECONDS} seconds")
    return answer.result()


def _read_cards() -> list[CardState]:
    with _library() as nvml:
        found = [card for index in range(nvml.nvmlDeviceGetCount()) if (card := _card(nvml, index))]
    # CUDA does not count the cards that a cgroup closes to us.
    return [card._replace(gpu=card.gpu._replace(number=number)) for number, card in enumerate(found)]


@contextmanager
def xids(gpus: list[Gpu]) -> Iterator[Callable[[], list[tuple[str, int]]] | None]:
    """Listen to these cards. It gives a function that returns the new Xids with their UUIDs, or None if it cannot."""
    with _library() as nvml:
        events = _first(nvml, nvml.nvmlEventSetCreate)
        uuids: dict[int | None, str] = {}

        def address(handle: Any) -> int | None:
            return ctypes.cast(handle, ctypes.c_void_p).value  # a lost card cannot be asked for its UUID

        def new_xids() -> list[tuple[str, int]]:
            found: list[tuple[str, int]] = []
            with suppress(nvml.NVMLError):  # a timeout, once there are no more
                while len(found) < 1000:
                    event = nvml.nvmlEventSetWait_v2(events, 0)
                    found.append((uuids.get(address(event.device), ""), event.eventData))
            return [(uuid, xid) for uuid, xid in found if uuid]

        for gpu in gpus if events else ():
            with passed_over(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
                nvml.nvmlDeviceRegisterEvents(handle, nvml.nvmlEventTypeXidCriticalError, events)
                uuids[address(handle)] = gpu.uuid
        try:
            yield new_xids if uuids else None
        finally:
            if events:
                _first(nvml, lambda: nvml.nvmlEventSetFree(events))


def driver_versions() -> tuple[str, str]:
    """Return the driver's version, and the newest CUDA that it runs."""
    with _library() as nvml:
        cuda = nvml.nvmlSystemGetCudaDriverVersion()
        return nvml.nvmlSystemGetDriverVersion(), f"{cuda // 1000}.{cuda % 1000 // 10}"


def computing(gpus: list[Gpu]) -> list[tuple[str, int]]:
    """List the card's UUID and the pid of each process that computes on one of these, less a desktop's daemons."""
    found = []
    with _library() as nvml:
        for gpu in gpus:
            with passed_over(nvml.NVMLError):
                handle = nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)
                drawing = _first(nvml, partial(nvml.nvmlDeviceGetGraphicsRunningProcesses, handle)) or ()
                for process in nvml.nvmlDeviceGetComputeRunningProcesses(handle):
                    is_small = (process.usedGpuMemory or 0) < DESKTOP_MIB * _MIB
                    if not (is_small and process.pid in [other.pid for other in drawing]):
                        found.append((gpu.uuid, process.pid))
    return found


def compute_processes(gpus: list[Gpu]) -> dict[str, int]:
    """Find one process that computes on each card that has any, by UUID."""
    return dict(computing(gpus))


def _row(nvml: Any, gpu: Gpu) -> str:
    def handle() -> Any:
        return nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)

    memory = _memory(nvml, handle)
    fields = [
        _first(nvml, lambda: f"{nvml.nvmlDeviceGetUtilizationRates(handle()).gpu} %"),
        memory and f"{round(memory.used / _MIB)} MiB",
        memory and f"{round(memory.total / _MIB)} MiB",
        _first(nvml, lambda: f"{nvml.nvmlDeviceGetPowerUsage(handle()) / 1000:.2f} W"),
        _first(nvml, lambda: str(nvml.nvmlDeviceGetTemperature(handle(), nvml.NVML_TEMPERATURE_GPU))),
    ]
    moment = datetime.now().strftime("%Y/%m/%d %H:%M:%S.%f")[:-3]
    return ", ".join([moment, str(gpu.number), gpu.name, *(field or "[N/A]" for field in fields)])


def sample(gpus: list[Gpu]) -> list[str]:
    """Sample the cards: one row each, in nvidia-smi's CSV format."""
    with _library() as nvml:
        return [_row(nvml, gpu) for gpu in gpus]
