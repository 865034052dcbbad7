"""Runs a command in a container with our stdin, stdout and stderr. It needs no docker command here."""

import os
import select
import signal
import socket
import struct
import termios
import threading
import time
import tty
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from containerrun.errors import Error, Refusal
from containerrun.log import passed_over
from containerrun.machines.interactive import handling, has_terminal
from containerrun.nodes.runtimes.docker.containers import ContainerEngine
from containerrun.nodes.runtimes.docker.engine import Engine
from containerrun.nodes.runtimes.docker.request import combined

_MARK = "CONTAINERRUN_EXEC"
_BLOCK = 1 << 16
# Docker cannot signal an exec, and leaves it running when its client goes.
_HANG_UP = 'for f in $(grep -lsF "$0" /proc/[0-9]*/environ); do f=${f#/proc/}; kill -HUP "${f%/*}"; done'

# It waits for the entry point to start that command line, or for the container to end.
_ENVIRONMENT_OF = """while :; do
    for p in /proc/[0-9]*; do
        case $(tr '\\0' ' ' <"$p/cmdline") in "$0" | */"$0") exec cat "$p/environ" ;; esac
    done
    sleep 0.1
done"""


class _Signalled(BaseException):
    pass


def _leave(number: int) -> None:
    raise _Signalled(number)


class _Stream:
    """Carries a command's input and output over a connection that the engine has handed over."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self._socket = getattr(handle, "_sock", handle)
        self._socket.settimeout(None)
        # The first output may have come with the HTTP headers, so it is read through their buffer.
        response = getattr(handle, "_response", None)
        self._reader = response.raw._fp.fp if response is not None else self._socket.makefile("rb")

    def send_input(self) -> None:
        with passed_over(OSError):
            while select.select([0], [], []) and (data := os.read(0, _BLOCK)):
                self._socket.sendall(data)
        with passed_over(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_WR)  # the base class's, which leaves TLS readable

    def output(self, *, terminal: bool) -> Iterator[tuple[int, bytes]]:
        """Read the command's output, as file descriptors with what was written to each."""
        with passed_over(ConnectionError):
            while terminal and (data := self._reader.read1(_BLOCK)):
                yield 1, data
            while not terminal and len(header := self._reader.read(8)) == 8:
                stream, length = struct.unpack(">BxxxL", header)
                yield 1 if stream == 1 else 2, self._reader.read(length)


def _write(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])
        data = data[os.write(descriptor, data) :]


@contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    try:
        tty.setraw(0, termios.TCSANOW)
        yield
    finally:
        with passed_over(termios.error):
            termios.tcsetattr(0, termios.TCSANOW, before)


def _exit_code(engine: Engine, exec_id: str) -> int:
    try:
        with engine.errors("ask how the command ended"):
            while (found := engine.api.exec_inspect(exec_id))["Running"] or found["ExitCode"] is None:
                time.sleep(0.01)
        return int(found["ExitCode"])
    except Refusal as error:
        if error.status not in (404, 409) and "removed" not in error.said:
            raise
        return 128 + signal.SIGKILL  # the container ended, and took the command with it


def output_of(engine: Engine, container: str, argv: list[str]) -> bytes:
    with engine.errors("run a command in the container"):
        exec_id = engine.api.exec_create(container, argv, stderr=False)["Id"]
        stream = _Stream(engine.api.exec_start(exec_id, socket=True))
        return b"".join(data for _, data in stream.output(terminal=False))


def entrypoints_variables(engine: ContainerEngine, container: str) -> list[str]:
    """Read the environment that the entry point gave the container's command, without running it again."""
    config = engine.config(container)
    if not any(config.get("Entrypoint") or []):
        return []
    found = output_of(engine, container, ["sh", "-c", _ENVIRONMENT_OF, " ".join(config["Cmd"]) + " "])
    return [entry for entry in found.decode(errors="replace").split("\0") if entry.find("=") > 0]


def run_inside(engine: Engine, container: str, argv: list[str], variables: list[str]) -> int:
    api, terminal, mark = engine.api, has_terminal(), f"{_MARK}={os.urandom(8).hex()}"
    env = [*variables, mark, *([f"TERM={os.environ.get('TERM', 'xterm')}"] if terminal else [])]
    with engine.errors("run the command"):
        exec_id = api.exec_create(container, argv, stdin=True, tty=terminal, environment=env)["Id"]
        stream = _Stream(api.exec_start(exec_id, tty=terminal, socket=True))

    def resize(_: int = 0) -> None:
        with passed_over(Error), engine.errors("resize the terminal"):
            columns, lines = os.get_terminal_size(1)
            api.exec_resize(exec_id, height=lines, width=columns)

    try:
        with ExitStack() as stack:
            stack.enter_context(handling(_leave, signal.SIGINT, signal.SIGTERM, signal.SIGHUP))
            if terminal:
                stack.enter_context(_raw_terminal())
                resize()
                stack.enter_context(handling(resize, signal.SIGWINCH))
            threading.Thread(target=stream.send_input, daemon=True).start()
            for descriptor, data in stream.output(terminal=terminal):
                _write(descriptor, data)
    except (_Signalled, OSError) as reason:
        with passed_over(Error), engine.errors("end the command"):
            api.exec_start(api.exec_create(container, ["sh", "-c", _HANG_UP, mark])["Id"])
        return 128 + int(reason.args[0] if isinstance(reason, _Signalled) else signal.SIGPIPE)
    return _exit_code(engine, exec_id)


@contextmanager
def idle_container(engine: ContainerEngine, name: str, request: dict[str, Any]) -> Iterator[None]:
    """Start a container whose one process reads from us, so that it removes itself even if we are killed."""
    try:
        engine.create(combined(request, {"name": name, "command": ["cat", "-", name], "stdin_open": True}))
        with engine.errors("start the container"):
            lifeline = engine.api.attach_socket(name, {"stdin": 1, "stream": 1})
            engine.api.start(name)
        yield
        del lifeline
    finally:
        with passed_over(Error):
            engine.remove(name, wait=True)
