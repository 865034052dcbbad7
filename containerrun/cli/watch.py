"""Following a run to its end, for `up`, `attach` and `wait`."""

import signal
import sys
import time
from collections.abc import Callable

import click

from containerrun.cli.explain import explain, hook_problem
from containerrun.cli.messages import Messages
from containerrun.cli.plain_view import PlainView, View
from containerrun.driver.observe import Observer
from containerrun.driver.stopping import settle, stop
from containerrun.errors import STOPPED
from containerrun.record.layout import RunDir
from containerrun.record.status import Status


class _Terminated(BaseException):
    pass


def _terminate(*_: object) -> None:
    raise _Terminated


def full_view(messages: Messages, seen: int, first: Status, *, attaching: bool) -> View:
    return PlainView(messages, seen, first, attaching=attaching)


def _wants_to_stop(run: RunDir, owns_run: bool) -> bool:
    if not (sys.stdin.isatty() and sys.stderr.isatty()):
        return owns_run
    click.echo(f"\n{run.label}: [s]top the run, or [d]etach and leave it going? ", nl=False, err=True)
    while (answer := click.getchar().lower()) not in ("s", "d"):
        pass
    click.echo("stop" if answer == "s" else "detach", err=True)
    return answer == "s"


def _follow(observer: Observer, run: RunDir, view: View, enough: Callable[[Status], bool]) -> Status:
    began = time.monotonic()
    while True:
        status = observer.status(run)
        view.show(status)
        if not status.is_live or enough(status):
            return status
        # Quick at first, when the run is starting and someone is waiting for that.
        time.sleep(min(0.25, 0.005 + (time.monotonic() - began) / 50))


def watch(
    observer: Observer,
    run: RunDir,
    view: View,
    messages: Messages,
    *,
    owns_run: bool = False,
    may_stop: bool = True,
    enough: Callable[[Status], bool] = lambda _: False,
) -> int:
    """The exit code. If `owns_run`, SIGTERM stops the run; closing the terminal never does."""
    detached = f"{run.label} goes on. Watch it with `containerrun attach {run.plan.identity}`, stop it with `down`."
    try:
        try:
            if owns_run:
                signal.signal(signal.SIGTERM, _terminate)
            status = _follow(observer, run, view, enough)
        finally:
            view.pause()
            signal.signal(signal.SIGTERM, signal.SIG_IGN if owns_run else signal.SIG_DFL)
    except (KeyboardInterrupt, _Terminated) as interruption:
        try:
            must_stop = isinstance(interruption, _Terminated) or (may_stop and _wants_to_stop(run, owns_run))
        except (KeyboardInterrupt, EOFError):
            must_stop = False
        if not must_stop:
            messages.say(detached)
            return 0 if may_stop and sys.stdin.isatty() else STOPPED
        messages.say(f"stopping {run.label}")
        status = stop(observer, run)
    if status.is_live:
        messages.say(detached)
        return 0
    status = settle(observer, status)
    if status.exit_code or hook_problem(status):
        messages.speak_up()
    messages.say(explain(status))
    return status.exit_code
