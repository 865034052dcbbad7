"""containerrun's readings of the cards, against nvidia-smi's."""

import re
import time
from collections.abc import Callable
from contextlib import AbstractContextManager
from statistics import median

from containerrun.gpu import nvml
from containerrun.gpu import smi as over_ssh
from containerrun.gpu.health import CardState
from gpu_check import smi
from gpu_check.results import require
from gpu_check.smi import Card
from gpu_check.supplies import capture
from gpu_check.workspace import Run, Workspace

# The two never read at the same moment. A field may lie outside nvidia-smi's range by so much, plus this share.
_SLACK = {
    "utilization.gpu": (15, 0.0),
    "memory.used": (32, 0.0),
    "memory.total": (1, 0.0),
    "power.draw": (5, 0.15),
    "temperature.gpu": (3, 0.0),
}
_FIELDS = ("timestamp", "index", "name", *_SLACK)
_READINGS = 4


def _rows(lines: list[str], card: Card) -> list[dict[str, str]]:
    rows = (dict(zip(_FIELDS, line.split(", "), strict=False)) for line in lines)
    return [row for row in rows if len(row) == len(_FIELDS) and row["index"] == str(card.number)]


def _numbers(cells: list[str]) -> list[float]:
    return [float(cell.split()[0]) for cell in cells if cell[0].isdigit()]


def _shape(cell: str) -> str:
    return re.sub(r"\d+", "0", cell) if cell[0].isdigit() else "unknown"


def differences(ours: list[dict[str, str]], theirs: list[dict[str, str]]) -> list[str]:
    """Between two series of one card's samples, which were taken over the same seconds."""
    found = []
    for name in _FIELDS:
        mine, witnessed = [row[name] for row in ours], [row[name] for row in theirs]
        agrees = bool(set(map(_shape, mine)) & set(map(_shape, witnessed)))
        if name == "name":
            agrees = mine[0] == witnessed[0]
        elif agrees and name in _SLACK and _numbers(mine) and (values := _numbers(witnessed)):
            slack = _SLACK[name][0] + _SLACK[name][1] * max(values)
            agrees = min(values) - slack <= median(_numbers(mine)) <= max(values) + slack
        if not agrees:
            found.append(f"{name} is {mine[-1]} in our samples, and {witnessed[-1]} in nvidia-smi")
    return found


def samples(cards: list[Card], working: Callable[[], AbstractContextManager[Run]]) -> str:
    uuids = [card.uuid for card in cards]
    with working() as run:
        earlier, theirs = run.text("gpu_metrics.csv").count("\n"), []

        def ours() -> list[str]:
            return run.text("gpu_metrics.csv").split("\n")[earlier:-1]

        def has_enough() -> bool:
            theirs.extend(smi.query(",".join(_FIELDS), uuids, form="csv"))
            return all(len(_rows(lines, card)) >= _READINGS for lines in (ours(), theirs) for card in cards)

        require(run.reaches(has_enough), f"gpu_metrics.csv got too few samples:\n{run.said}")
        taken, header = ours(), run.text("gpu_metrics.csv").partition("\n")[0]
        # Anyone's `up` must see that the cards are busy, even where the claim is out of sight, as from a container.
        listed = {line.split(", ")[0] for line in smi.query("gpu_uuid,pid", uuids, "compute-apps")} & set(uuids)
        seen = set(nvml.compute_processes([gpu for gpu in nvml.list_gpus() if gpu.uuid in uuids]))
    require(header == theirs[0], f"our header is {header!r}, and nvidia-smi's is {theirs[0]!r}")
    found = [
        f"GPU {card.number}: {it}" for card in cards for it in differences(_rows(taken, card), _rows(theirs, card))
    ]
    require(not found, "\n".join(found))
    require(listed <= seen or "idle" in run.text("rank0.log"), f"we see no process on {listed - seen}")
    mine, witnessed = (", ".join(_rows(lines, cards[0])[-1][name] for name in _SLACK) for lines in (taken, theirs))
    idle = "\nThe cards were idle, for want of the CUDA program" * ("idle" in run.text("rank0.log"))
    return f"ours:       {mine}\nnvidia-smi: {witnessed}{idle}"


def _witnessed(card: Card) -> dict[str, object]:
    """By the names of `_comparable`, less what the card or the driver does not report."""

    def read(name: str, meaning: Callable[[str], object], subject: str = "gpu") -> object:
        return None if (text := smi.field(name, card.uuid, subject)) is None else meaning(text)

    def is_yes(text: str) -> bool:
        return text not in ("0", "No")

    found = {
        "index": card.number,
        "name": card.name,
        "capability": card.capability or None,
        "ECC errors": read("ecc.errors.uncorrected.volatile.total", int),
        "pending remap": read("remapped_rows.pending", is_yes, "remapped-rows"),
        "failed remap": read("remapped_rows.failure", is_yes, "remapped-rows"),
        "MIG": read("mig.mode.current", lambda text: text == "Enabled"),
        "slowdown": read("clocks_throttle_reasons.active", lambda text: bool(int(text, 16) & 0xC8)),
        "recovery action": read("gpu_recovery_action", lambda text: text != "None"),
    }
    return {name: value for name, value in found.items() if value is not None}


def _comparable(state: CardState) -> dict[str, object]:
    return {
        "index": state.gpu.number,
        "name": state.gpu.name,
        "capability": state.gpu.capability,
        "ECC errors": state.uncorrected_errors,
        "pending remap": state.remap_pending,
        "failed remap": state.remap_failed,
        "MIG": state.is_mig,
        "slowdown": bool(state.slowdown),
        "recovery action": bool(state.error),
    }


def health(cards: list[Card]) -> str:
    """Both of containerrun's ways to read a card: NVML, and the nvidia-smi parser that it uses for `hosts`."""
    readers = {"NVML": nvml.read_cards(), "`hosts`": over_ssh.read_cards(lambda line: capture("sh", "-c", line)[1])}
    for card in cards:
        theirs = _witnessed(card)
        for reader, states in readers.items():
            found = [state for state in states if state.gpu.uuid == card.uuid]
            require(found, f"the reading for {reader} lacks GPU {card.number}")
            ours = _comparable(found[0])
            wrong = [f"{name} is {ours[name]}, not {value}" for name, value in theirs.items() if ours[name] != value]
            require(not wrong, f"GPU {card.number}, as read for {reader}: {'; '.join(wrong)}")
    unreported = f". nvidia-smi gives no {', '.join(lacking)}" if (lacking := sorted(ours.keys() - theirs)) else ""
    return f"NVML and the reader for `hosts` agree with nvidia-smi on {', '.join(theirs)}{unreported}"


def left_as_found(workspace: Workspace, cards: list[Card]) -> str:
    deadline = time.monotonic() + 15
    while True:
        listed = [gpu for gpu in workspace.json("gpus")["gpus"] if gpu["index"] in [card.number for card in cards]]
        left = [f"GPU {gpu['index']}: {gpu['holder'] or gpu['reason']}" for gpu in listed if not is_free(gpu)]
        if not left or time.monotonic() > deadline:
            break
        time.sleep(1)
    require(len(listed) == len(cards) and not left, "\n".join(left) or "a card has gone")
    return "they are free and healthy, as before"


def is_free(gpu: dict[str, object]) -> bool:
    """Of an entry of `gpus --json`."""
    return bool(gpu["usable"] and not gpu["holder"])
