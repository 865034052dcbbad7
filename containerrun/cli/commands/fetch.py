import json
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click
import msgspec

from containerrun.cli import options, routing
from containerrun.cli.messages import Messages, result
from containerrun.errors import Unreachable
from containerrun.operations.fetch.model import Offer, Wanted
from containerrun.operations.fetch.target import Send, Target
from containerrun.record.layout import PRIVATE
from containerrun.remote.host import connect
from containerrun.text import counted, size, some


def _from_here(run: str | None, paths: tuple[str, ...]) -> tuple[Offer, Send]:
    # A laptop that fetches from a host need not load what reads a run.
    from containerrun.cli.selection import select_run
    from containerrun.operations.fetch import source
    from containerrun.status.observer import Observer

    observer = Observer()
    return source.offer(observer.status(select_run(run, observer)), paths), source.send


def _serve(step: str) -> None:
    """Do one step of another machine's fetch. Its arguments are JSON on stdin."""
    from containerrun.operations.fetch import source

    asked = json.load(sys.stdin)
    if step == "list":
        sys.stdout.buffer.write(json.dumps(_from_here(*asked)[0]).encode())
    else:
        source.send(msgspec.convert(asked, Wanted), sys.stdout.buffer.write)


@contextmanager
def _source(run: str | None, paths: tuple[str, ...], messages: Messages) -> Iterator[tuple[Offer, Send]]:
    if not (address := routing.address_for([run])):
        yield _from_here(run, paths)
        return
    with connect(address, messages.say) as host:

        def ask(step: str, asked: object, out: Callable[[bytes], object]) -> None:
            words, file = ["fetch", f"--serve={step}"], options.optional_config_file()
            if code := host.call(words, file, json.dumps(asked).encode(), out=out):
                raise click.exceptions.Exit(code)  # it has said why

        ask("list", [run, paths], (answer := bytearray()).extend)
        yield msgspec.convert(json.loads(answer), Offer), lambda wanted, out: ask("send", wanted, out)


def _default_folder(offer: Offer) -> Path:
    """Make the run a folder of its own, marked as a run's directory is, so that it never counts as code."""
    folder = Path("fetched_" + offer.run.replace("/", "_").replace(":", "_"))
    (folder / PRIVATE).mkdir(parents=True, exist_ok=True)
    if not os.path.lexists(ignore := folder / ".gitignore"):
        ignore.write_text("*\n")
    return folder


@click.command("fetch", epilog=options.example("fetch codegpt", "fetch codegpt:short 'rank*.log' samples --to out"))
@options.run_argument
@click.argument("paths", nargs=-1, metavar="[PATH]...")
@click.option("--to", metavar="DIR", help="The folder to write in. Default: ./fetched_NAME_ID.")
@click.option("--serve", hidden=True)
@options.common
def command(run: str | None, paths: tuple[str, ...], to: str | None, serve: str | None) -> None:
    """Copy the last checkpoint of RUN to this machine, or each PATH in its directory or working directory.

    Every file is checked, and none is overwritten. After a cut, the same command goes on where it stopped.
    """
    if serve:
        _serve(serve)
        return
    messages = Messages()
    with _source(run, paths, messages) as (offer, send):
        if offer.left_out:
            messages.warn(f"links that were not followed: {some(offer.left_out)}. To fetch one, name it.")
        folder = Path(to).expanduser() if to else _default_folder(offer)
        target = Target(folder, offer.items, messages.progress)
        try:
            target.fetch(send)
        except Unreachable as error:
            raise error.reworded(f"{error} Run the same command again to go on from here.") from None
        finally:
            messages.clear()
    total = sum(item.size for item in offer.items)
    before = f", of which {size(total - target.received)} was here already" * (target.received < total)
    messages.say(f"fetched and checked {counted(len(offer.items), 'file')} of {offer.run}: {size(total)}{before}.")
    for name in offer.tops:
        result(str(folder / name))
