"""Implements `Machine` for the machine that we run on."""

import errno
import os
import shutil
import signal
import socket
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from containerrun.errors import Error
from containerrun.gpu import claims, nvml
from containerrun.gpu.cards import Gpu
from containerrun.gpu.claims import Claims, Seats
from containerrun.machines.base import Machine, Occupants, supervised_gpus
from containerrun.record.processes import ProcessId, all_pids, command_line, has_mark, read_proc
from containerrun.trainers.files import LocalFiles
from containerrun.users import user_name


def _describe(pid: int) -> str:
    try:
        # The program's name only: its arguments may hold someone's secrets.
        name = os.fsdecode(read_proc(pid, "comm")).strip()
        return f"{name} (pid {pid}, user {user_name(os.stat(f'/proc/{pid}').st_uid)})"
    except OSError:
        return f"pid {pid}"


def _is_own(pid: int) -> bool | None:
    try:
        return os.stat(f"/proc/{pid}").st_uid == os.getuid()
    except OSError:
        return None


def _is_bound(family: socket.AddressFamily, port: int) -> bool:
    try:
        with socket.socket(family) as probe:
            probe.bind(("", port))
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def supervised_here() -> dict[str, str]:
    """Map each card's UUID to the run whose supervisor on this machine names it."""
    return {uuid: user for pid in all_pids() for uuid, user in supervised_gpus(pid, command_line(pid)).items()}


class LocalMachine(LocalFiles, Machine):
    def __init__(self) -> None:
        self._claims = Claims()
        self._children: list[subprocess.Popen[bytes]] = []

    def sh(self, script: str, timeout: float = 30) -> str:
        env = os.environ | {"PATH": os.pathsep.join(filter(None, [os.environ.get("PATH"), os.defpath]))}
        try:
            done = subprocess.run(
                ["sh"],
                input=os.fsencode(script),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                timeout=timeout,
                env=env,
            )
        except subprocess.TimeoutExpired:
            raise Error(f"a command took over {timeout:g}s: {script[:80]}") from None
        if done.returncode:
            raise Error(os.fsdecode(done.stdout).strip()[-2000:] or f"a command failed: {script[:80]}")
        return os.fsdecode(done.stdout)

    def has_program(self, name: str) -> bool:
        """Look on the user's own PATH, by which the program will be started."""
        return bool(shutil.which(name))

    def spawn(self, argv: list[str], env: dict[str, str], log: Path) -> ProcessId:
        with log.open("ab") as output:
            child = subprocess.Popen(
                argv,
                env=os.environ | env,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,
            )
        self._children.append(child)
        return ProcessId.of(child.pid)

    def identify(self, pid: int, word: str) -> ProcessId | None:
        return ProcessId.of(pid) if word in command_line(pid) else None

    def pids_with(self, word: str) -> list[int]:
        return sorted(pid for pid in all_pids() if word in command_line(pid))

    def is_alive(self, process: ProcessId) -> bool:
        self._children = [child for child in self._children if child.poll() is None]
        return process.is_alive or any(child.pid == process.pid for child in self._children)

    def terminate(self, process: ProcessId) -> bool:
        return process.send(signal.SIGTERM)

    def sweep(self, variable: str, mark: str = "") -> None:
        wanted, deadline = b"\0" + variable.encode() + b"\0", time.monotonic() + 10
        while time.monotonic() < deadline:
            marked = [pid for pid in all_pids() if wanted in b"\0" + read_proc(pid, "environ") or has_mark(pid, mark)]
            if not [pid for pid in marked if pid != os.getpid() and ProcessId.of(pid).send(signal.SIGKILL)]:
                return
            time.sleep(0.005)

    def gpus(self) -> list[Gpu]:
        return nvml.list_gpus()

    def gpu_users(self, gpus: list[Gpu]) -> dict[str, str]:
        users = {uuid: _describe(pid) for uuid, pid in nvml.compute_processes(gpus).items()}
        return users | supervised_here() | self._claims.holders([gpu.uuid for gpu in gpus])

    def seats(self) -> dict[str, Seats]:
        return claims.seats()

    def occupants(self, gpus: list[Gpu]) -> Occupants:
        processes = [(uuid, _is_own(pid)) for uuid, pid in nvml.computing(gpus)]
        return Occupants(processes, list(map(command_line, all_pids())))

    def claim(self, uuids: list[str], count: int, holder: str) -> list[str]:
        return self._claims.claim(uuids, count, holder, self.runs_per_gpu)

    def release(self) -> None:
        self._claims.release()

    def sample(self, gpus: list[Gpu]) -> list[str]:
        return nvml.sample(gpus)

    def user_ids(self) -> tuple[int, int, list[int]]:
        return os.getuid(), os.getgid(), os.getgroups()

    def unused_among(self, ports: Iterator[int]) -> Iterator[int]:
        # For /proc/net/tcp the kernel walks a table that grows with the machine's memory.
        return (port for port in ports if not (_is_bound(socket.AF_INET, port) or _is_bound(socket.AF_INET6, port)))
