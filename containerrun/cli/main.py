"""Runs the `containerrun` command. This is the one place where errors become messages and exit codes."""

import gc
import importlib
import io
import os
import resource
import sys
import traceback

import click
from click.shell_completion import CompletionItem

from containerrun import errors, log
from containerrun.remote.messages import NOTES
from containerrun.secrets import hiding
from containerrun.text import printable, suggestion

_RUN_VARIABLES = ("CONTAINERRUN_RUN", "CONTAINERRUN_JOB")
_RLIMIT_LOCKS = 10
# Here, so that --help imports none of the commands.
COMMANDS = {
    "init": "Write a runs.toml to start from.",
    "plan": "Show all that `up` would check and do.",
    "up": "Check, build, start and watch a run.",
    "run": "Record a run of one command, with no runs.toml.",
    "rerun": "Run an earlier run's plan, code and image again.",
    "continue": "Train a run further, from its last checkpoint.",
    "sweep": "Queue a trial for each combination of values.",
    "ps": "List the live runs.",
    "status": "Say how a run is going, or why it ended.",
    "logs": "Print a rank's log.",
    "attach": "Watch a run.",
    "wait": "Wait for a run to end.",
    "down": "Stop a run.",
    "save": "Have a live run save a checkpoint now.",
    "fetch": "Copy a run's last checkpoint, or other files, to here.",
    "shell": "Open a fresh container just like a run's.",
    "debug": "Run one rank on your terminal, for a debugger.",
    "exec": "Run a command inside a live run.",
    "stacks": "Show where each rank of a live run is.",
    "metrics": "Sum up a run's GPU use and loss.",
    "compare": "Rank runs, with the params that differ.",
    "diff": "Say what differs between two runs.",
    "note": "Put a note on a run.",
    "report": "Write one HTML file with plots.",
    "schedule": "Have cron start a run.",
    "rm": "Remove runs.",
    "prune": "Remove old runs and checkpoints.",
    "gpus": "List the GPUs: their health, holders and queue.",
    "doctor": "Check this machine and the run's hosts.",
}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            if ctx.resilient_parsing:
                return None
            ctx.fail(f"No such command {cmd_name!r}. {suggestion(cmd_name, COMMANDS)}")
        command: click.Command = importlib.import_module(f"containerrun.cli.commands.{cmd_name}").command
        return command

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """Complete names from the table, since importing every command would make each Tab slow."""
        names = [CompletionItem(name, help=about) for name, about in COMMANDS.items() if name.startswith(incomplete)]
        return names + click.Command.shell_complete(self, ctx, incomplete)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="\b\nExample:\n  containerrun init demo && containerrun up demo",
)
@click.option("-c", "--config", metavar="FILE", help="Default: $CONTAINERRUN_CONFIG, or the nearest runs.toml upwards.")
@click.option("--on", metavar="HOST", help="Run the command on that ssh host, with this folder's code.")
@click.option("--debug", is_flag=True, help="Show tracebacks, and errors that are passed over.")
@click.version_option(package_name="containerrun")
def cli(config: str | None, on: str | None, debug: bool) -> None:
    """Start a training run from runs.toml, watch it, and tell the truth about how it ended."""
    from containerrun.nodes import waiting_room  # not for --help, which it would make twice as slow

    waiting_room.revive_waiters()  # there is no server, so any command brings back the queue's waiter


def _leave_outer_run() -> None:
    """Inside a rank, start again without the variables and the mark by which its run finds and kills its processes.

    Unsetting is not enough: /proc shows a process, and its forks, with the environment that it was started with.
    """
    if any(name in os.environ for name in _RUN_VARIABLES):
        env = {name: value for name, value in os.environ.items() if name not in _RUN_VARIABLES}
        _, most = resource.getrlimit(_RLIMIT_LOCKS)
        resource.setrlimit(_RLIMIT_LOCKS, (most, most))
        os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], env)


def _is_debugging() -> bool:
    return "--debug" in sys.argv[: sys.argv.index("--") if "--" in sys.argv else None]


def _fail(message: str, code: int) -> int:
    if _is_debugging():
        traceback.print_exc()
    print(f"containerrun: {printable(message)}", file=sys.stderr)
    return code


def _run() -> int:
    try:
        code = cli.main(prog_name="containerrun", standalone_mode=False)
        sys.stdout.flush()
        return code if isinstance(code, int) else 0
    except click.ClickException as error:
        error.show(said := io.StringIO())  # it may quote any word that was typed
        sys.stderr.write(hiding.clean(said.getvalue(), quoted=True))
        return error.exit_code
    except (click.Abort, KeyboardInterrupt):
        return errors.STOPPED
    except errors.Error as error:
        return _fail(str(error), error.code)
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        return 0
    except OSError as error:
        return _fail(f"{error.filename or 'a system call failed'}: {error.strerror or error}", errors.FAILED)
    except Exception as error:
        return _fail(f"this is a bug: {error!r}. Please report it, with the output of --debug.", errors.FAILED)


def main() -> None:
    _leave_outer_run()
    for stream in (sys.stdout, sys.stderr):
        if hasattr(stream, "reconfigure"):
            stream.reconfigure(errors="replace")  # cron's locale may be ASCII
    hiding.guard_streams()
    if _is_debugging():
        log.start()
    notes = os.environ.pop(NOTES, "")
    code = _run()
    if notes:
        from containerrun.cli.routing import note_runs  # only a forwarded command needs it

        note_runs(notes)
    gc.freeze()  # or Python would look through every module's objects for garbage as it exits
    sys.exit(code)
