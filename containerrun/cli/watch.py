"""Watches runs from the terminal, acts on Ctrl-C and SIGTERM, and chooses the exit code."""

import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from shlex import join
from typing import NamedTuple

from containerrun import errors
from containerrun.cli import keyboard
from containerrun.cli.messages import Messages
from containerrun.cli.views.explain import explain, hook_problem, unsaved_text
from containerrun.cli.views.plain_view import EventView, PlainView
from containerrun.operations.follow import follow
from containerrun.operations.start import interrupts
from containerrun.operations.stop import request_stop, settle, stop
from containerrun.operations.strays import stop_strays
from containerrun.plan.suggested import command
from containerrun.record import events
from containerrun.record.layout import RunDir
from containerrun.record.provenance import original_of
from containerrun.record.states import State
from containerrun.status.model import Status
from containerrun.status.observer import Observer
from containerrun.text import counted


class Interrupted(NamedTuple):
    must_stop: bool
    code: int
    """The exit code if the runs are left going."""


class _Terminated(BaseException):
    pass


def _terminate(*_: object) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not interrupt the stopping
    raise _Terminated


def has_live_view() -> bool:
    return sys.stdout.isatty() and keyboard.can_draw()


def full_view(messages: Messages, seen: int, first: Status, *, attaching: bool) -> EventView:
    if has_live_view():
        from containerrun.cli.views.live_view import LiveView

        return LiveView(messages, seen)
    return PlainView(messages, seen, first, attaching=attaching)


def interruptible(show: Callable[[], None], view: EventView, question: str, *, owns_runs: bool) -> Interrupted | None:
    """Call `show`, and return what the user wants if Ctrl-C or SIGTERM cuts it short.

    On a terminal, Ctrl-C asks the question, if there is one. Otherwise both stop the runs if this command owns them.
    Closing the terminal never does.
    """
    wish: Interrupted | None = Interrupted(owns_runs, errors.STOPPED)
    try:
        try:
            try:
                signal.signal(signal.SIGTERM, _terminate)
                interrupts.release()
                show()
                wish = None
            finally:
                view.pause()
        except KeyboardInterrupt:
            if wish and question and sys.stdin.isatty() and sys.stderr.isatty() and not keyboard.in_background():
                wish = Interrupted(False, 0)  # in case a second Ctrl-C comes before the question
                wish = Interrupted(keyboard.ask(question, "sd") == "s", 0)
        signal.signal(signal.SIGTERM, signal.SIG_IGN if owns_runs else signal.SIG_DFL)
    except _Terminated:
        wish = Interrupted(owns_runs, 128 + signal.SIGTERM)
    except KeyboardInterrupt:
        pass
    return wish


def watch(
    observer: Observer,
    status: Status,
    view: EventView,
    messages: Messages,
    *,
    owns_run: bool = False,
    may_stop: bool = True,
    adopts: bool = False,
    enough: Callable[[Status], bool] = lambda _: False,
) -> int:
    """Show one run until it ends, or until `enough` says so, and return the exit code."""
    run = status.run

    def cannot_adopt(problem: str) -> None:
        view.pause()
        Messages().warn(problem)

    def show() -> None:
        nonlocal status
        for [status] in follow(observer, [status], cannot_adopt=cannot_adopt if adopts else None):  # noqa: B020
            view.show(status)
            if enough(status):
                return

    question = f"\n{run.label}: [s]top the run, or [d]etach and leave it going? " if may_stop else ""
    wish = interruptible(show, view, question, owns_runs=owns_run)
    if wish and wish.must_stop:
        request_stop(run)  # before the message, which a stalled terminal could hold up
        messages.say(f"stopping {run.label}")
        status, wish = stop(observer, run, messages.say), None
    if wish or status.is_live:
        attach, down = (command(run.plan.file, name, run.label) for name in ("attach", "down"))
        messages.say(f"{run.label} goes on. Watch it with `{attach}`, stop it with `{down}`.")
        return wish.code if wish else 0
    status = settle(observer, status)
    if status.exit_code or hook_problem(status) or status.history.passed_over:
        messages.speak_up()
    messages.say(explain(status))
    return status.exit_code


def _has_started(status: Status) -> bool:
    history = status.history
    was_queued = any(isinstance(event, events.Queued) for event in history.since(events.Opened))
    return history.ranks_started or history.slurm_job is not None or was_queued


def watch_started(run: RunDir, messages: Messages, *, detach: bool, cron: bool = False) -> int:
    """Watch a run that this command has started or resumed. With `detach`, only until it is under way."""
    observer = Observer()
    first = observer.status(run)
    seen = len(first.history.events) - len(first.history.since(events.Opened)) - 1
    if detach:
        return watch(observer, first, EventView(messages, seen), messages, owns_run=True, enough=_has_started)
    view = EventView(messages, seen) if cron else full_view(messages, seen, first, attaching=False)
    return watch(observer, first, view, messages, owns_run=True, adopts=cron)


def _ending(status: Status) -> str:
    why = status.failure.message if status.failure else status.reason
    problem = hook_problem(status)
    return f"{status.run.label} {status.state}{f': {why}' if why else ''}." + (f" Its {problem}" if problem else "")


def wait_for_all(observer: Observer, runs: list[RunDir], messages: Messages) -> int:
    """Wait for the runs to end, and return the worst exit code."""
    codes = {}
    first = observer.statuses(run for run in runs if run.plan_file.exists())
    for statuses in follow(observer, first, is_group=True, cannot_adopt=messages.warn):
        for ended in [status for status in statuses if not status.is_live and status.run.path not in codes]:
            status = settle(observer, ended)
            messages.say(_ending(status))
            # A trial that its sweep stopped, and so has a reason, has ended as it should.
            codes[ended.run.path] = 0 if status.state == State.STOPPED and status.reason else status.exit_code
        if live := sum(status.is_live for status in statuses):
            messages.progress(f"waiting for {live} of {counted(len(runs), 'run')}")
    return errors.FAILED if errors.FAILED in codes.values() else max(codes.values(), default=0)


def stop_all(
    observer: Observer, runs: list[RunDir], messages: Messages, *, saves_first: bool = True, after_next: bool = False
) -> int:
    """Stop the runs, and return the exit code. An error with one does not spare the others."""
    code, asked = 0, []

    @contextmanager
    def told_of_error(status: Status) -> Iterator[None]:
        nonlocal code
        try:
            yield
        except errors.Error as error:
            if len(runs) == 1:
                raise
            messages.say(f"{status.run.label}: {error}")
            code = error.code

    # The queued ones are told first, or they would start on the cards that the others give up.
    for status in sorted(observer.statuses(runs), key=lambda status: status.state != State.QUEUED):
        with told_of_error(status):
            if status.is_live:
                observer.scheduler(status.run).batch.check_may_stop(status.run, status.history)
                if not after_next:
                    request_stop(status.run, saves_first=saves_first)
            asked.append(status)
    if after_next:
        from containerrun.operations.after_checkpoint import await_checkpoints  # it loads the driver

        await_checkpoints(observer, asked, messages.say)
    for status in asked:
        with told_of_error(status):
            if status.is_live:
                messages.progress(f"stopping {status.run.label}")
                ended = stop(observer, status.run, messages.say)
                lost = unsaved_text(ended)
                messages.say(f"{status.run.label} {ended.state}." + f" It {lost}." * bool(lost))
            elif not status.history.outcome and (original := original_of(status.run)):
                fix = f"To stop the original, run `{join(['containerrun', 'down', str(original)])}`."
                messages.say(f"Nothing was stopped: {status.run.path} is a copy, made while its run was live. {fix}")
            else:
                messages.say(f"{status.run.label} had already ended: {settle(observer, status).state}.")
                for line in stop_strays(status):
                    messages.say(line)
    return code
