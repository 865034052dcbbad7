"""The two rules by which a silence becomes a stall: a fixed `stall_timeout`, and "auto".

Their times are seconds into the present silence, so each must `forget` when a rank prints.
"""

import re
import time
from shlex import join
from typing import NamedTuple

from containerrun.diagnosis.activity import StageActivity
from containerrun.diagnosis.hangs.stacks import ProcessState, Stacks
from containerrun.diagnosis.hangs.verdict import waiting_ranks
from containerrun.errors import Error
from containerrun.machines.base import Machine
from containerrun.record.layout import PRIVATE, RunDir

_FILE_LOOKS, _STACK_LOOKS = 10, 6  # in the span of one limit
_LEAST_SECONDS, _PATIENT_SECONDS, _TIMES_THE_LONGEST = 60, 1800, 10
# These may wait for a long time with no sign: for a file server, or for another machine's compiler.
_SLOW_WORK = r"torch/(serialization\.py|distributed/checkpoint/|_dynamo/convert_frame|utils/cpp_extension)|safetensors/"
# What is sent over a socket is in no count of /proc, so a save to a server shows only in the functions' names.
_SAVING = re.compile(r"(^|_)(save|upload)")
# An idle process with gloo's threads uses about 0.4% of a core.
_BUSY_SHARE, _TICKS_PER_SECOND = 0.03, 100
_REAL_IO_BYTES = 1 << 20


class FileWatch:
    """Tells whether a silent run still writes files. GPU use says nothing: a hung NCCL call shows 100%.

    Files are compared with an earlier look, and never with a clock: a file server's may be far off.
    """

    def __init__(self, run: RunDir, activity: StageActivity) -> None:
        self._run, self._activity = run, activity
        self._cost = 0.0
        self.forget()

    def forget(self) -> None:
        self._files: list[str | None] | None = None
        self._changed_at = self._looked_at = 0.0

    def _signature(self, machine: Machine, folders: list[str]) -> str | None:
        run = self._run
        ours = [word for name in (PRIVATE, run.events.name, "gpu_metrics*.csv") for word in ("-name", name, "-o")]
        find = ["find", "-H", str(run.path), *folders, "(", *ours[:-1], ")", "-prune", "-o", "-type", "f"]
        try:
            return machine.sh(f"{join(find)} -exec stat -c '%y %s %n' {{}} + 2>/dev/null | sort | cksum", timeout=60)
        except Error:
            return None

    def is_still_for(self, seconds: float, machines: list[Machine], folders: list[str]) -> bool:
        """Tell whether nothing has changed for so long, in the run directory or in `folders`."""
        activity, began = self._activity, time.monotonic()
        is_due = activity.still_seconds - self._changed_at >= seconds
        # However many files there are, looking takes at most a tenth of the time.
        if not is_due and activity.still_seconds - self._looked_at < max(
            seconds / _FILE_LOOKS, self._cost * _FILE_LOOKS
        ):
            return False
        files = [self._signature(machine, folders) for machine in {node.host: node for node in machines}.values()]
        activity.tick(time.monotonic())
        self._looked_at, self._cost = activity.still_seconds, time.monotonic() - began
        if files == self._files:
            return is_due
        self._files, self._changed_at = files, activity.still_seconds
        return False


class Movement(NamedTuple):
    moved: bool
    """A stack or a count has changed, or data was read or written."""
    busy: bool
    """Something is at work, though it may be getting nowhere."""


def _io_between(before: ProcessState, after: ProcessState) -> int:
    return after.io[0] - before.io[-1] if before.io and after.io else 0


def change(before: Stacks, after: Stacks, seconds: float) -> Movement:
    """Tell what happened between two looks. Not knowing counts as being busy."""
    earlier = {(rank.node, process.pid): process for rank in before.ranks for process in rank.processes}
    moved, busy = False, bool(before.silent_nodes or after.silent_nodes)
    waiting = waiting_ranks(after.ranks)
    for rank in after.ranks:
        for process in rank.processes:
            if not (was := earlier.get((rank.node, process.pid))):
                busy = True
                continue
            io = _io_between(was, process)
            # A loader's idle workers, and a logger's helper, wake up now and then.
            has_new_stack = process in (rank.main, rank.worker) and process.frames != was.frames
            moved |= has_new_stack or process.collectives != was.collectives or io >= _REAL_IO_BYTES
            ticks = process.cpu_ticks - was.cpu_ticks
            computes = ticks > _BUSY_SHARE * _TICKS_PER_SECOND * seconds or process.state == was.state == "R"
            saves = any(_SAVING.search(frame.function) for frame in process.frames)
            works = computes or saves or process.state == "D" or process.is_in(_SLOW_WORK)
            busy |= io > 0 or (works and rank.rank not in waiting)
    return Movement(moved, busy)


class AutoStall:
    """Applies `stall_timeout = "auto"`: a silence is a hang once the ranks' stacks show that nothing moves."""

    def __init__(self, activity: StageActivity) -> None:
        self._activity = activity
        self.forget()

    def forget(self) -> None:
        self._last: Stacks | None = None
        self._looked_at = self._moved_at = self._busy_at = 0.0

    def _limit(self, *, is_busy: bool) -> float:
        """Tell how long nothing may move. That is longer before the first step, and while something is busy."""
        least = _PATIENT_SECONDS if is_busy or not self._activity.has_stepped else _LEAST_SECONDS
        return max(least, _TIMES_THE_LONGEST * self._activity.longest_pause)

    def wants_a_look(self) -> bool:
        """Tell whether to take the stacks now, which is never in a pause that is no longer than an earlier one."""
        return self._activity.still_seconds - self._looked_at >= self._limit(is_busy=False) / _STACK_LOOKS

    def is_hang(self, stacks: Stacks, *, files_changed: bool = False) -> bool:
        now = self._activity.still_seconds
        moved, busy = change(self._last, stacks, now - self._looked_at) if self._last else Movement(True, False)
        moved |= files_changed
        self._last, self._looked_at = stacks, now
        self._moved_at = now if moved else self._moved_at
        self._busy_at = now if moved or busy else self._busy_at
        return now - self._busy_at > self._limit(is_busy=False) or now - self._moved_at > self._limit(is_busy=True)
