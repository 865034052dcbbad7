from typing import Any

import click

from containerrun.cli import options
from containerrun.cli.messages import Messages
from containerrun.cli.views.explain import hook_problem
from containerrun.cli.watch import watch_started
from containerrun.errors import Error
from containerrun.operations.cron import skipped
from containerrun.operations.cron.new_warnings import NewWarnings
from containerrun.operations.resume.adopt import adopt, is_orphan
from containerrun.operations.start.up import AlreadyLive, Options, Skipped, Start
from containerrun.record import events, notes
from containerrun.record.history import read_history
from containerrun.status.model import Status

_CRON_WAIT_SECONDS = 3600.0


def _mention(earlier: Status, messages: Messages) -> None:
    """Warn that an earlier run failed unseen. Under cron too, unless the run's own hook has told of it."""
    problem = hook_problem(earlier)
    told = earlier.history.hook_started and not problem
    what = f"failed: {earlier.failure.message}" if earlier.failure else "was lost"
    (messages if told else Messages()).warn(f"{earlier.run.label} {what}." + (f" Its {problem}" if problem else ""))


def _tell_news(news: NewWarnings, messages: Messages, *, has_checked: bool) -> None:
    """Print the new warnings that a quiet start has held back. One that failed has printed them already."""
    held_back = news.of_checks(messages.warnings, is_all=has_checked)
    for text in (held_back if messages.quiet else []) + news.of_run():
        Messages().warn(text)


@click.command(
    "up", epilog=options.example("up codegpt", "up codegpt -d --tag short --set data.epochs=1", "up dllm -- --lr 1e-4")
)
@options.start_options
@click.option("--note", metavar="TEXT", help="A note, which `ps -a`, `compare` and `report` show.")
def command(
    detach: bool,
    if_changed: bool,
    queue: bool,
    wait_gpus: float | None,
    allow_busy_gpus: bool,
    cron: bool,
    note: str | None,
    **what: Any,
) -> int:
    """Check, build, start and watch the run NAME, and exit with its outcome.

    Closing the terminal leaves the run going. Exit codes: 0 succeeded or skipped, 1 failed or lost, 2 bad
    configuration, 69 Docker, Slurm or a host cannot be reached, 75 busy, 130 stopped on request.
    """
    if what["resume"] and what["from_checkpoint"]:
        raise Error("--resume continues the latest run, and --from-checkpoint starts a new one. Give only one.")
    if queue and wait_gpus is not None:
        raise Error(
            "--queue waits in the background for as long as it takes, and --wait-gpus waits here. Give only one."
        )
    wait = wait_gpus if wait_gpus is not None else _CRON_WAIT_SECONDS if cron else 0.0
    messages = Messages(quiet=cron)
    settings = Options(if_changed or cron, wait, allow_busy_gpus, queue)
    request = options.request_of(**what)
    start = Start(request, settings, messages.progress, messages.warn)
    news, has_checked = NewWarnings(request.identity) if cron else None, True
    try:
        run = start.start()
    except Skipped as reason:
        if cron:
            skipped.remember(request.identity, "skipped", str(reason))
        messages.say(f"skipped: {reason}.")
        return 0
    except Exception as error:
        has_checked = False
        if cron and isinstance(error, AlreadyLive):
            if start.live and is_orphan(start.live) and (why := adopt(start.live.run)):
                Messages().warn(why)
            return 0
        messages.speak_up()
        if cron and (problem := skipped.report_refusal(request.identity, start.draft, str(error))):
            messages.warn(problem)
        raise
    finally:
        messages.clear()
        if news:
            _tell_news(news, messages, has_checked=has_checked)
        for earlier in start.unwatched_failures if not request.resume else ():
            _mention(earlier, messages)

    if note is not None:
        notes.write(run, note)
    messages.say(f"{run.label} is in {run.path}")
    if news:
        news.follow(run)
    code = watch_started(run, messages, detach=detach, cron=cron)
    if news and not detach:
        # A failure's account has shown the last of them.
        shown = [] if messages.quiet else [event.message for event in read_history(run).of_kind(events.Warned)[-3:]]
        for text in (text for text in news.of_run() if text not in shown):
            Messages().warn(text)
    return code
