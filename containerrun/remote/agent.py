"""Runs on the host, and serves one forwarding command over stdin and stdout: it stores code, and runs our commands.

When its stdin ends, a command that is running is hung up on, as when a terminal is closed.
"""

import fcntl
import json
import os
import select
import signal
import struct
import subprocess
import sys
import tempfile
import termios
import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from containerrun.errors import Error
from containerrun.remote.messages import NOTES, Message, framed, read_message
from containerrun.remote.mirror import Mirror

_POLL_SECONDS = 0.1


def _read(count: int) -> bytes:
    if len(data := sys.stdin.buffer.read(count)) < count:
        raise EOFError
    return data


class Agent:
    def __init__(self) -> None:
        self._requests: SimpleQueue[Message] = SimpleQueue()
        self._typed: SimpleQueue[bytes] = SimpleQueue()
        self._sending, self._starting = threading.Lock(), threading.Lock()
        self._child: subprocess.Popen[bytes] | None = None
        self._terminal = -1

    def _send(self, kind: str, body: bytes = b"", **fields: Any) -> None:
        with self._sending, suppress(OSError):
            sys.stdout.buffer.write(framed(kind, body, **fields))
            sys.stdout.buffer.flush()

    def _signal(self, number: int) -> None:
        """Signal the command's whole group, as a terminal would. SIGTERM is for the command alone."""
        with self._starting, suppress(ProcessLookupError):
            if self._child and self._child.returncode is None:
                (os.kill if number == signal.SIGTERM else os.killpg)(self._child.pid, number)

    def _resize(self, size: list[int]) -> None:
        with suppress(OSError, ValueError):
            fcntl.ioctl(self._terminal, termios.TIOCSWINSZ, struct.pack("HHHH", size[1], size[0], 0, 0))

    def _listen(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                kind, fields, body = message = read_message(_read)
                if kind == "signal":
                    self._signal(signal.Signals[fields["name"]])
                    threading.Thread(target=self._send, args=["heard"], daemon=True).start()
                elif kind == "size":
                    self._resize(fields["size"])
                elif kind == "input":
                    self._typed.put(body)
                else:
                    if kind == "run":
                        self._typed = SimpleQueue()
                        self._starting.acquire()  # a signal that follows waits for the command
                    self._requests.put(message)
        self._signal(signal.SIGHUP)
        os._exit(0)

    def _feed(self, typed: "SimpleQueue[bytes]", descriptor: int) -> None:
        with suppress(OSError), open(descriptor, "wb") as stream:
            while data := typed.get():
                stream.write(data)
                stream.flush()
                self._send("taken")

    def _start(self, fields: dict[str, Any], notes: str) -> tuple[subprocess.Popen[bytes], dict[int, int]]:
        """Start the command. Also returns, for each of its outputs, the sender's descriptor that it goes to."""
        on_terminal, streams, outputs, end = fields["terminals"], list[int](), {}, -1
        if on_terminal:
            self._terminal, end = os.openpty()
            self._resize(fields["size"])
            outputs[self._terminal] = min({1, 2} & set(on_terminal), default=2)
            if not fields["is_raw"]:  # the sender's own terminal then turns a newline into two bytes
                modes = termios.tcgetattr(end)
                modes[1] &= ~termios.OPOST
                termios.tcsetattr(end, termios.TCSANOW, modes)
        for number in range(3):
            if number in on_terminal or (number == 2 and fields.get("is_merged")):
                ours, theirs = -1, os.dup(end if number in on_terminal else streams[1])
            else:
                ours, theirs = os.pipe() if number else reversed(os.pipe())
            streams.append(theirs)
            if number == 0:
                typed_into = os.dup(self._terminal) if ours < 0 else ours
                threading.Thread(target=self._feed, args=[self._typed, typed_into], daemon=True).start()
            elif ours >= 0:
                outputs[ours] = number

        def as_from_a_shell() -> None:
            signal.pthread_sigmask(signal.SIG_SETMASK, [])
            for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
                signal.signal(number, signal.SIG_DFL)
            if on_terminal:
                fcntl.ioctl(on_terminal[0], termios.TIOCSCTTY, 0)

        folder = next(path for path in (*fields["folders"], os.path.expanduser("~"), "/") if os.path.isdir(path))
        env = os.environ | fields["variables"] | {"PWD": folder, NOTES: notes}
        stdin, stdout, stderr = streams
        options: dict[str, Any] = {"start_new_session": True, "preexec_fn": as_from_a_shell, "cwd": folder, "env": env}
        child = subprocess.Popen(fields["argv"], stdin=stdin, stdout=stdout, stderr=stderr, **options)
        for descriptor in {*streams, end} - {-1}:
            os.close(descriptor)
        return child, outputs

    def _wants_keys(self) -> bool:
        with suppress(termios.error, ValueError):
            return not termios.tcgetattr(self._terminal)[3] & termios.ICANON
        return False

    def _relay(self, child: subprocess.Popen[bytes], outputs: dict[int, int]) -> None:
        open_ones, wanted_keys = set(outputs), False
        while open_ones:
            has_ended = child.poll() is not None
            ready = select.select(open_ones, [], [], 0 if has_ended else _POLL_SECONDS)[0]
            if has_ended and not ready:
                break  # what it has left running may keep them open
            if self._wants_keys() != wanted_keys:
                self._send("keys", wanted=(wanted_keys := not wanted_keys))
            for descriptor in sorted(ready, key=outputs.__getitem__):
                data = b""
                with suppress(OSError):  # which is how a terminal ends
                    data = os.read(descriptor, 1 << 20)
                if data:
                    self._send("output", data, to=outputs[descriptor])
                else:
                    open_ones.remove(descriptor)

    def _run(self, fields: dict[str, Any]) -> dict[str, Any]:
        # It has no name, so nothing is left behind if we are killed.
        with tempfile.TemporaryFile("w+") as notes:
            json.dump(fields["files"], notes)
            notes.flush()
            try:
                child, outputs = self._start(fields, f"/proc/{os.getpid()}/fd/{notes.fileno()}")
                self._child = child
            finally:
                self._starting.release()
            self._relay(child, outputs)
            code, self._terminal = child.wait(), -1
            self._typed.put(b"")
            for descriptor in outputs:
                os.close(descriptor)
            notes.seek(0)
            return {"code": code if code >= 0 else 128 - code, "notes": notes.read()}

    def serve(self) -> None:
        top = os.path.expanduser("~/.local/share/containerrun/sent")
        threading.Thread(target=self._listen, daemon=True).start()
        self._send("done", top=os.path.realpath(top), time=time.time())
        while True:
            kind, fields, body = self._requests.get()
            try:
                answer: dict[str, Any] = {}
                if kind == "prepare":
                    os.makedirs(top, 0o700, exist_ok=True)
                    answer = (mirror := Mirror(**fields)).prepare()
                elif kind == "store":
                    mirror.store(fields["files"], body)
                elif kind == "commit":
                    mirror.store_commit(**fields, pack=body)
                elif kind == "finish":
                    os.environ.update(fields["variables"])
                    answer = mirror.finish(fields)
                else:
                    answer = self._run(fields)
                self._send("done", **answer)
            except OSError as error:
                self._send("failed", why=f"{error.filename2 or error.filename or kind}: {error.strerror}.")
            except Error as error:
                self._send("failed", why=str(error))


if __name__ == "__main__":
    Agent().serve()
