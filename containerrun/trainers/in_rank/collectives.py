"""Tells stacks.sh where a member of a torch process group is, and how far it has come with its collectives.

Such a process has threads already, so it gets one more, which sleeps until it is asked and needs no signal.
"""

from __future__ import annotations

import _thread
import os
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from .stacks import FOLDER, out_of_the_way


def _frames(frame: FrameType | None) -> list[tuple[str, int, str]]:
    frames = []
    while frame:
        frames.append((frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return frames


def _recorded(*, of_nccl: bool) -> list[tuple[int, int]]:
    """Reads each group's last enqueued and last completed collective from torch's flight recorders.

    It leaves out the entries: to list those, torch asks CUDA, which may be what hangs.
    """
    import json

    native, dumps = sys.modules["torch"]._C._distributed_c10d, []
    recorders = [("_dump_nccl_trace_json", {}), ("_dump_fr_trace_json", {"backend": "nccl2"})]
    for name, arguments in recorders if of_nccl else [("_dump_fr_trace_json", {})]:
        with suppress(AttributeError, TypeError):  # this torch has no such recorder
            dumps.append(json.loads(getattr(native, name)(False, False, **arguments)))
    groups = [group for dump in dumps for group in dump.get("pg_status", {}).values()]
    return [(int(group["last_enqueued_collective"]), int(group["last_completed_collective"])) for group in groups]


def _add_counts(report: dict[str, Any], c10d: Any) -> None:
    world = getattr(c10d, "_world", None)
    names, backends = (world.pg_names, world.pg_map) if world else (c10d._pg_names, c10d._pg_map)
    begun = report["collectives"] = {}
    for group, name in list(names.items()):
        with suppress(RuntimeError):  # some backends do not count
            begun[str(name)] = group._get_sequence_number_for_group()
    recorded = _recorded(of_nccl=True)
    report["uses_nccl"] = bool(recorded) or any("nccl" in str(backend[0]) for backend in list(backends.values()))
    # The recorder's own numbers for groups differ from rank to rank, so a group is known by how many it has begun.
    found = {name: {max(done, 0) for enqueued, done in recorded if enqueued == count} for name, count in begun.items()}
    report["completed"] = {name: counts.pop() for name, counts in found.items() if len(counts) == 1}
    recorded = recorded if report["uses_nccl"] else _recorded(of_nccl=False)
    report["pending"] = any(enqueued > done for enqueued, done in recorded)


class _Reporter:
    def __init__(self, c10d: Any, rank: int) -> None:
        import atexit
        import threading

        self._c10d, self._pid, self._main = c10d, os.getpid(), threading.get_ident()
        self._lock = _thread.allocate_lock()
        self._wakeup, writer = map(out_of_the_way, os.pipe())
        self._write("listens", f"{rank} {os.environ.get('CR_RANK', rank)} {writer} {os.fstat(writer).st_ino}")
        atexit.register(self._leave)
        _thread.start_new_thread(self._serve, ())  # unlike a Thread, it is in no list that the program could join

    def _write(self, suffix: str, text: str) -> None:
        with open(f"{FOLDER}/{self._pid}.{suffix}", "w") as file:
            file.write(text + "\n")

    def _report(self, suffix: str, frames: list[tuple[str, int, str]]) -> None:
        import json

        report: dict[str, Any] = {"frames": frames}
        with suppress(Exception):  # these are private parts of torch, and differ between its releases
            _add_counts(report, self._c10d)
        with suppress(OSError):
            self._write(suffix, json.dumps(report))

    def _serve(self) -> None:
        try:
            while os.read(self._wakeup, 64):
                with self._lock:
                    self._report("report", _frames(sys._current_frames().get(self._main)))
        except Exception:  # the program has closed our pipe
            return

    def _leave(self) -> None:
        """Records at exit where the rank failed, which after a collective's timeout is where it waited."""
        # The lock is kept: a thread that is inside torch while Python shuts down would abort the process.
        if os.getpid() != self._pid or not self._lock.acquire(timeout=2):
            return
        frames, trace = [], getattr(sys, "last_traceback", None)
        while trace:
            frames.append((trace.tb_frame.f_code.co_filename, trace.tb_lineno, trace.tb_frame.f_code.co_name))
            trace = trace.tb_next
        if frames:
            self._report("last", frames[::-1])


def _rename_recorder_size() -> None:
    """Renames the variable by which supervise.sh turns the flight recorder on, for a torch that would warn of it."""
    old = "TORCH_NCCL_TRACE_BUFFER_SIZE"
    if os.environ.get(old) == "2000" and hasattr(sys.modules["torch"]._C._distributed_c10d, "_dump_fr_trace_json"):
        os.environ.setdefault("TORCH_FR_BUFFER_SIZE", os.environ.pop(old))


def attach(c10d: Any) -> None:
    _rename_recorder_size()
    if not hasattr(c10d, "_update_default_pg"):  # an old torch, whose ranks answer the signal
        return
    update, reporting = c10d._update_default_pg, set()

    def update_and_report(group: Any) -> None:
        update(group)
        try:
            if group is not None and FOLDER and os.getpid() not in reporting:
                reporting.add(os.getpid())
                _Reporter(c10d, group.rank())
        except Exception:  # the signal still gives its stack
            return

    c10d._update_default_pg = update_and_report
