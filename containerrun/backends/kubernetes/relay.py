"""Runs in the gateway pod, where it stands in for kubectl, and passes each call to the user's own machine.

It needs only the standard library, since it is there before containerrun is. `--keep` is the pod's main process.
`--serve` lasts for one of the user's commands, and carries all of its calls over one `kubectl exec`.
"""

import fcntl
import json
import os
import signal
import socket
import struct
import sys
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from typing import IO

FOLDER = "/dev/shm/containerrun"
PROGRAM = f"{FOLDER}/kubectl"
SOCKET_VARIABLE = "CONTAINERRUN_RELAY"
IDLE_SECONDS = 300
# The kinds of frame. The first three are the call's streams, and an empty STDIN is its end.
STDIN, STDOUT, STDERR, START, RESIZE, EXIT, HANG_UP, HELLO, GOODBYE = range(9)
_HEADER = struct.Struct("!IBI")
_IN_USE, _UNWANTED = f"{FOLDER}/in-use", f"{FOLDER}/unwanted"


class Frames:
    """Sends and receives messages, each with the number of its call and its kind, over a pair of streams."""

    def __init__(self, source: IO[bytes], sink: IO[bytes]) -> None:
        self._source, self._sink, self._lock = source, sink, threading.Lock()

    def send(self, call: int, kind: int, data: bytes = b"") -> None:
        with self._lock, suppress(OSError, ValueError):  # the reader sees that the other end is gone
            self._sink.write(_HEADER.pack(call, kind, len(data)) + data)
            self._sink.flush()

    def __iter__(self) -> Iterator[tuple[int, int, bytes]]:
        with suppress(OSError, ValueError):
            while len(header := self._source.read(_HEADER.size)) == _HEADER.size:
                call, kind, size = _HEADER.unpack(header)
                if len(data := self._source.read(size)) < size:
                    return
                yield call, kind, data

    def copy_from(self, descriptor: int, call: int, kind: int) -> None:
        with suppress(OSError):  # which is how a terminal ends
            while data := os.read(descriptor, 1 << 16):
                self.send(call, kind, data)


def in_background(work: Callable[..., object], *arguments: object) -> threading.Thread:
    thread = threading.Thread(target=work, args=arguments, daemon=True)
    thread.start()
    return thread


def _over(connection: socket.socket) -> Frames:
    return Frames(connection.makefile("rb"), connection.makefile("wb"))


def _keep() -> int:
    """Stay until no command has used the pod for a while."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # as the first process, it inherits the orphans
    in_use = os.open(_IN_USE, os.O_CREAT | os.O_RDWR)
    while True:
        fcntl.flock(in_use, fcntl.LOCK_EX)
        if time.time() - os.fstat(in_use).st_mtime > IDLE_SECONDS:
            return 0
        fcntl.flock(in_use, fcntl.LOCK_UN)
        time.sleep(5)


def _serve() -> int:
    user, in_use = Frames(sys.stdin.buffer, sys.stdout.buffer), os.open(_IN_USE, os.O_CREAT | os.O_RDWR)
    fcntl.flock(in_use, fcntl.LOCK_SH)
    path, problem, callers = f"{FOLDER}/{os.urandom(8).hex()}", "", dict[int, Frames]()
    try:
        os.makedirs(os.environ["HOME"], exist_ok=True)
    except OSError as error:
        problem = f"user {os.getuid()} cannot make {error.filename}: {error.strerror}"
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    listener.listen()

    def pass_on(call: int, connection: socket.socket) -> None:
        with connection:
            callers[call] = _over(connection)
            for _, kind, data in callers[call]:
                user.send(call, kind, data)
            del callers[call]
        user.send(call, HANG_UP)

    def accept() -> None:
        for call in count(1):
            in_background(pass_on, call, listener.accept()[0])

    in_background(accept)
    user.send(0, HELLO, json.dumps([os.environ["POD"], path, problem]).encode())
    for call, kind, data in user:
        if kind == GOODBYE:
            if data:
                os.close(os.open(_UNWANTED, os.O_CREAT | os.O_WRONLY))
            os.utime(in_use)
            fcntl.flock(in_use, fcntl.LOCK_UN)
            is_last = False
            with suppress(BlockingIOError):  # with this lock held, no other command starts while the pod is deleted
                fcntl.flock(in_use, fcntl.LOCK_EX | fcntl.LOCK_NB)
                is_last = True
            user.send(0, GOODBYE, b"delete" * (is_last and os.path.exists(_UNWANTED)))
        elif caller := callers.get(call):
            caller.send(call, kind, data)
    os.utime(in_use)
    os.unlink(path)
    return 0


def _call(words: list[str]) -> int:
    connection = socket.socket(socket.AF_UNIX)
    with suppress(OSError, KeyError):
        connection.connect(os.environ[SOCKET_VARIABLE])
    relay = _over(connection)

    def send_input() -> None:
        relay.copy_from(0, 0, STDIN)
        relay.send(0, STDIN)

    def window() -> bytes:
        return fcntl.ioctl(0, termios.TIOCGWINSZ, bytes(8))

    modes = termios.tcgetattr(0) if "--tty" in words[: [*words, "--"].index("--")] else None
    relay.send(0, START, json.dumps([words, window().hex() if modes else ""]).encode())
    try:
        if modes:
            tty.setraw(0, termios.TCSANOW)
            signal.signal(signal.SIGWINCH, lambda *_: in_background(relay.send, 0, RESIZE, window()))
        in_background(send_input)
        for _, kind, data in relay:
            if kind == EXIT:
                return int(data)
            stream = sys.stdout.buffer if kind == STDOUT else sys.stderr.buffer
            stream.write(data)
            stream.flush()
    finally:
        if modes:
            termios.tcsetattr(0, termios.TCSANOW, modes)
    print("the machine that has kubectl is no longer connected", file=sys.stderr, flush=True)
    return 1


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    own = {"--keep": _keep, "--serve": _serve}.get(sys.argv[1])
    try:
        os._exit(own() if own else _call(sys.argv[1:]))  # a thread may still be reading
    except BrokenPipeError:
        os._exit(1)
