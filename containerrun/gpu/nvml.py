"""This machine's GPUs, through NVML."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime
from functools import partial
from typing import Any

from containerrun.errors import Error
from containerrun.gpu.cards import Gpu
from containerrun.log import passed_over

_MIB = 1 << 20


class NoDriver(Error):
    pass


def no_driver(detail: object) -> NoDriver:
    return NoDriver(
        f"gpus: cannot reach the NVIDIA driver ({detail}). Install or reload it until nvidia-smi works, "
        "or run without GPUs: --set gpus=0."
    )


@contextmanager
def _library() -> Iterator[Any]:
    """Opened for each use, so that none is open across a fork, and a driver that was reloaded is found again."""
    import pynvml

    try:
        pynvml.nvmlInit()
        try:
            yield pynvml
        finally:
            with passed_over(pynvml.NVMLError):
                pynvml.nvmlShutdown()
    except pynvml.NVMLError as error:
        raise no_driver(error) from None


def _first(nvml: Any, *readers: Callable[[], Any]) -> Any:
    """Fields fail one at a time, on MIG and on some cards."""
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
    """A card that has fallen off the bus is left out; the others keep their indexes."""
    with _library() as nvml:
        found = [_first(nvml, partial(_describe, nvml, index)) for index in range(nvml.nvmlDeviceGetCount())]
    return [gpu for gpu in found if gpu]


def driver_versions() -> tuple[str, str]:
    """The driver's version, and the newest CUDA that it runs."""
    with _library() as nvml:
        cuda = nvml.nvmlSystemGetCudaDriverVersion()
        return nvml.nvmlSystemGetDriverVersion(), f"{cuda // 1000}.{cuda % 1000 // 10}"


def compute_processes(gpus: list[Gpu]) -> dict[str, int]:
    """By UUID, one process that computes on each card that has any."""
    found = {}
    with _library() as nvml:
        for gpu in gpus:
            with passed_over(nvml.NVMLError):
                for process in nvml.nvmlDeviceGetComputeRunningProcesses(nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)):
                    found[gpu.uuid] = process.pid
    return found


def _row(nvml: Any, gpu: Gpu) -> str:
    def handle() -> Any:
        return nvml.nvmlDeviceGetHandleByUUID(gpu.uuid)

    # Version 1 counts reserved memory as used, which nvidia-smi does not.
    memory = _first(
        nvml,
        lambda: nvml.nvmlDeviceGetMemoryInfo(handle(), version=nvml.nvmlMemory_v2),
        lambda: nvml.nvmlDeviceGetMemoryInfo(handle()),
    )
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
    """One row a card, in nvidia-smi's CSV format."""
    with _library() as nvml:
        return [_row(nvml, gpu) for gpu in gpus]
