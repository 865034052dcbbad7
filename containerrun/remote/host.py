"""Talks to the agent on another machine: sends it code, and has it run our commands."""

import json
import sys
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from queue import SimpleQueue
from typing import Any

from containerrun.backends.transports import transport_for
from containerrun.errors import Error
from containerrun.machines.transport import Connection
from containerrun.plan.model import digest
from containerrun.remote import known
from containerrun.remote.install import ensure_installed
from containerrun.remote.messages import HERE, Message, framed, read_message


def write_all(descriptor: int, data: bytes) -> None:
    stream = (sys.stdout if descriptor == 1 else sys.stderr).buffer
    stream.write(data)
    stream.flush()


class RemoteHost:
    def __init__(self, connection: Connection, python: list[str]) -> None:
        self.name, self.transport, self.cut = connection.name, connection.transport, connection.cut
        self._connection, self._python = connection, python
        self.variables = connection.transport.variables()
        """What its commands get in their environment."""
        self._outgoing: SimpleQueue[bytes] = SimpleQueue()
        connection.hand_to([*python, "containerrun.remote.agent"])
        threading.Thread(target=self._write, daemon=True).start()
        greeting = self.answer()
        self._top, self.connected_at = str(greeting["top"]), float(greeting["time"])
        """By the host's clock."""

    def _write(self) -> None:
        while data := self._outgoing.get():
            self._connection.write(data)

    def close(self) -> None:
        self._outgoing.put(b"")

    def send(self, kind: str, body: bytes = b"", **fields: Any) -> None:
        """Queue a message. Any thread may, and so may a signal handler."""
        self._outgoing.put(framed(kind, body, **fields))

    def answer(self, meanwhile: Callable[[Message], None] = lambda _: None) -> dict[str, Any]:
        """Wait for the answer to the earliest request that has had none."""
        while (message := read_message(self._connection.read)).kind != "done":
            if message.kind == "failed":
                raise Error(f"{self.name}: {message.fields['why']}").about(self.name)
            meanwhile(message)
        return message.fields

    def root(self, file: Path | None) -> str:
        """Return the folder there under which this project's files have the paths that they have here."""
        return f"{self._top}/{digest(str(file or ''))}"

    def file_there(self, file: Path | None) -> str:
        return f"{self.root(file)}{file}" if file else ""

    def _known(self, file: str, file_there: str, runs: list[known.KnownRun]) -> known.KnownHost:
        return known.KnownHost(self.name, self.transport.address, file, file_there, runs)

    def note_start(self, file: Path | None, label: str) -> None:
        """Note a run before it is started, as the connection may not last until the host can tell of it."""
        run = known.KnownRun(label, "", time.time(), True, "")
        known.add(self._known(str(file or ""), self.file_there(file), [run]))

    def start(self, words: Sequence[str], file: Path | None, **terminal: Any) -> None:
        """Start `containerrun WORDS` there, in the counterpart of our working directory."""
        folders = [self.root(file) + str(folder) for folder in (Path.cwd(), *Path.cwd().parents)]
        config = ["-c", self.file_there(file)] if file else []
        others = [] if file else [host for host in known.hosts(None) if host.name == self.name]
        self._files = {host.file_there: host.file for host in others} | {self.file_there(file): str(file or "")}
        argv = [*self._python, "containerrun", "--on", HERE, *config, *words]
        terminal = {"terminals": [], **terminal}
        self.send("run", argv=argv, folders=folders, variables=self.variables, files=list(self._files), **terminal)

    def finish(self, meanwhile: Callable[[Message], None], *, settled: str = "") -> int:
        """Wait for the command's exit code, and remember the runs that it tells of."""
        answer = self.answer(meanwhile)
        with suppress(ValueError, AttributeError):  # it was killed before it could
            for there, runs in json.loads(answer["notes"]).items():
                found = [known.KnownRun(*run) for run in runs]
                known.update(self._known(self._files[there], there, found), settled=settled)
        return int(answer["code"])

    def call(
        self, words: Sequence[str], file: Path | None, stdin: bytes = b"", *, out: Callable[[bytes], object]
    ) -> int:
        """Run `containerrun WORDS` there. Its stdout goes to `out`, and its stderr to ours."""

        def pass_on(message: Message) -> None:
            if message.kind == "output" and message.fields["to"] == 1:
                out(message.body)
            elif message.kind == "output":
                write_all(2, message.body)

        self.start(words, file)
        for data in [stdin, b""] if stdin else [b""]:
            self.send("input", data)
        return self.finish(pass_on)


@contextmanager
def connect(
    address: str, say: Callable[[str], None], *, extras: tuple[str, ...] = (), patience: float | None = None
) -> Iterator[RemoteHost]:
    """Log in once, install this release if the host lacks it, and start its agent."""
    with Connection(transport_for(address), patience) as connection:
        host = RemoteHost(connection, ensure_installed(connection, say, extras=extras))
        try:
            yield host
        finally:
            host.close()
