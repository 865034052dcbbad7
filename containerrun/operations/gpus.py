"""Lists one machine's cards for `gpus`, and puts one back in use."""

import time
from typing import Any

from containerrun.errors import Error
from containerrun.gpu import cards, line
from containerrun.machines import gpu_health
from containerrun.machines.base import Machine
from containerrun.record import strikes


def listing(machine: Machine) -> list[dict[str, Any]]:
    found = gpu_health.read_cards(machine)
    users = machine.gpu_users([card.gpu for card in found if card.gpu.uuid])
    return [
        {
            "index": card.gpu.number,
            "uuid": card.gpu.uuid or None,
            "name": card.gpu.name,
            "healthy": not (card.fault or card.unreadable),
            "usable": not card.why_unusable(),
            "reason": card.why_unusable() or card.warning or None,
            "holder": users.get(card.gpu.uuid),
        }
        for card in found
    ]


def queue(uuids: list[str]) -> list[dict[str, Any]]:
    """List in order the runs that wait for any of these cards. Another host's queue cannot be seen from here."""
    return [
        {
            "place": place.number,
            "run": place.waiter.run,
            "user": place.waiter.user,
            "gpus": place.waiter.gpus,
            "waited_seconds": round(max(0.0, time.time() - place.since)),
        }
        for place in line.waiting()
        if not place.waiter.cards.isdisjoint(uuids)
    ]


def clear(machine: Machine, name: str) -> str:
    """Put a card that was set aside back in use. Returns what to tell the user."""
    found = gpu_health.read_cards(machine)
    gpu = cards.find([card.gpu for card in found], name)
    if not (card := next((card for card in found if card.gpu == gpu), None)):
        raise Error(f"--clear: there is no GPU {name}. Give an index or a UUID that `containerrun gpus` lists.")
    if card.xid:
        gpu_health.clear(machine, card.gpu)
    strikes.clear(card.gpu.uuid)
    if why := card._replace(xid=0, kills_runs=False).why_unusable():
        return f"{card.name} still cannot be used: {why}."
    return f"{card.name} may be used again." if card.xid or card.kills_runs else f"{card.name} was not set aside."
