"""Defines the options and arguments that several commands share."""

import os
import re
from collections.abc import Callable, Iterable
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import click

from containerrun.config import kinds
from containerrun.config.file import find_config, read_config, require_config
from containerrun.errors import Error
from containerrun.plan.model import Identity, Request
from containerrun.record import index
from containerrun.remote import known

F = TypeVar("F", bound=Callable[..., Any])
# The shell pastes a completion into the command line unquoted.
_PLAIN_WORD = re.compile(r"[\w.:-]+", re.ASCII)


def _all(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def apply(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


def _remember(ctx: click.Context, option: click.Parameter, value: str | None) -> None:
    if value:
        ctx.find_root().params[str(option.name)] = value


def _forwarded_if_elsewhere(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def command(**params: Any) -> Any:
        from containerrun.cli.routing import address_of_command, left_out_of  # which imports this module

        address = address_of_command(ctx := click.get_current_context())
        if note := left_out_of(ctx, address):
            from containerrun.cli.messages import Messages

            Messages().say(note)
        if not address:
            return function(**params)
        from containerrun.cli.forwarding import Forward

        return Forward(ctx, address).run()

    return command


def example(*lines: str) -> str:
    """Make an epilog for --help."""
    return "\b\nExample:\n" + "\n".join(f"  containerrun {line}" for line in lines)


def _given_config() -> str | None:
    given: str | None = click.get_current_context().find_root().params.get("config")
    return given


def config_file() -> Path:
    return optional_config_file() or require_config(None)


def optional_config_file() -> Path | None:
    file = find_config(_given_config())
    if file and not file.exists():  # a host's hint names its own copy of the file
        return next((Path(host.file) for host in known.hosts(None) if host.file_there == str(file)), file)
    return file


Completer = Callable[[click.Context, click.Parameter, str], list[str]]


def completer(words: Callable[[Path | None], Iterable[str]]) -> Completer:
    """Complete from `words`, which is given the runs.toml in use. A broken file completes to nothing."""

    def complete(ctx: click.Context, _: click.Parameter, typed: str) -> list[str]:
        try:
            found = words(find_config(ctx.find_root().params.get("config")))
            return [word for word in found if word.startswith(typed) and _PLAIN_WORD.fullmatch(word)]
        except (Error, OSError):
            return []

    return complete


def _defined_runs(file: Path | None) -> list[str]:
    runs = read_config(file).get("runs") if file else None
    return list(runs) if isinstance(runs, dict) else []


def _started_runs(file: Path | None) -> list[str]:
    elsewhere = {run.label for host in known.hosts(file) for run in host.runs}
    return sorted({folder.name for folder in index.identity_folders(file) if index.listing(folder)} | elsewhere)


complete_name, complete_run = completer(_defined_runs), completer(_started_runs)


def _duration(_: click.Context, __: click.Parameter, value: str | None) -> float | None:
    try:
        return None if value is None else kinds.duration(value)
    except Error as error:
        raise click.BadParameter(str(error)) from None


# -c, --on and --debug are taken after the command as well as before it.
common = _all(
    click.option(
        "-c",
        "--config",
        metavar="FILE",
        expose_value=False,
        is_eager=True,
        callback=_remember,
        help="Use this file, and not $CONTAINERRUN_CONFIG or the nearest runs.toml upwards.",
    ),
    click.option("--on", metavar="HOST", expose_value=False, callback=_remember, help="Run it on that ssh host."),
    click.option("--debug", is_flag=True, expose_value=False, help="Show tracebacks, and errors that are passed over."),
    _forwarded_if_elsewhere,
)
name_argument = click.argument("name", shell_complete=complete_name)
"""NAME: a run in runs.toml."""
run_argument = click.argument("run", required=False, shell_complete=complete_run)
"""[RUN]: a run that has been started."""
args_argument = click.argument("args", nargs=-1, metavar="[-- ARGS...]")
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")
set_option = click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Override a key or a param.")
setting_options = _all(
    set_option, click.option("--tag", help="Make it a separate run of that name, with its own links and history.")
)
detach_option = click.option(
    "-d", "--detach", is_flag=True, help="Return once the ranks have started, or the run is queued."
)
queue_option = click.option("--queue", is_flag=True, help="Record the run now, and have it wait in line for its GPUs.")
busy_gpus_option = click.option("--allow-busy-gpus", is_flag=True, help="Share GPUs that are in use.")
overwrite_option = click.option("--overwrite", is_flag=True, help="Let it save over another run's checkpoints.")
# What `up` takes, and so `plan` too.
start_options = _all(
    name_argument,
    args_argument,
    detach_option,
    setting_options,
    click.option("--resume", is_flag=True, help="Continue the latest run in its own directory."),
    click.option("--allow-changes", is_flag=True, help="With --resume: take changes to what the run computes."),
    click.option("--new-code", is_flag=True, help="With --resume: take the workspace's code, and build again."),
    click.option("--from-stage", metavar="STAGE", help="With --resume: start at this stage."),
    click.option("--from-checkpoint", metavar="PATH", help="Start a new run that continues from this checkpoint."),
    overwrite_option,
    click.option("--if-changed", is_flag=True, help="Skip if nothing has changed since the last success."),
    queue_option,
    click.option("--after", metavar="RUN", shell_complete=complete_run, help="Queue it until that run has succeeded."),
    click.option("--wait-gpus", metavar="DURATION", callback=_duration, help="Stand in line this long for busy GPUs."),
    busy_gpus_option,
    click.option(
        "--cron", is_flag=True, help="Imply `--if-changed --wait-gpus 1h`, and print only failures and new warnings."
    ),
    click.option("--node-rank", metavar="K", type=int, help="Start only this node's share of the run."),
    common,
)


def request_of(
    name: str,
    overrides: tuple[str, ...] = (),
    tag: str | None = None,
    args: tuple[str, ...] = (),
    node_rank: int | None = None,
    from_checkpoint: str | None = None,
    allow_changes: bool = False,
    new_code: bool = False,
    from_stage: str | None = None,
    overwrite: bool = False,
    resume: bool = False,
    after: str | None = None,
) -> Request:
    name, colon, own_tag = name.partition(":")
    tag = tag if tag is not None else own_tag if colon else None
    if node_rank is not None:
        tag = f"{tag}-node{node_rank}" if tag else f"node{node_rank}"
    checkpoint = os.path.expanduser(from_checkpoint or "")
    # Through a link such as `latest`, the path would soon mean the new run.
    checkpoint = checkpoint and os.path.realpath(checkpoint)
    if (allow_changes or new_code or from_stage) and not resume:
        raise Error("--allow-changes, --new-code and --from-stage change a run that is resumed. Add --resume.")
    request = Request(
        Identity(str(config_file()), name, tag), overrides, args, node_rank, checkpoint, overwrite=overwrite
    )
    if after is not None:
        from containerrun.cli.selection import run_to_wait_for  # which imports this module

        request = request._replace(after=run_to_wait_for(after))
    return request._replace(resume=resume, allow_changes=allow_changes, new_code=new_code, from_stage=from_stage or "")
