"""Running commands as one user on one machine: this one, or a host of the test bed."""

import json
import os
import pwd
import shlex
import signal
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from support.paths import SYSTEM_PATH
from support.waiting import PATIENCE_S, wait_until

Word = str | int | Path


@dataclass(frozen=True, repr=False)
class Result:
    argv: list[str]
    code: int
    raw: bytes  # stdout as written
    stderr: str

    @property
    def stdout(self) -> str:
        return self.raw.decode(errors="replace")

    def json(self) -> Any:
        return json.loads(self.expect(0).stdout)

    def expect(self, code: int) -> "Result":
        __tracebackhide__ = True
        if self.code != code:
            raise AssertionError(f"expected exit code {code}\n{self!r}")
        return self

    def __repr__(self) -> str:
        return f"$ {shlex.join(self.argv)}\nexit code {self.code}\n-- stdout\n{self.stdout}-- stderr\n{self.stderr}"


class Running:
    """A command in the background. Its output goes to files, so a daemon that it leaves blocks nobody."""

    def __init__(self, host: "Host", argv: list[str], cwd: Path, env: dict[str, str], stdin: str) -> None:
        self.argv = argv
        self._host = host
        self._files = [tempfile.TemporaryFile("a+b") for _ in range(3)]  # noqa: SIM115
        given, out, err = self._files
        given.write(stdin.encode())
        given.seek(0)
        self._process = subprocess.Popen(
            host.wrap(argv, cwd), env=env, stdin=given, stdout=out, stderr=err, start_new_session=True
        )

    def __del__(self) -> None:
        for file in self._files:
            file.close()

    def _read(self, stream: int) -> bytes:
        fd = self._files[stream].fileno()
        return os.pread(fd, os.fstat(fd).st_size, 0)

    @property
    def stdout(self) -> str:
        return self._read(1).decode(errors="replace")

    @property
    def stderr(self) -> str:
        return self._read(2).decode(errors="replace")

    @property
    def done(self) -> bool:
        return self._process.poll() is not None

    def signal(self, number: int) -> None:
        pid = self._process.pid
        if self._host.init_pid:
            # nsenter stays behind as the parent and passes no signal on.
            pid = int(wait_until(Path(f"/proc/{pid}/task/{pid}/children").read_text, "the command to start"))
        os.kill(pid, number)

    def kill(self) -> None:
        if not self.done:
            os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def wait(self, timeout_s: float = 2 * PATIENCE_S) -> Result:
        __tracebackhide__ = True
        try:
            self._process.wait(timeout_s)
        except subprocess.TimeoutExpired:
            self.kill()
            raise AssertionError(f"still running after {timeout_s:g} s\n{self.wait()!r}") from None
        return Result(self.argv, self._process.returncode, self._read(1), self.stderr)


@dataclass(frozen=True)
class Host:
    """`Host()` is this machine and its user; `Bed.host` gives the others."""

    name: str = "localhost"
    user: str = pwd.getpwuid(os.getuid()).pw_name
    state_dir: Path | None = None

    @property
    def init_pid(self) -> int | None:
        return int((self.state_dir / "pid").read_text()) if self.state_dir else None

    def path(self, path: str | Path) -> Path:
        """How a test reaches the file that this host sees at `path`. Use it for /etc and private folders."""
        return Path(f"/proc/{self.init_pid}/root{path}") if self.state_dir else Path(path)

    @property
    def account(self) -> pwd.struct_passwd:
        if not self.state_dir:
            return pwd.getpwuid(os.getuid())
        rows = (line.split(":") for line in (self.state_dir.parent / "etc/passwd").read_text().splitlines())
        name, password, uid, gid, *rest = next(row for row in rows if row[0] == self.user)
        return pwd.struct_passwd((name, password, int(uid), int(gid), *rest))

    def wrap(self, argv: list[str], cwd: Path) -> list[str]:
        """The command line that runs `argv` there, with the environment that it is given."""
        enter = []
        if self.state_dir:
            # Ctrl-C reaches the whole process group, and nsenter must outlive it.
            enter = ["/usr/bin/env", "--ignore-signal=INT", "/usr/bin/nsenter", "-a", "-t", str(self.init_pid)]
            if self.user != "root":
                enter += ["/usr/bin/setpriv", "--reuid", self.user, "--regid", self.user, "--init-groups"]
        return [*enter, "/usr/bin/env", "--default-signal", "-C", str(cwd), *argv]

    def start(self, *argv: Word, cwd: Path = Path("/"), env: dict[str, str] | None = None, stdin: str = "") -> Running:
        if env is None:
            env = {"PATH": SYSTEM_PATH, "HOME": self.account.pw_dir, "USER": self.user, "LANG": "C.UTF-8"}
        return Running(self, [str(word) for word in argv], cwd, env, stdin)

    def run(self, *argv: Word, **options: Any) -> Result:
        return self.start(*argv, **options).wait()

    def output(self, *argv: Word, **options: Any) -> str:
        """The stdout of a command that must succeed."""
        __tracebackhide__ = True
        return self.run(*argv, **options).expect(0).stdout

    def kill(self, pid: int, number: int = signal.SIGKILL) -> None:
        """Signal a process by the id that it has on this host."""
        self.output("sh", "-c", f"kill -{int(number)} {pid}")

    def is_running(self, pid: int) -> bool:
        try:
            return b"State:\tZ" not in self.path(f"/proc/{pid}/status").read_bytes()
        except (FileNotFoundError, ProcessLookupError):
            return False
