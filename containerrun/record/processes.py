"""Naming a process so that a reused pid, or another machine's, is never taken for it."""

import os
from collections.abc import Iterator
from functools import cache

from msgspec import Struct

from containerrun.log import passed_over


@cache
def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def this_host() -> str:
    return os.uname().nodename


def start_time(stat: str) -> str | None:
    """From the text of /proc/PID/stat; None for a process that has ended."""
    fields = stat.rpartition(")")[2].split()
    # The state is the first thread's, which may end before the others: it does when Apptainer calls exec.
    return fields[19] if len(fields) > 19 and (fields[0] not in "ZX" or int(fields[17]) > 1) else None


def read_proc(pid: int | str, name: str) -> bytes:
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except OSError:
        return b""


def command_line(pid: int) -> str:
    return os.fsdecode(read_proc(pid, "cmdline").replace(b"\0", b" "))


def all_pids() -> Iterator[int]:
    return (int(name) for name in os.listdir("/proc") if name.isdigit())


class ProcessId(Struct, frozen=True):
    host: str
    boot_id: str
    pid: int
    start: str

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        return cls(this_host(), _boot_id(), pid, start_time(read_proc(pid, "stat").decode("latin-1")) or "ended")

    @property
    def is_local(self) -> bool:
        return self.host == this_host()

    @property
    def is_alive(self) -> bool:
        """False also for a process on another host."""
        return self.start != "ended" and self == ProcessId.of(self.pid)

    def send(self, signal: int) -> bool:
        with passed_over(OSError):
            if self.is_alive:
                os.kill(self.pid, signal)
                return True
        return False
