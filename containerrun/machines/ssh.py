"""Implements `Machine` for an ssh host, with nothing of ours installed on it."""

import fnmatch
import io
import os
import re
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from shlex import join, quote
from typing import Any, BinaryIO

from containerrun.errors import Error, Unreachable
from containerrun.gpu import claims, nvml, samples
from containerrun.gpu.cards import Gpu
from containerrun.log import passed_over
from containerrun.machines.base import Machine, Occupants, supervised_gpus
from containerrun.machines.channel import Channel, dial, unreachable
from containerrun.machines.local import LocalMachine
from containerrun.record.layout import size_of
from containerrun.record.processes import ProcessId
from containerrun.trainers.files import File

POLL_PATIENCE = 4
_LEAST_FETCH_BYTES, _MOST_FETCH_BYTES = 1 << 16, 8 << 20
_FETCH_SECONDS = 0.4
_SSH_FAILED = 255


def _matches(names: list[str], parts: list[str]) -> bool:
    """Match a path as Python's glob would: a wildcard matches no name that starts with a dot."""
    if not parts or not names:
        return not names and set(parts) <= {"**"}
    visible = not names[0].startswith(".")
    if parts[0] == "**":
        return _matches(names, parts[1:]) or (visible and _matches(names[1:], parts))
    return (
        (visible or parts[0].startswith("."))
        and fnmatch.fnmatchcase(names[0], parts[0])
        and _matches(names[1:], parts[1:])
    )


class _RemoteFile(io.RawIOBase):
    def __init__(self, channel: Channel, path: str) -> None:
        self._channel, self._path, self._position = channel, quote(path), 0

    def _run(self, script: str) -> bytes:
        try:
            return self._channel.run(f"exec <{self._path} || exit; {script}")
        except Unreachable:
            raise
        except Error as error:
            raise OSError(str(error)) from None

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        start = int(self._run("wc -c")) if whence == os.SEEK_END else self._position if whence == os.SEEK_CUR else 0
        self._position = max(0, start + offset)
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = self._run(f"tail -c +{self._position + 1} 2>/dev/null | head -c {len(buffer)}")
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class SshMachine(Machine):
    """Runs each operation as shell lines on a host that is reached over ssh.

    `claim_mark` is the same for every run of an identity, so each can end the claims that an earlier one left.
    """

    def __init__(self, host: str, claim_mark: str) -> None:
        self.host, self._claim_mark = host, claim_mark
        self.channel = Channel(host, self._claim_again)
        # nvidia-smi can take seconds, and a failure elsewhere must not wait behind it to stop this node.
        self._sampling = Channel(host)
        self._fetch_bytes = _LEAST_FETCH_BYTES
        self._claimed: tuple[list[str], str] | None = None

    def sh(self, script: str, timeout: float = 30) -> str:
        return os.fsdecode(self.channel.run(script, timeout))

    def glob(self, pattern: str) -> list[File]:
        # sh knows no **, so find lists all that is below it, and the rest of the pattern is matched here.
        top, recursive, _ = (pattern + "/").partition("/**/")
        last = pattern.rpartition("/")[2].replace("**", "*")
        script = f"cr_glob {quote(top)} {quote(last)}" if recursive else f"cr_glob {quote(pattern)}"
        rows = re.findall(r"(?m)^(\d+) (\d+(?:\.\d+)?) ([0-9a-f]+) (.+)$", self.sh(script))
        files = [File(path, int(size), float(modified), mode[:-3] == "4") for size, modified, mode, path in rows]
        return [file for file in files if not recursive or _matches(file.path.split("/"), pattern.split("/"))]

    def open(self, path: str) -> BinaryIO:
        return io.BufferedReader(_RemoteFile(self.channel, path), 1 << 16)

    def spawn(self, argv: list[str], env: dict[str, str], log: Path) -> ProcessId:
        exports = "".join(f"export {name}={quote(value)}\n" for name, value in env.items())
        # A request that we gave up on may still arrive when the network is back, so only the first one counts.
        note = quote(f"{log}.pid")
        start = f"""
            if [ ! -e {note} ] && (set -C; : >{note}); then
                setsid {join(argv)} </dev/null >>{quote(str(log))} 2>&1 4>&- &
                echo $! >>{note}
            fi
            read -r pid <{note} || {{ sleep 1; read -r pid <{note}; }} || exit
            echo "$pid"; cr_identify "$pid"
        """
        pid, *found = self.sh(exports + start).split()
        host, boot, started = found or (self.host, "", "ended")
        return ProcessId(host, boot, int(pid), started)

    def identify(self, pid: int, word: str) -> ProcessId | None:
        found = self.sh(f"! grep -qsF -- {quote(word)} /proc/{pid}/cmdline || cr_identify {pid}").split()
        return ProcessId(found[0], found[1], pid, found[2]) if found else None

    def pids_with(self, word: str) -> list[int]:
        found = self.sh(f"grep -lsF -- {quote(word)} /proc/[0-9]*/cmdline; true")
        return sorted(map(int, re.findall(r"/proc/(\d+)/", found)))

    def _if_alive(self, process: ProcessId, command: str) -> bool:
        identity = quote(f"{process.boot_id} {process.start}")  # not the host's name, which may change
        script = (
            f'found=$(cr_identify {process.pid}); if [ "${{found#* }}" = {identity} ] && {command}; then echo yes; fi'
        )
        return self.sh(script, POLL_PATIENCE).endswith("yes\n")

    def is_alive(self, process: ProcessId) -> bool:
        return self._if_alive(process, "true")

    def terminate(self, process: ProcessId) -> bool:
        return self._if_alive(process, f"kill {process.pid}")

    def sweep(self, variable: str, mark: str = "") -> None:
        self.sh(join(["cr_sweep", variable, mark]))

    @staticmethod
    def _query(channel: Channel, fields: str, gpus: list[Gpu] | None = None) -> list[str]:
        chosen = f" --id={quote(','.join(gpu.uuid for gpu in gpus))}" if gpus else ""
        output = channel.run(f"timeout 25 nvidia-smi --query-gpu={fields} --format=csv,noheader{chosen}")
        return os.fsdecode(output).splitlines()

    def gpus(self) -> list[Gpu]:
        for fields in ("index,uuid,name,compute_cap", "index,uuid,name"):  # older drivers know no compute_cap
            try:
                lines = self._query(self.channel, fields)
                rows = [[*line.split(", "), ""] for line in lines if re.match(r"\d+, GPU-", line)]
                return [Gpu(int(row[0]), row[1], row[2], "".join(re.findall(r"\d", row[3]))) for row in rows]
            except Unreachable:
                raise
            except Error as error:
                problem = error
        raise nvml.no_driver(problem).about(self.host)

    def _on_gpus(self, gpus: list[Gpu]) -> list[tuple[str, str, str]]:
        output = self.sh(join(["cr_gpu_users", str(claims.FOLDER), *(gpu.uuid for gpu in gpus)]))
        return re.findall(r"(?m)^(process|supervisor|claim) (\S+) (.*)$", output)

    def seats(self) -> dict[str, claims.Seats]:
        return claims.seats_named(self.sh(join(["cr_seats", str(claims.FOLDER)])).split())

    def occupants(self, gpus: list[Gpu]) -> Occupants:
        rows, own = self._on_gpus(gpus), self.sh("stat -c %U /proc/$$").strip()
        owners = [(uuid, text.rpartition(", user ")[2][:-1]) for kind, uuid, text in rows if kind == "process"]
        processes = [(uuid, user == own if user else None) for uuid, user in owners]
        return Occupants(processes, [text for kind, _, text in rows if kind == "supervisor"])

    def gpu_users(self, gpus: list[Gpu]) -> dict[str, str]:
        users: dict[str, str] = {}
        for kind, key, text in self._on_gpus(gpus):
            users |= supervised_gpus(key, text) if kind == "supervisor" else {key: text.strip() or "another run"}
        return users

    def _claim(self, uuids: list[str], count: int, holder: str) -> list[str]:
        words = [str(claims.FOLDER), self._claim_mark, str(count), holder, str(self.runs_per_gpu), *uuids]
        taken = self.sh(join(["cr_claim", *words])).split()
        return [uuid for uuid in taken if uuid in uuids]

    def claim(self, uuids: list[str], count: int, holder: str) -> list[str]:
        self._claimed = None
        self._claimed = self._claim(uuids, count, holder), holder
        return self._claimed[0]

    def _claim_again(self) -> None:
        if self._claimed:
            self._claim(self._claimed[0], len(self._claimed[0]), self._claimed[1])

    def release(self) -> None:
        self._claimed = None
        if self.channel.is_open:
            with passed_over(Error):
                self.sweep(f"CONTAINERRUN_CLAIM={self._claim_mark}")

    def hand_over(self) -> None:
        self.channel.hand_over()

    def sample(self, gpus: list[Gpu]) -> list[str]:
        rows = self._query(self._sampling, samples.QUERY, gpus)
        return [row for row in rows if samples.parse_row(row)]

    def user_ids(self) -> tuple[int, int, list[int]]:
        uid, gid, *groups = map(int, self.sh("id -u; id -g; id -G").split())
        return uid, gid, groups

    def unused_among(self, ports: Iterator[int]) -> Iterator[int]:
        sockets = self.sh("cat /proc/net/tcp /proc/net/tcp6 2>/dev/null; true")
        used = {int(port, 16) for port in re.findall(r"(?m)^ *\d+: \w+:(\w{4}) ", sockets)}
        return (port for port in ports if port not in used)

    def address(self) -> str:
        """Find an address at which other nodes can reach the host: an ssh alias may mean nothing to them."""
        found = self.sh('set -- $SSH_CONNECTION; echo "$3"; hostname -I 2>/dev/null; uname -n').split()
        return next(address for address in found if not address.startswith("127.") and ":" not in address)

    def put(self, files: dict[Path, str], folders: list[Path]) -> None:
        lines = [join(["mkdir", "-p", *{str(path) for path in [*folders, *(file.parent for file in files)]}])]
        # Removed first, since a shell that is running the old file reads it as it goes.
        lines += [join(["rm", "-f", *map(str, files)])]
        lines += [f"printf %s {quote(text)} >{quote(str(path))}" for path, text in files.items()]
        self.sh("set -e\n" + "\n".join(lines))

    def copy_out(self, folder: Path, names: list[str]) -> None:
        """Copy parts of the folder to the same path on the node."""
        pack, pipe = ["tar", "-C", str(folder), "-cf", "-", *names], subprocess.PIPE
        # The path goes first on stdin, because the login shell may not be one whose quoting we know.
        unpack = "sh -c 'IFS= read -r folder && cd \"$folder\" && exec tar -xof -'"
        with tempfile.TemporaryFile() as complaints:
            line, ssh = dial(self.host, unpack, complaints)
            with line, ssh:
                with suppress(OSError):
                    line.sendall(os.fsencode(folder) + b"\n")
                packed = subprocess.run(pack, stdin=subprocess.DEVNULL, stdout=line.fileno(), stderr=pipe)
                with suppress(OSError):
                    line.shutdown(socket.SHUT_WR)
            complaints.seek(0)
            said = os.fsdecode(complaints.read() + packed.stderr).strip()
        if ssh.returncode == _SSH_FAILED:
            raise unreachable(self.host, os.fsencode(said))
        if ssh.returncode or packed.returncode:
            raise Error(f"cannot copy {', '.join(names)} to {self.host}: {said}").about(self.host)

    def copy_back(self, folder: Path, names: list[str]) -> None:
        # Over the open channel, where nothing that a login script prints can get into the archive.
        archive = self.channel.run(join(["tar", "-C", str(folder), "-cf", "-", *names]) + " 2>/dev/null")
        done = subprocess.run(["tar", "-C", str(folder), "-xof", "-"], input=archive, capture_output=True)
        if done.returncode:
            raise Error(f"cannot copy {', '.join(names)} from {self.host}: {os.fsdecode(done.stderr).strip()}").about(
                self.host
            )

    def fetch(self, files: list[Path]) -> bool:
        """Append to our copies what the node's have gained. Returns whether there is more.

        It takes only what the link carries in a moment, since a stop goes the same way.
        """
        sizes = map(int, self.sh(join(["cr_sizes", *map(str, files)]), POLL_PATIENCE).split())
        behind = [
            (file, have, size - have) for file, size in zip(files, sizes, strict=True) if size > (have := size_of(file))
        ]
        if not behind:
            return False
        # The shortest come first and whole, so a journal never waits behind a log.
        behind.sort(key=lambda entry: entry[2])
        mark, parts, room = os.urandom(8).hex(), [], self._fetch_bytes
        for done, (file, have, lack) in enumerate(behind):
            room -= (count := min(lack, room // (len(behind) - done)))
            parts.append(f"tail -c +{have + 1} {quote(str(file))} 2>/dev/null | head -c {count}; printf {mark}")
        is_more, began = sum(lack for _, _, lack in behind) > self._fetch_bytes - room, time.monotonic()
        chunks = self.channel.run("\n".join(parts), POLL_PATIENCE).split(mark.encode())
        if is_more:
            change = 2 if time.monotonic() - began < _FETCH_SECONDS else 0.5
            self._fetch_bytes = min(_MOST_FETCH_BYTES, max(_LEAST_FETCH_BYTES, int(self._fetch_bytes * change)))
        for (file, have, _), chunk in zip(behind, chunks, strict=False):
            # By offset, so that two readers fetching at once write the same bytes to the same place.
            with open(os.open(file, os.O_WRONLY | os.O_CREAT, 0o666), "wb") as copy:
                copy.seek(have)
                copy.write(chunk)
        return is_more


def machine_named(host: str | None) -> Machine:
    """Return that host, or with no name this machine, for questions that belong to no run."""
    return SshMachine(host, "") if host else LocalMachine()
