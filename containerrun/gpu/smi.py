"""Reads another machine's cards through its nvidia-smi."""

import re
from collections.abc import Callable

from containerrun.gpu.cards import Gpu
from containerrun.gpu.health import DRAIN, LOST, NEEDS_RESET, REBOOT, RESET, CardState, silent_card
from containerrun.gpu.nvml import no_driver

Shell = Callable[[str], str]
_ECC, _CLOCKS = "ecc.errors.uncorrected.volatile.total", "clocks_throttle_reasons.active"
_OPTIONAL = ("compute_cap", "memory.used", "mig.mode.current", _ECC, _CLOCKS, "gpu_recovery_action")
_REMAPS = "--query-remapped-rows=gpu_uuid,remapped_rows.pending,remapped_rows.failure"
_BAD_ARGUMENT = 2
_MOST_CARDS = 64
_NO_HANDLE = re.compile(r"Unable to determine the device handle for \S+ ?\S*: (.*)")


def _run(sh: Shell, query: str) -> tuple[int, str]:
    output = sh(f'timeout 25 nvidia-smi {query} --format=csv,noheader,nounits 2>&1; echo "$?"')
    text, _, code = output.rstrip().rpartition("\n")
    return int(code), text.strip()


def _number(cell: str, base: int = 10) -> int:
    try:
        return int(cell, base)
    except ValueError:  # [N/A], [Not Supported] and the like
        return 0


def _recovery(action: str) -> str:
    if action in ("None", "N/A") or action.startswith("["):
        return ""
    return REBOOT if "Reboot" in action else RESET if "Reset" in action and "Drain" not in action else DRAIN


def _card(line: str, fields: list[str]) -> CardState:
    index, uuid, *cells = line.split(", ")
    row, name = dict(zip(fields, cells, strict=False)), ", ".join(cells[len(fields) :])
    is_mute = row.get("memory.used") == "[Unknown Error]" and cells.count("[Unknown Error]") > 2
    return CardState(
        Gpu(int(index), uuid * uuid.startswith("GPU-"), name, "".join(re.findall(r"\d", row.get("compute_cap", "")))),
        error=LOST if "GPU is lost" in line else NEEDS_RESET if "requires reset" in line else "",
        unreadable="Unknown Error" * is_mute if uuid.startswith("GPU-") else uuid.strip("[]"),
        recovery=_recovery(row.get("gpu_recovery_action", "None")),
        uncorrected_errors=_number(row.get(_ECC, "")),
        clock_events=_number(row.get(_CLOCKS, ""), 16),
        is_mig=row.get("mig.mode.current") == "Enabled",
        used_mib=_number(row.get("memory.used", "")),
    )


def _query(sh: Shell, fields: list[str], which: str = "") -> tuple[int, str, list[CardState]]:
    """Ask for these fields of the cards. Those that the driver is too old to know are taken out of `fields`."""
    while True:
        code, text = _run(sh, f"--query-gpu={','.join(['index', 'uuid', *fields, 'name'])}{which}")
        unknown = [field for field in fields if f'"{field}"' in text] if code == _BAD_ARGUMENT else []
        if not unknown:
            return code, text, [_card(line, fields) for line in text.splitlines() if re.match(r"\d+, \S.*, ", line)]
        fields.remove(unknown[0])


def _one_by_one(sh: Shell, fields: list[str]) -> list[CardState]:
    """Read each card by itself: with a lost card among those asked for, some drivers answer for none."""
    found: list[CardState] = []
    for number in range(_MOST_CARDS):
        _, text, answered = _query(sh, fields, f" --id={number}")
        if answered:
            found += answered
        elif not (said := _NO_HANDLE.search(text)):
            break
        elif "GPU is lost" in said[1]:
            found.append(silent_card(number, error=LOST))
        else:
            found.append(silent_card(number, unreadable=said[1].strip()))
    return found


def read_cards(sh: Shell) -> list[CardState]:
    """Read every card. Raises NoDriver."""
    fields = list(_OPTIONAL)
    code, text, found = _query(sh, fields)
    which = ""
    if _NO_HANDLE.search(text):
        found = _one_by_one(sh, fields)
        which = " --id=" + ",".join(str(card.gpu.number) for card in found if card.gpu.uuid)
    if code and not found:
        raise no_driver(" ".join(text.split())[-300:] or f"nvidia-smi exited with code {code}")
    remaps = {
        uuid: (pending in ("1", "Yes"), failed in ("1", "Yes"))
        for uuid, pending, failed in re.findall(r"(?m)^(GPU-\S+), (\S+), (\S+)$", _run(sh, _REMAPS + which)[1])
    }
    return [
        card._replace(remap_pending=pending, remap_failed=failed)
        for card in found
        for pending, failed in [remaps.get(card.gpu.uuid, (False, False))]
    ]


def computing(sh: Shell) -> list[tuple[str, int]]:
    """List the card's UUID and the pid of each process that computes on one."""
    text = _run(sh, "--query-compute-apps=gpu_uuid,pid")[1]
    return [(uuid, int(pid)) for uuid, pid in re.findall(r"(?m)^(GPU-\S+), (\d+)$", text)]
