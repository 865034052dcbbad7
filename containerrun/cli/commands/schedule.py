import os
from datetime import datetime
from typing import Any

import click

from containerrun.cli import options
from containerrun.cli.messages import Messages, result, result_json, table
from containerrun.config import kinds
from containerrun.errors import Error, Findings
from containerrun.operations.cron import crontab, env_check, schedules
from containerrun.plan.model import Identity
from containerrun.status.observer import Observer

_HEADER = ["NAME", "SCHEDULE", "NEXT START", "LAST START", "OUTCOME", "FILE", "DETAIL"]
_name = click.argument("name", required=False, shell_complete=options.complete_name)


def _when(moment: datetime | None) -> str:
    return moment.astimezone().strftime("%Y-%m-%d %H:%M") if moment else "-"


@click.group("schedule", epilog=options.example("schedule install codegpt-nightly", "schedule list"))
@options.common
def command() -> None:
    """Have cron start a run, at the times that its `schedule` key gives."""


@command.command(
    epilog=options.example("schedule install codegpt-nightly", "schedule install demo --set schedule=@daily")
)
@_name
@options.args_argument
@options.setting_options
@click.option("--wait-gpus", metavar="DURATION", help="Queue this long for busy GPUs, instead of 1h.")
@options.common
def install(name: str | None, wait_gpus: str | None, **what: Any) -> None:
    """Put `up NAME --cron` in your crontab, or bring its line up to date.

    The run is first planned in cron's bare environment, and refused if it would fail or differ there.
    Without NAME, it installs every run in the file that has a `schedule`.
    """
    messages, findings, lines, prepared = Messages(), Findings(), crontab.read(), []
    with findings.collect("--wait-gpus: "):
        wait = None if wait_gpus is None else kinds.duration(wait_gpus)
    findings.refuse()
    for scheduled in [name] if name else schedules.scheduled_names(options.config_file()):
        with findings.collect(f"{scheduled} was not scheduled: "):
            prepared.append(schedules.prepare(options.request_of(scheduled, **what), wait, lines, findings))
    findings.refuse()
    with crontab.editing() as lines:
        before = list(lines)
        for schedule in prepared:
            crontab.put(lines, schedule.identity, schedule.line)
    for warning in findings.warnings:
        messages.warn(warning)
    for identity, expression, line in prepared:
        how = "already installed" if line in before else "installed"
        result(f"{identity}: {how} ({expression}). It next starts at {_when(crontab.next_start(expression))}.")


def _row(entry: crontab.Entry, observer: Observer) -> list[str]:
    identity, last = entry.identity, schedules.last_outcome(entry.identity, observer)
    cells = [str(identity), entry.expression, _when(crontab.next_start(entry.expression))]
    cells += [_when(datetime.fromtimestamp(last.seconds)), last.outcome] if last else ["-", "-"]
    detail = "its file is gone" if not os.path.exists(identity.file) else " ".join(last.detail.split()) if last else ""
    return [*cells, identity.file, detail if len(detail) <= 200 else detail[:197] + "..."]


def _entries(lines: list[str]) -> list[crontab.Entry]:
    return [entry for entry in map(crontab.entry_of, lines) if entry]


@command.command("list", epilog=options.example("schedule list"))
@_name
@options.common
def list_schedules(name: str | None) -> None:
    """List your schedules, from every runs.toml, with the next start and the last outcome."""
    entries = [entry for entry in _entries(crontab.read()) if name in (None, entry.identity.name, str(entry.identity))]
    observer = Observer()
    if entries:
        result(table([_HEADER, *(_row(entry, observer) for entry in entries)]))
    else:
        what = f"{name} is not" if name else "Nothing is"
        Messages().say(f"{what} scheduled. `containerrun schedule install NAME` adds a run.")


@command.command(epilog=options.example("schedule remove codegpt-nightly"))
@_name
@click.option("--tag", help="The tag that it was installed with.")
@options.common
def remove(name: str | None, tag: str | None) -> None:
    """Take the run's line out of your crontab. A run that is live goes on.

    Without NAME, it removes every schedule of this runs.toml. For a file that is gone, give its old path with -c.
    """
    if tag and not name:
        raise Error("--tag needs the run's NAME.")
    file = str(options.config_file())
    wanted = options.request_of(name, tag=tag).identity if name else None
    removed: list[Identity] = []
    with crontab.editing() as lines:
        for line in list(lines):
            if (entry := crontab.entry_of(line)) and entry.identity.file == file and wanted in (None, entry.identity):
                lines.remove(line)
                removed.append(entry.identity)
    for identity in removed:
        result(f"{identity}: removed.")
    if not removed:
        what = f"{wanted} is not" if wanted else "Nothing is"
        Messages().say(f"{what} scheduled from {file}. `containerrun schedule list` shows what is.")


@command.command(hidden=True)
@options.name_argument
@options.args_argument
@options.setting_options
@options.common
def resolve(**what: Any) -> None:
    """Plan the run for `install`, which runs this in cron's environment."""
    result_json(env_check.resolve(options.request_of(**what)))
