"""DEMO_STEP_MS, DEMO_FAULT and DEMO_FAULT_ONCE, as in the demo trainer."""

import os
import resource
import signal
import sys
import time
from pathlib import Path


def pace(started: float) -> None:
    time.sleep(max(0, started + float(os.environ.get("DEMO_STEP_MS") or 0) / 1000 - time.monotonic()))


def fault(rank: int, step: int) -> bool:
    """Fire DEMO_FAULT if it names this rank and step (0 is start-up). Return whether the loss should become nan."""
    if not (spec := os.environ.get("DEMO_FAULT")):
        return False
    at_rank, at_step, what = spec.split(":")
    if what not in ("segv", "exit7", "hang", "nan"):
        sys.exit(f"DEMO_FAULT is {spec!r}, not RANK:STEP:WHAT with segv, exit7, hang or nan for WHAT")
    if (rank, step) != (int(at_rank), int(at_step)):
        return False
    if once := os.environ.get("DEMO_FAULT_ONCE"):
        try:
            Path(once).touch(exist_ok=False)
        except OSError:
            return False

    print(f"rank {rank}: DEMO_FAULT {what} at step {step}")
    if what == "segv":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)
    if what == "exit7":
        # A normal exit closes the sockets long before the process ends, and the peers could be first to die.
        sys.stdout.flush()
        os._exit(7)
    while what == "hang":
        signal.pause()
    return True
