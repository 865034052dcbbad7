"""Lends our terminal, signals and streams to a command on another machine."""

import os
import select
import signal
import termios
import threading
import time
import tty
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from containerrun.cli import keyboard
from containerrun.machines.interactive import handling
from containerrun.remote.host import RemoteHost, write_all
from containerrun.remote.messages import Message

_CHUNKS_UNDER_WAY = 16
_SIGNAL_PATIENCE_SECONDS = 5
_PASSED_ON = (signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)


@contextmanager
def _raw(descriptor: int) -> Iterator[None]:
    before = termios.tcgetattr(descriptor)
    tty.setraw(descriptor, termios.TCSANOW)
    try:
        yield
    finally:
        with suppress(termios.error):
            termios.tcsetattr(descriptor, termios.TCSADRAIN, before)


def _size() -> list[int]:
    return next((list(os.get_terminal_size(number)) for number in (1, 2, 0) if os.isatty(number)), [80, 24])


class Relay:
    """Runs one command. Only one that `reads_stdin` gets our input at all times; others while they wait for a key."""

    def __init__(self, host: RemoteHost, *, reads_stdin: bool, out: Callable[[bytes], object] | None = None) -> None:
        self._host, self._reads_stdin, self._out = host, reads_stdin, out
        self._room, self._reading = threading.Semaphore(_CHUNKS_UNDER_WAY), threading.Event()
        self._keys, self._heard_at = ExitStack(), 0.0
        self.was_signalled = False

    def _pass_input(self) -> None:
        data = b"."
        while data and self._reading.wait():
            with suppress(OSError):
                if not select.select([0], [], [], 0.1)[0] or not self._reading.is_set():
                    continue
            try:
                data = os.read(0, 1 << 16)
            except OSError:
                data = b""
            self._room.acquire()
            self._host.send("input", data)

    def _pass_signal(self, number: int) -> None:
        """Pass a signal on, and give up on a host that does not even answer that."""
        self.was_signalled, sent_at = True, time.monotonic()
        self._host.send("signal", name=signal.Signals(number).name)
        timer = threading.Timer(_SIGNAL_PATIENCE_SECONDS, lambda: self._heard_at > sent_at or self._host.cut())
        timer.daemon = True
        timer.start()

    def _on_message(self, message: Message) -> None:
        kind, fields, body = message
        self._heard_at = time.monotonic()
        if kind == "output" and fields["to"] == 1 and self._out:
            self._out(body)
        elif kind == "output":
            write_all(fields["to"], body)
        elif kind == "taken":
            self._room.release()
        elif kind == "keys" and not self._reads_stdin:
            self._keys.close()
            if fields["wanted"] and os.isatty(0) and not keyboard.in_background(0):
                self._keys.enter_context(keyboard.unechoed(0))
                self._keys.callback(self._reading.clear)
                self._reading.set()

    def run(self, words: Sequence[str], file: Path | None, *, settled: str = "") -> int:
        terminals = [number for number in range(3) if os.isatty(number) and not (number == 1 and self._out)]
        has_keyboard = 0 in terminals and not keyboard.in_background(0)
        is_raw = self._reads_stdin and has_keyboard and 1 in terminals
        if not has_keyboard or (self._reads_stdin and not is_raw):
            terminals = [number for number in terminals if number]
        is_merged = not self._out and os.path.sameopenfile(1, 2)  # as after 2>&1, where the order matters
        with (
            self._keys,
            handling(self._pass_signal, *_PASSED_ON),
            handling(lambda _: self._host.send("size", size=_size()), signal.SIGWINCH),
        ):
            if is_raw:
                self._keys.enter_context(_raw(0))
            self._host.start(words, file, terminals=terminals, size=_size(), is_raw=is_raw, is_merged=is_merged)
            if self._reads_stdin:
                self._reading.set()
            if self._reads_stdin or has_keyboard:
                threading.Thread(target=self._pass_input, daemon=True).start()
            else:
                self._host.send("input")
            return self._host.finish(self._on_message, settled=settled)
