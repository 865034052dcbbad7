"""Reads the health of one machine's cards, and keeps the marks that set a card aside after an Xid.

A mark is the link FOLDER/faults/UUID to "BOOT_ID XID", so every user sees it and a reboot voids it.
"""

import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from shlex import quote

from containerrun import log
from containerrun.config.schema import Run
from containerrun.gpu import cards, claims, nvml, smi
from containerrun.gpu.cards import Gpu, Wanted
from containerrun.gpu.health import CardState, card_of, judged_together
from containerrun.machines.base import Machine
from containerrun.record import strikes

MEMORY_PATIENCE = 120
_MEMORY_SLACK_MIB = 1024
_CONFIRMING_SECONDS = 0.5
_MARKS = claims.FOLDER / "faults"
# All users can write there, so we make sure that no link has led us into another folder.
_REAL_MARKS = f"$(cd -P {claims.FOLDER.parent} && pwd)/{claims.FOLDER.name}/faults"
_ENTER = f'cd -P {_MARKS} 2>/dev/null && [ "$PWD" = "{_REAL_MARKS}" ]'
_BOOT = "$(cat /proc/sys/kernel/random/boot_id)"


def _marks(machine: Machine) -> dict[str, int]:
    if not (machine.host or _MARKS.exists()):
        return {}
    listing = f'if {_ENTER}; then echo "{_BOOT}"; for mark in GPU-*; do echo "$mark $(readlink "$mark")"; done; fi'
    boot, _, lines = machine.sh(listing).partition("\n")
    return {uuid: int(xid) for uuid, xid in re.findall(rf"(?m)^(\S+) {re.escape(boot)} (\d{{1,4}})$", lines)}


def read_cards(machine: Machine) -> list[CardState]:
    """Read the state of each card. Raises NoDriver and Unreachable."""
    found = judged_together(smi.read_cards(machine.sh) if machine.host else nvml.read_cards())
    marks = _marks(machine)
    return [
        card._replace(xid=marks.get(card.gpu.uuid, 0), kills_runs=strikes.is_set_aside(card.gpu.uuid)) for card in found
    ]


def _limit(machine: Machine) -> str | None:
    return None if machine.host else os.environ.get("CUDA_VISIBLE_DEVICES")


def has_cards(machine: Machine) -> bool:
    with suppress(nvml.NoDriver):
        return bool(cards.visible([card.gpu for card in read_cards(machine)], _limit(machine)))
    return False


def candidates(machine: Machine, config: Run, wanted: Wanted, warn: Callable[[str], None]) -> tuple[list[Gpu], int]:
    """Return the usable cards, and how many are needed. "all" goes without those in MIG mode, and warns."""
    found = read_cards(machine)
    gpus = [card.gpu for card in found]
    unusable = {card.gpu: why for card in found if (why := card.why_unusable(config.gpu_health))}
    good, count = cards.candidates(gpus, wanted, config.gpu_pool, _limit(machine), unusable)
    pool = cards.pool_of(gpus, config.gpu_pool, _limit(machine)) if wanted == "all" else []
    if left_out := {gpu: unusable[gpu] for gpu in pool if gpu in unusable}:
        if any(card.gpu in left_out and (card.fault or card.unreadable or not card.is_mig) for card in found):
            fix = f"To go on without, set gpus = {count}."
            raise cards.refusal(f'"all" is {len(pool)}, and fewer would be another experiment: ', left_out, fix)
        warn(f'gpus: "all" is {count} of {len(pool)}: {cards.describe_bad(left_out)}.')
    for card in found if config.gpu_health else ():
        if card.remap_pending and card.gpu in good:
            warn(f"gpus: {card.name}: {card.warning}. Have it reset.")
    return good, count


def set_aside(machine: Machine, gpu: Gpu, xid: int) -> None:
    folders = f"mkdir -m 1777 {claims.FOLDER} 2>/dev/null; mkdir -m 777 {_MARKS} 2>/dev/null"
    machine.sh(f'{folders}; {_ENTER} && ln -sfT -- "{_BOOT} {xid}" {quote(gpu.uuid)}')


def clear(machine: Machine, gpu: Gpu) -> None:
    machine.sh(f"{_ENTER} && rm -f -- {quote(gpu.uuid)}")


def readings_of(machine: Machine, gpus: list[Gpu], failed_uuid: str | None = None) -> list[CardState]:
    """Read these cards. A new fault may end a run, so it is read twice: it may pass, or just be contained."""
    for is_last in (False, True):
        found = read_cards(machine)
        readings = [card for gpu in gpus if (card := card_of(gpu, found))]
        if is_last or not any(card.fault and card.gpu.uuid != failed_uuid for card in readings):
            break
        time.sleep(_CONFIRMING_SECONDS)
    return readings


def used_without_claim(machine: Machine, held: list[Gpu], variable: str) -> list[Gpu]:
    """List the cards, other than `held`, on which a process with this NAME=VALUE in its environment computes."""
    uuids = {"", *(gpu.uuid for gpu in held)}
    others = {card.gpu.uuid: card.gpu for card in read_cards(machine) if card.gpu.uuid not in uuids}
    found = smi.computing(machine.sh) if machine.host else nvml.computing(list(others.values()))
    tests = [
        f"! grep -qsF {quote(variable)} /proc/{pid}/environ || echo {uuid}" for uuid, pid in found if uuid in others
    ]
    return [others[uuid] for uuid in machine.sh("\n".join(tests)).split() if uuid in others] if tests else []


def wait_for_memory(machine: Machine, gpus: list[Gpu], before: dict[str, int], give_up: Callable[[], bool]) -> str:
    """Wait for the GPU driver to free what killed ranks held, or a retry would run out of memory.

    `before` is what was in use on each card before the run's first ranks. Returns a warning if waiting did not help.
    """
    deadline = time.monotonic() + MEMORY_PATIENCE
    while gpus and not give_up():
        try:
            readings = readings_of(machine, gpus)
        except nvml.NoDriver:
            break
        held = [card for card in readings if card.used_mib > before.get(card.gpu.uuid, 0) + _MEMORY_SLACK_MIB]
        if not held:
            break
        if time.monotonic() > deadline:
            sizes = ", ".join(f"{card.used_mib} MiB of {card.name}" for card in held)
            return f"after {MEMORY_PATIENCE}s, {sizes} are still in use, so this attempt may run out of GPU memory"
        log.info("waiting for GPU memory on %s", ", ".join(card.name for card in held))
        time.sleep(1)
    return ""
