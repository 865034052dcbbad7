"""Opens one shell on the machine that a command is forwarded to. That one login carries the whole command."""

import os
import select
import signal
import subprocess
import tempfile
import threading
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from shlex import join, quote

from containerrun.errors import Error, Unreachable
from containerrun.text import printable

_KEYS_SIGNALS = (signal.SIGINT, signal.SIGQUIT)
_SILENT_LOGIN_SECONDS = 2
_SSH_OPTIONS = (
    *("ConnectTimeout=20", "ServerAliveInterval=10", "ServerAliveCountMax=3"),
    # The user's own session may hold the forwarded ports, and their RemoteCommand would replace our shell.
    *("ClearAllForwardings=yes", "RemoteCommand=none"),
)
# Goes on in a shell that has read the user's profile. A profile that exits, or starts another shell, is passed over.
_LOGIN = """{ case $SHELL in *bash | *zsh | *ksh | */sh | */dash)
    inner='echo MARK; PATH=$PATH:$0; printf MARK >&9; exec sh <&8 >&9 8<&- 9>&-'
    case $("$SHELL" -l -c "$inner" "$PATH" </dev/null) in *MARK*) exit ;; esac
esac; printf MARK; } 8<&0 9>&1"""


class Transport(ABC):
    """A way to start a shell on another machine."""

    address: str
    """What the transport is rebuilt from, by a later command."""
    name: str
    has_login_shell = False
    """Whether the user's profile there says where their programs are."""
    leaves_nothing = False
    """Set before `close` if nothing may be kept running for the next command."""

    def open(self, *, may_ask: bool) -> None:  # noqa: B027
        """Get ready for one command. Unless it `may_ask`, it must not prompt for a password."""

    def close(self) -> None:  # noqa: B027
        """Undo `open`."""

    @abstractmethod
    def argv(self) -> list[str]:
        """Return the command that starts a plain `sh` over there, which reads our stdin."""

    def variables(self) -> dict[str, str]:
        """Return what the forwarded command needs in its environment."""
        return {}


class SshTransport(Transport):
    has_login_shell = True

    def __init__(self, host: str) -> None:
        self.address = self.name = host
        self._options: tuple[str, ...] = _SSH_OPTIONS

    def open(self, *, may_ask: bool) -> None:
        self._options = _SSH_OPTIONS if may_ask else ("BatchMode=yes", "ConnectTimeout=6", *_SSH_OPTIONS)

    def argv(self) -> list[str]:
        return ["ssh", "-T", *(word for option in self._options for word in ("-o", option)), "--", self.name, "sh"]


def _shield_from_keys() -> None:
    """Keep Ctrl-C from ending the transport. ssh must stay on our terminal to ask for a password."""
    signal.pthread_sigmask(signal.SIG_BLOCK, _KEYS_SIGNALS)
    for number in _KEYS_SIGNALS:
        signal.signal(number, signal.SIG_IGN)


class Connection:
    """A transport's shell. With `patience`, nothing is asked of the user, and that much silence ends it."""

    def __init__(self, transport: Transport, patience: float | None = None) -> None:
        self.transport, self.name = transport, transport.name
        self._patience = patience
        self._mark, self._buffer = os.urandom(8).hex(), bytearray()
        self._is_open, self._noise = False, 0

    def __enter__(self) -> "Connection":
        with ExitStack() as stack:
            self.transport.open(may_ask=not self._patience)
            stack.callback(self.transport.close)
            self._complaints = stack.enter_context(tempfile.TemporaryFile())
            self._start(self.transport.argv())
            stack.callback(self._end)
            self._log_in()
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def _start(self, argv: list[str]) -> None:
        needs_terminal = self.transport.has_login_shell and not self._patience
        try:
            self._process = subprocess.Popen(
                argv,
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._complaints,
                start_new_session=not needs_terminal,
                preexec_fn=_shield_from_keys if needs_terminal else None,
            )
        except OSError as error:
            raise Unreachable(f"cannot reach {self.name}: cannot run {argv[0]}: {error.strerror}.") from None
        assert self._process.stdin and self._process.stdout
        self._stdin, self._stdout = self._process.stdin, self._process.stdout

    def _log_in(self) -> None:
        """Wait for the shell, and drop what the user's start-up files print before it."""
        greeting = _LOGIN if self.transport.has_login_shell else "printf MARK"
        self.write(greeting.replace("MARK", self._mark).encode() + b"\n")
        shown = 0
        while not self._patience and not select.select([self._stdout], [], [], _SILENT_LOGIN_SECONDS)[0]:
            # It may be waiting for the user to touch a key or to open a link.
            said = os.pread(self._complaints.fileno(), 1 << 16, shown)
            shown += len(said)
            os.write(2, printable(said.decode(errors="replace").replace("\r", "")).encode())
        self._read_to_mark()
        self._is_open, self._noise = True, os.fstat(self._complaints.fileno()).st_size

    def _end(self) -> None:
        self._stdin.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(1 if self._is_open else 0)
        self._process.kill()
        self._process.wait()
        self._stdout.close()

    def cut(self) -> None:
        self._process.kill()

    def _lost(self, otherwise: str) -> Unreachable:
        said = os.pread(self._complaints.fileno(), 1 << 16, self._noise)
        why = " ".join(said.decode(errors="replace").split())[-600:].rstrip(".") or otherwise
        what = "lost the connection to" if self._is_open else "cannot reach"
        self._is_open = False
        return Unreachable(f"{what} {self.name}: {why}.").about(self.name)

    def _fill(self) -> None:
        if not select.select([self._stdout], [], [], self._patience)[0]:
            raise self._lost("it does not answer")
        if not (data := self._stdout.read(1 << 20)):
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(1)  # for its last words
            raise self._lost("it hung up")
        self._buffer += data

    def read(self, count: int) -> bytes:
        """Read exactly so many bytes, or raise Unreachable."""
        while len(self._buffer) < count:
            self._fill()
        data = bytes(self._buffer[:count])
        del self._buffer[:count]
        return data

    def _read_to_mark(self) -> bytes:
        start, mark = 0, self._mark.encode()
        while (end := self._buffer.find(mark, start)) < 0:
            start = max(0, len(self._buffer) - len(mark))
            self._fill()
        return self.read(end + len(mark))[:end]

    def write(self, data: bytes) -> None:
        """Write all of it. If the connection is gone, the next read says why."""
        left = memoryview(data)
        with suppress(OSError, ValueError):
            while left:
                left = left[self._stdin.write(left) :]

    def sh(self, script: str, stdin: bytes = b"") -> bytes:
        """Run a script and return its output. Raises Error with its stderr if it fails."""
        feed = f"head -c {len(stdin)}" if stdin else ":"
        run = f"{feed} | {{ (eval {quote(script)}) 2>&1 >&3 3>&-; code=$?; cat >/dev/null; exit $code; }}"
        ending = f'printf "{self._mark}%s %s{self._mark}" "$?" "$said"'
        self.write(os.fsencode(f"{{ printf {self._mark}; said=$({run}); {ending}; }} 3>&1\n"))
        self._read_to_mark()  # until then, the shell itself could swallow the input
        threading.Thread(target=self.write, args=[stdin], daemon=True).start()
        output = self._read_to_mark()
        code, _, said = self._read_to_mark().decode(errors="replace").partition(" ")
        if code != "0":
            raise Error(f"{self.name}: {said.strip() or f'a command exited with code {code}'}").about(self.name)
        return output

    def hand_to(self, argv: list[str]) -> None:
        """Put a program in the shell's place. `read` and `write` then talk to it."""
        self.write(os.fsencode(f"printf {self._mark}; exec {join(argv)}\n"))
        self._read_to_mark()
