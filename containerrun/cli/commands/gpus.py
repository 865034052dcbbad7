from typing import Any

import click

from containerrun.cli import options
from containerrun.cli.messages import Messages, result, result_json, table
from containerrun.machines.ssh import machine_named
from containerrun.operations import gpus
from containerrun.text import duration


def _row(card: dict[str, Any]) -> list[str]:
    health = "BAD" if not card["healthy"] else "ok" if card["usable"] else "unusable"
    holder = card["holder"] or ("free" if card["usable"] else "-")
    return [str(card["index"]), card["uuid"] or "-", card["name"], health, holder, card["reason"] or ""]


@click.command("gpus", epilog=options.example("gpus", "gpus --clear 3", "gpus --host node2 --json"))
@click.option("--clear", metavar="GPU", help="Use a card again that was set aside for an Xid: its index or UUID.")
@click.option("--host", metavar="HOST", help="Ask this host over ssh, and not this machine.")
@options.json_option
@options.common
def command(clear: str | None, host: str | None, as_json: bool) -> None:
    """List this machine's GPUs: whether each is healthy, who holds it, and who waits in line."""
    machine = machine_named(host)
    if clear is not None:
        Messages().say(gpus.clear(machine, clear))
    cards = gpus.listing(machine)
    queue = gpus.queue([card["uuid"] for card in cards])
    if as_json:
        result_json({"gpus": cards, "queue": queue})
    else:
        result(table([["GPU", "UUID", "NAME", "HEALTH", "HOLDER", "REASON"], *map(_row, cards)]))
        rows = [[str(waiter[key]) for key in ("place", "run", "user", "gpus")] for waiter in queue]
        rows = [[*row, duration(waiter["waited_seconds"])] for row, waiter in zip(rows, queue, strict=True)]
        if rows:
            result("\n" + table([["PLACE", "RUN", "USER", "GPUS", "WAITED"], *rows]))
