"""Keeps one shell open on another machine, over the user's own ssh set-up."""

import os
import random
import re
import select
import signal
import socket
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, NamedTuple, TypeVar

from containerrun.errors import Error, Unreachable
from containerrun.log import passed_over
from containerrun.record.processes import ProcessId

_FUNCTIONS = Path(__file__).with_name("node.sh").read_bytes()
_CONNECT_SECONDS = 8
# Nothing here touches host-key checking: with BatchMode, an unknown key is an error and not a question.
_OPTIONS = (
    "BatchMode=yes",
    f"ConnectTimeout={_CONNECT_SECONDS}",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=6",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
    # An open master connection is used. Ours never becomes one: killing it would end the user's sessions too.
    "ControlMaster=no",
)
_started: list[tuple[str, ProcessId]] = []
# sshd turns clients away once ten are shaking hands, and a jump host sees those of every host behind it.
_handshakes = threading.BoundedSemaphore(6)
_HANDSHAKE_TRIES = 6
_TURN_SECONDS = 5
T = TypeVar("T")


class _TurnedAway(Unreachable):
    """An sshd hung up before its greeting, as a busy one does."""


class NoNetwork(Unreachable):
    """ssh found no way out of this machine's network, or no name server. That says nothing of the host."""


def unreachable(host: str, complaints: bytes) -> Unreachable:
    why = " ".join(os.fsdecode(complaints).split()).rstrip(".") or "no answer"
    # ssh says the same of a host that its jump host cannot reach, after "open failed".
    is_busy = re.search("(kex|ssh)_exchange_identification", why) and "open failed" not in why
    is_ours = re.search("Network is unreachable|Temporary failure in name resolution", why)
    kind = NoNetwork if is_ours else _TurnedAway if is_busy else Unreachable
    return kind(f"cannot reach {host}: {why}. `ssh {host} true` must work with no prompt.").about(host)


def _in_turn(connect: Callable[[], T]) -> T:
    """Connect with few others at a time. Hosts that are down keep their turns long, so the wait for one is bounded."""
    tries = 0
    while True:
        has_turn = _handshakes.acquire(timeout=_TURN_SECONDS * random.uniform(1, 2))
        try:
            return connect()
        except _TurnedAway:
            if (tries := tries + 1) == _HANDSHAKE_TRIES:
                raise
        finally:
            if has_turn:
                _handshakes.release()
        time.sleep(random.uniform(0.1, 0.5) * tries)


def ssh_argv(host: str, command: str) -> list[str]:
    return ["ssh", "-T", *(word for option in _OPTIONS for word in ("-o", option)), "--", host, command]


def start_ssh(host: str, command: str, stdin: int, stdout: int, stderr: int) -> "subprocess.Popen[bytes]":
    # BatchMode does not reach a jump host's ssh. With no terminal and no askpass, that cannot prompt either.
    argv, env = ssh_argv(host, command), os.environ | {"SSH_ASKPASS_REQUIRE": "never"}
    try:
        ssh = subprocess.Popen(argv, stdin=stdin, stdout=stdout, stderr=stderr, env=env, start_new_session=True)
    except FileNotFoundError:
        raise Unreachable("hosts: there is no ssh command here. Install the OpenSSH client.") from None
    _started.append((host, ProcessId.of(ssh.pid)))
    return ssh


class Dialled(NamedTuple):
    socket: socket.socket
    """The command's stdin and stdout."""
    ssh: "subprocess.Popen[bytes]"


def dial(host: str, command: str, complaints: IO[bytes] | None = None) -> Dialled:
    """Start a command on the host, and drop whatever its login scripts print. Its stderr goes to `complaints`."""
    mark = os.urandom(8).hex()

    def connect() -> Dialled:
        ours, theirs = socket.socketpair()
        with theirs, tempfile.TemporaryFile() as own_file:
            said = complaints or own_file
            said.truncate(said.seek(0))
            ssh = start_ssh(host, f"echo {mark} && exec {command}", theirs.fileno(), theirs.fileno(), said.fileno())
            theirs.close()
            ours.settimeout(_CONNECT_SECONDS + 7)
            heard = b""
            with passed_over(OSError):
                while byte := ours.recv(1):  # what follows the mark is the caller's
                    if (heard := heard[-len(mark) :] + byte) == f"{mark}\n".encode():
                        ours.settimeout(None)
                        return Dialled(ours, ssh)
            ours.close()
            with passed_over(subprocess.TimeoutExpired):
                ssh.wait(1)  # for its last words
            ssh.kill()
            ssh.wait()
            said.seek(0)
            raise unreachable(host, said.read()[-600:])

    return _in_turn(connect)


def hang_up_on(host: str) -> None:
    """End this process's connections to a host that is silent, which would linger until they timed out."""
    for known, process in _started:
        if known == host:
            process.send(signal.SIGKILL)


class Channel:
    """Sends scripts on stdin, where secrets are safe, and connects again when the connection has dropped."""

    def __init__(self, host: str, on_reconnect: Callable[[], None] = lambda: None) -> None:
        self._host, self._on_reconnect = host, on_reconnect
        self._lock = threading.RLock()
        self._ssh: subprocess.Popen[bytes] | None = None
        self._complaints = b""

    def _connect(self) -> None:
        self._ssh = start_ssh(self._host, "sh", subprocess.PIPE, subprocess.PIPE, subprocess.PIPE)
        self._process = ProcessId.of(self._ssh.pid)
        assert self._ssh.stdin
        os.set_blocking(self._ssh.stdin.fileno(), False)
        self._complaints = b""
        # Whatever the login scripts print comes before the first answer, and is dropped with it.
        self._exchange(_FUNCTIONS, _CONNECT_SECONDS + 7)

    def _exchange(self, request: bytes, patience: float) -> tuple[int, bytes]:
        assert self._ssh and self._ssh.stdin and self._ssh.stdout and self._ssh.stderr
        into, out, err = (pipe.fileno() for pipe in (self._ssh.stdin, self._ssh.stdout, self._ssh.stderr))
        mark = os.urandom(8).hex().encode()
        unsent = memoryview(request + b"\nprintf '\\n%%s %%s\\n' %s $?\n" % mark)
        answer, open_outputs, deadline = bytearray(), [out, err], time.monotonic() + patience
        while open_outputs and (left := deadline - time.monotonic()) > 0:
            readable, writable, _ = select.select(open_outputs, [into] if unsent else [], [], left)
            try:
                unsent = unsent[os.write(into, unsent) :] if writable else unsent
            except BrokenPipeError:
                unsent = unsent[:0]
            for descriptor in readable:
                if not (data := os.read(descriptor, 1 << 20)):
                    open_outputs.remove(descriptor)
                elif descriptor == err:
                    self._complaints = (self._complaints + data).strip()[-600:] + b" "
                else:
                    answer += data
            if writable or out in readable:
                deadline = time.monotonic() + patience
            if end := re.search(rb"\n%s (\d+)\n\Z" % mark, answer[-40:]):
                return int(end[1]), bytes(answer[: -len(end[0])])
        self.close()
        raise unreachable(self._host, self._complaints)

    def run(self, script: str, patience: float = 30) -> bytes:
        """Run the script and return its output. `patience` is how long it may go without any."""
        with self._lock:
            if not self._ssh:
                _in_turn(self._connect)
                self._on_reconnect()
            code, output = self._exchange(b"(\n%s\n) </dev/null 2>&1" % os.fsencode(script), patience)
        if code:
            raise Error(f"on {self._host}: {os.fsdecode(output).strip()[-2000:] or 'a command failed'}").about(
                self._host
            )
        return output

    @property
    def is_open(self) -> bool:
        return self._ssh is not None

    def close(self) -> None:
        ssh, self._ssh = self._ssh, None
        if ssh:
            # After a fork it is no longer our child, so Popen would take it for ended and not kill it.
            self._process.send(signal.SIGKILL)
            with passed_over(OSError), ssh:
                pass

    def hand_over(self) -> None:
        """Let go without hanging up: a forked process goes on with the connection."""
        ssh, self._ssh = self._ssh, None
        for pipe in (ssh.stdin, ssh.stdout, ssh.stderr) if ssh else ():
            assert pipe
            pipe.close()
