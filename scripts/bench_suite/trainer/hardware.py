"""What stands in for the trainer's GPU, and brings it the bench's faults. It knows of no launcher."""

import ctypes
import os
import signal
import socket
import time
from pathlib import Path

_FOLDER, _RANK = Path(os.environ["BENCH_DIR"]), os.environ["RANK"]
_KERNEL_SECONDS = 0.1
_STAMPS = os.open(_FOLDER / "stamps", os.O_WRONLY | os.O_APPEND)


def _card() -> str:
    """As CUDA chooses it. The UUID of a simulated card ends in its index."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1,2,3,4,5,6,7").split(",")
    return visible[int(os.environ["LOCAL_RANK"])][-1]


_STATE, _ORDER = Path("/etc/testbed-gpu-state", _card()), _FOLDER / f"order{_RANK}"
_WHO = f"{_RANK} {socket.gethostname()} {_STATE.name} {time.monotonic()}"
_FAULTS = {
    "exception": lambda: {}["a missing key"],
    "segfault": lambda: ctypes.string_at(0),
    "killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
    "sleep": lambda: time.sleep(86400),
}


def stamp(what: str) -> None:
    os.write(_STAMPS, f"{what} {time.monotonic()} {_WHO}\n".encode())


def compute() -> None:
    """The time that a step spends on the card. As with CUDA, a bad card fails every call."""
    if _STATE.exists() and _STATE.read_text().strip() != "ok":
        stamp("refused")
        raise RuntimeError("CUDA error: unspecified launch failure")
    if _ORDER.exists():
        fault = _ORDER.read_text()
        _ORDER.unlink()
        _FAULTS[fault]()
    time.sleep(_KERNEL_SECONDS)
