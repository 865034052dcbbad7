"""Identifies a process so that a reused pid, or another machine's, is never taken for it."""

import hashlib
import os
import re
from collections.abc import Iterator
from functools import cache

from msgspec import Struct

from containerrun.log import passed_over


@cache
def _boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


@cache
def _pid_namespace() -> int:
    try:
        return os.stat("/proc/self/ns/pid").st_ino
    except OSError:
        return 0


@cache
def this_host() -> str:
    """Return the machine's name as it was when first asked: DHCP or cloud-init may change it under a run."""
    return os.uname().nodename


def start_time(stat: str) -> str | None:
    """Read the start time in the text of /proc/PID/stat. It is None for a process that has ended."""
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


def process_mark(run_uid: str, task: str = "") -> str:
    """Return the number that marks a task's processes, or the digits with which those of all its run's tasks begin.

    It is set as their limit on file locks, which Linux passes on to every child and has long ceased to enforce. Unlike
    a variable, it outlasts `env -i` and a process that writes its title over its environment.
    """

    def digits(text: str, count: int) -> str:
        return f"{int(hashlib.sha256(os.fsencode(text)).hexdigest(), 16) % 10**count:0{count}}"

    return "1" + digits(run_uid, 11) + (digits(task, 7) if task else "")


def has_mark(pid: int, mark: str) -> bool:
    return bool(mark) and bool(re.search(f"Max file locks +{mark}".encode(), read_proc(pid, "limits")))


class ProcessId(Struct, frozen=True, omit_defaults=True):
    host: str
    boot_id: str
    pid: int
    start: str
    namespace: int = 0
    """Of its pid, where known. With the boot id it names the machine, whatever that is called now."""

    @classmethod
    def of(cls, pid: int) -> "ProcessId":
        start = start_time(read_proc(pid, "stat").decode("latin-1")) or "ended"
        return cls(this_host(), _boot_id(), pid, start, _pid_namespace())

    @property
    def is_local(self) -> bool:
        if self.host == this_host():
            return True
        return (self.boot_id, self.namespace) == (_boot_id(), _pid_namespace()) if self.namespace else self.is_alive

    @property
    def is_alive(self) -> bool:
        """Tell whether the process runs on this machine. For one on another host, it is false."""
        now = ProcessId.of(self.pid)
        is_same = (self.boot_id, self.start) == (now.boot_id, now.start) and self.namespace in (0, now.namespace)
        return is_same and self.start != "ended"

    def cpu_turns(self) -> list[bytes]:
        """Read how often each of its threads has been given the CPU."""
        try:
            threads = sorted(os.listdir(f"/proc/{self.pid}/task"))
        except OSError:
            return []
        return [read_proc(self.pid, f"task/{thread}/status").partition(b"voluntary_ctxt")[2] for thread in threads]

    def send(self, signal: int) -> bool:
        with passed_over(OSError):
            if self.is_alive:
                os.kill(self.pid, signal)
                return True
        return False
