"""Defines the interface that this machine and an ssh host have in common."""

import errno
import random
import re
import socket
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator
from itertools import chain, cycle, islice
from pathlib import Path
from shlex import quote
from typing import BinaryIO, NamedTuple

from containerrun.errors import Error
from containerrun.gpu.cards import Gpu
from containerrun.gpu.claims import Seats
from containerrun.record.processes import ProcessId
from containerrun.trainers.files import File

# Below Linux's ephemeral range, where an outgoing connection could take the port before the trainer does.
_PORTS = range(20000, 29400)
_reserved_ports: deque[socket.socket] = deque(maxlen=64)
SHARING = "sharing"
"""The last of a supervisor's arguments, if its run has `runs_per_gpu`."""


class Occupants(NamedTuple):
    processes: list[tuple[str, bool | None]]
    """Each one's card, and whether it is this user's. None if it is out of sight, as it is from inside a container."""
    command_lines: list[str]
    """Those of the supervisors are among them."""


class Machine(ABC):
    host = ""
    """As ssh knows it; empty for this machine."""
    runs_per_gpu = 1
    """Above 1, `claim` takes a seat on a card, and not all of it."""

    @abstractmethod
    def sh(self, script: str, timeout: float = 30) -> str:
        """Run shell lines and return their output. Raises Error if they fail, and Unreachable."""

    @abstractmethod
    def glob(self, pattern: str) -> list[File]: ...

    @abstractmethod
    def open(self, path: str) -> BinaryIO: ...

    @abstractmethod
    def spawn(self, argv: list[str], env: dict[str, str], log: Path) -> ProcessId:
        """Start a process in a session of its own. `env` may hold secrets, and never enters a command line."""

    @abstractmethod
    def identify(self, pid: int, word: str) -> ProcessId | None:
        """Identify the process with that pid, if its command line has that word."""

    @abstractmethod
    def pids_with(self, word: str) -> list[int]:
        """List the processes whose command lines have that word, lowest pid first."""

    @abstractmethod
    def is_alive(self, process: ProcessId) -> bool: ...

    @abstractmethod
    def terminate(self, process: ProcessId) -> bool: ...

    @abstractmethod
    def sweep(self, variable: str, mark: str = "") -> None:
        """Kill the user's processes whose environment has this NAME=value, or that have this `process_mark`."""

    @abstractmethod
    def gpus(self) -> list[Gpu]: ...

    @abstractmethod
    def gpu_users(self, gpus: list[Gpu]) -> dict[str, str]:
        """Say, by UUID, who has claimed, supervises or computes on each busy card."""

    @abstractmethod
    def seats(self) -> dict[str, Seats]:
        """Find, by UUID, the cards on which this user's runs have claimed seats."""

    @abstractmethod
    def occupants(self, gpus: list[Gpu]) -> Occupants: ...

    def shared_gpus(self, gpus: list[Gpu]) -> dict[str, Seats]:
        """Find, by UUID, the cards that this user's runs share, and that nobody else has come onto."""
        seats, found = self.seats(), {}
        if not (gpus := [gpu for gpu in gpus if gpu.uuid in seats]):
            return {}
        processes, lines = self.occupants(gpus)
        supervisors = [(supervised_gpus("", line), line.split()[-1]) for line in lines if "/supervise.sh run " in line]
        for uuid in (gpu.uuid for gpu in gpus):
            runs = {cards[uuid]: last == SHARING for cards, last in supervisors if uuid in cards}
            owners = [is_own for card, is_own in processes if card == uuid]
            taken = max(seats[uuid].taken, len(runs))  # a run's seat ends with its driver
            if all(runs.values()) and False not in owners and owners.count(None) <= taken:
                found[uuid] = seats[uuid]._replace(taken=taken)
        return found

    @abstractmethod
    def claim(self, uuids: list[str], count: int, holder: str) -> list[str]: ...

    @abstractmethod
    def release(self) -> None: ...

    def hand_over(self) -> None:
        """Let go of the claims and connections after a fork: they go on in the other process."""
        self.release()

    @abstractmethod
    def sample(self, gpus: list[Gpu]) -> list[str]: ...

    @abstractmethod
    def user_ids(self) -> tuple[int, int, list[int]]:
        """Return the user's uid, gid and other groups."""

    @abstractmethod
    def unused_among(self, ports: Iterator[int]) -> Iterator[int]:
        """Yield those of the TCP ports that no socket has, in any state."""

    def has_program(self, name: str) -> bool:
        return bool(self.sh(f"command -v {quote(name)} || true").strip())

    def ipv4(self, name: str, *, for_others: bool) -> str:
        """Resolve the name to an IPv4 address on this machine."""
        if re.fullmatch(r"[\d.]+", name):
            return name
        found = self.sh(f"getent ahostsv4 -- {quote(name)} 2>/dev/null; true").split()[:1]
        # Debian gives a machine's own name the address 127.0.1.1, at which no other can reach it.
        if for_others and found == ["127.0.1.1"]:
            found = [word for word in self.sh("hostname -I 2>/dev/null; true").split() if ":" not in word]
        if not found:
            raise Error(f"master_addr: {name} has no IPv4 address here, and the trainer needs one. Give the address.")
        return found[0]

    def free_ports(self, count: int, first_choice: int | None = None) -> list[int]:
        start = random.SystemRandom().randrange(len(_PORTS)) if first_choice is None else first_choice
        ports = (_PORTS[(start + step) % len(_PORTS)] for step in range(len(_PORTS)))
        return list(islice(chain(filter(self._reserve, self.unused_among(ports)), cycle(_PORTS)), count))

    def _reserve(self, port: int) -> bool:
        """Keep our other runs off a port while this process lives: its trainer may take minutes to listen on it."""
        token = socket.socket(socket.AF_UNIX)
        try:
            token.bind(f"\0containerrun-reserved-port-{port}")
        except OSError as error:
            token.close()
            return error.errno != errno.EADDRINUSE
        _reserved_ports.append(token)
        return True


def supervised_gpus(pid: int | str, command_line: str) -> dict[str, str]:
    """Find a supervisor's cards in its arguments, which every user can read, with or without a driver."""
    found = re.search(r"([^/ ]+/[^/ ]+)/\.containerrun/supervise\.sh run .* gpus=(\S+)", command_line)
    return dict.fromkeys(found[2].split(","), f"containerrun's run in {found[1]} (pid {pid})") if found else {}
