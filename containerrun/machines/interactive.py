"""Runs a command with our stdin, stdout and stderr, here or on a host over ssh."""

import os
import signal
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from shlex import join, quote

from containerrun.errors import Error, Unreachable
from containerrun.log import passed_over
from containerrun.machines.base import Machine
from containerrun.machines.channel import ssh_argv


def has_terminal() -> bool:
    """Say whether to ask for a terminal at the far end. One merges stderr and rewrites newlines, spoiling a pipe."""
    return os.isatty(0) and os.isatty(1)


@contextmanager
def handling(handler: Callable[[int], object], *numbers: int) -> Iterator[None]:
    ours = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]  # as under nohup
    before = {number: signal.signal(number, lambda got, _: handler(got)) for number in ours}
    try:
        yield
    finally:
        for number, earlier in before.items():
            signal.signal(number, earlier)


def run_here(argv: list[str], env: dict[str, str]) -> int:
    """Run a command and return its exit code. We stay as its parent, since GPU claims last as long as we do."""
    # The terminal sends its keys' signals to the child itself.
    with handling(lambda _: None, signal.SIGINT, signal.SIGQUIT):
        try:
            child = subprocess.Popen(argv, env=os.environ | env)
        except FileNotFoundError:
            raise Unreachable(f"there is no {argv[0]} on the PATH. Install it, or load its module.") from None
        with handling(child.send_signal, signal.SIGTERM, signal.SIGHUP):
            code = child.wait()
    return code if code >= 0 else 128 - code


def run_on(machine: Machine, argv: list[str], env: dict[str, str]) -> int:
    """Run a command on the machine, with our terminal.

    `env` may hold secrets, so it reaches another host in a private file that is removed as it is read.
    """
    if not machine.host:
        return run_here(argv, env)
    lines = ['rm -f -- "$0"', *(f"export {name}={quote(value)}" for name, value in env.items()), join(argv)]
    script = quote("\n".join(lines))
    file = machine.sh(f'f=$(mktemp) && printf %s {script} >"$f" && echo "$f"').strip()
    program, _, *words = ssh_argv(machine.host, join(["sh", file]))
    code = run_here([program, *(["-t", "-o", "LogLevel=error"] if has_terminal() else ["-T"]), *words], {})
    if code == 255:  # ssh's own failure, perhaps before the file was read
        with passed_over(Error):
            machine.sh(join(["rm", "-f", "--", file]), timeout=4)
    return code
