import shlex
import sys

import click

from containerrun.cli import options
from containerrun.cli.messages import Messages
from containerrun.errors import Error
from containerrun.operations.terminal.debug import DebugOptions, debug


@click.command("debug", epilog=options.example("debug gpt -- --max-steps 5", "debug codegpt --under 'gdb --args'"))
@options.name_argument
@options.args_argument
@options.setting_options
@click.option("--stage", metavar="S", help="Run this stage. Default: the last that starts ranks.")
@click.option("--under", metavar="WORDS", default="", help="Put these words before the command, such as `gdb --args`.")
@options.busy_gpus_option
@options.common
def command(
    name: str,
    args: tuple[str, ...],
    overrides: tuple[str, ...],
    tag: str | None,
    stage: str | None,
    under: str,
    allow_busy_gpus: bool,
) -> int:
    """Run NAME's own command as one rank on your terminal, so that breakpoint() and gdb work.

    It builds first, records no run, and exits with the command's code. What is written to ${run_dir} is removed.
    """
    try:
        settings = DebugOptions(stage, shlex.split(under), allow_busy_gpus, sys.argv[1:])
    except ValueError:
        raise Error("--under: a quote is never closed. Close it, or put a backslash before it.") from None
    messages = Messages()
    try:
        request = options.request_of(name, overrides, tag, args)
        return debug(request, settings, messages.progress, messages.say, messages.warn)
    finally:
        messages.clear()
