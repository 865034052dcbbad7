import os

import click

from containerrun.cli import options
from containerrun.cli.commands import up
from containerrun.cli.selection import adhoc_folder
from containerrun.config import adhoc
from containerrun.errors import Error
from containerrun.operations.start.planning import check_text
from containerrun.plan.model import Identity
from containerrun.plan.secrets import Lifter
from containerrun.record import index


@click.command(
    "run",
    epilog=options.example("run --gpus 1 -- python train.py --lr 3e-4", "run -d --image gcc:14 -- make test"),
    context_settings={"allow_interspersed_args": False},
)
@click.argument("cmd", nargs=-1, metavar="-- CMD...")
@click.option("--gpus", metavar="N", help='Take so many free GPUs, "all", or a list such as [0,2].')
@click.option("--image", metavar="I", help="Run in this Docker image, and not on the host.")
@click.option("--set", "overrides", metavar="KEY=VALUE", multiple=True, help="Set any key of runs.toml.")
@click.option("-d", "--detach", is_flag=True, help="Return once the command has started, or is queued.")
@click.option("--wait-gpus", metavar="DURATION", help="Queue this long for busy GPUs.")
@options.busy_gpus_option
@options.overwrite_option
@options.common
def command(
    cmd: tuple[str, ...],
    gpus: str | None,
    image: str | None,
    overrides: tuple[str, ...],
    wait_gpus: str | None,
    **flags: bool,
) -> int:
    """Run CMD in this folder as a recorded run, with no runs.toml, and exit with its outcome.

    It is one process, named `run`, with a fresh tag each time, in log_run_runs/. No shell reads CMD, and it has no
    placeholders.
    """
    if not cmd:
        raise Error("give the command after --, as in `containerrun run -- python train.py`.")
    words = Lifter().words("command", cmd)
    for text in (os.getcwd(), image or "", *words):
        check_text(f"{os.fsencode(text)[:40]!r}", text)
    keys: dict[str, str | list[str]] = {"workspace": os.getcwd(), "snapshot": "false", "command": words}
    keys |= {"runtime": "host"} if image is None else {"runtime": "docker", "image": image}
    if not any(override.partition("=")[0].strip() == "ranks_per_node" for override in overrides):
        keys["launcher"] = "per-node"  # without RANK, so that a script does not take itself for one of several
    folder = adhoc_folder(options.optional_config_file())
    try:
        file = adhoc.write_file(folder, keys)
    except OSError as error:
        raise Error(f"cannot write in {folder}: {error.strerror}. Point XDG_STATE_HOME at a writable folder.") from None
    words = [adhoc.NAME, f"--config={file}", f"--tag={file.stem}"]
    words += [f"--set={override}" for override in ([] if gpus is None else [f"gpus={gpus}"]) + list(overrides)]
    words += [] if wait_gpus is None else [f"--wait-gpus={wait_gpus}"]
    words += [f"--{name.replace('_', '-')}" for name, is_given in flags.items() if is_given]
    try:
        with up.command.make_context("run", words, parent=click.get_current_context().parent) as context:
            code: int = up.command.invoke(context)
        return code
    finally:
        if not index.identity_folder(Identity(str(file), adhoc.NAME, file.stem)).exists():  # it was refused
            file.unlink(missing_ok=True)
