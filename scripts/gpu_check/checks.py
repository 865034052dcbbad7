"""Choosing the cards, and running every check on them."""

import os
import shutil
import time
import traceback
from argparse import Namespace
from collections.abc import Callable
from functools import partial

from containerrun.gpu import nvml
from containerrun.gpu.cards import visible
from gpu_check import reading_checks, smi
from gpu_check.program_checks import ProgramChecks
from gpu_check.results import Failed, Row, Skipped, format_row, shown, verdict
from gpu_check.smi import Card
from gpu_check.supplies import CONTAINER_RUNTIMES, Missing
from gpu_check.torch_checks import TorchChecks
from gpu_check.workspace import Workspace


def _free_cards(workspace: Workspace) -> list[Card]:
    """One or two of a kind. The last comes first, so that a rank that merely counts from 0 gets a wrong card."""
    listed = workspace.json("gpus")["gpus"]
    allowed = [gpu.uuid for gpu in visible(nvml.list_gpus(), os.environ.get("CUDA_VISIBLE_DEVICES"))]
    free = [gpu for gpu in reversed(listed) if reading_checks.is_free(gpu) and gpu["uuid"] in allowed]
    if not free:
        hidden = "CUDA_VISIBLE_DEVICES leaves it out"
        reasons = [f"\n  GPU {gpu['index']}: {gpu['holder'] or gpu['reason'] or hidden}" for gpu in listed]
        raise Missing("it takes only free cards, and there is none." + "".join(reasons))
    return [smi.card(gpu["uuid"]) for gpu in [gpu for gpu in free if gpu["name"] == free[0]["name"]][:2]]


def _outcome(name: str, check: Callable[[], str]) -> Row:
    try:
        return Row(name, "passed", check())
    except Skipped as reason:
        return Row(name, "skipped", str(reason))
    except Failed as reason:
        return Row(name, "FAILED", str(reason))
    except Exception:  # a surprise in one check must not cost the others their turn on the card
        return Row(name, "FAILED", traceback.format_exc(limit=-2))


def run_all(workspace: Workspace, options: Namespace) -> list[Row]:
    """Prints each row as it comes."""
    began = time.monotonic()
    try:
        cards = _free_cards(workspace)
    except Failed as reason:
        raise Missing(f"it cannot read the cards. {reason}") from None
    simulated, (driver, cuda) = cards[0].name.startswith("Simulated"), nvml.driver_versions()
    program = ProgramChecks(workspace, cards, simulated=simulated)
    torch = TorchChecks(workspace, cards, options.torch, simulated=simulated)
    checks: dict[str, Callable[[], str]] = {
        "health readings": lambda: reading_checks.health(cards),
        "the build's architecture": lambda: program.architecture(options.nvcc, cuda),
        'gpu_id_format = "uuid"': lambda: program.cards_of_ranks("uuid"),
        'gpu_id_format = "index"': lambda: program.cards_of_ranks("index"),
        **{
            f"indexes in {runtime}": partial(program.cards_in_container, runtime, getattr(options, runtime))
            for runtime in CONTAINER_RUNTIMES
            if shutil.which(runtime) or getattr(options, runtime)
        },
        "samples": lambda: reading_checks.samples(cards, program.working),
        "out of memory": program.out_of_memory,
        "an illegal address": program.illegal_address,
        "its Xid": program.xid,
        "out of memory in torch": torch.out_of_memory,
        "blame under NCCL": torch.blame,
        "a save on request": torch.save_on_request,
        "a hang under NCCL": lambda: torch.hang(options.stall_timeout),
        "the cards afterwards": lambda: reading_checks.left_as_found(workspace, cards),
    }
    numbers = " and ".join(f"GPU {card.number}" for card in cards)
    print(f"{numbers}: {cards[0].name}, driver {driver} (CUDA {cuda}){', SIMULATED' * simulated}\n")
    print(format_row("check", "result", "what was seen"), flush=True)
    rows = []
    for name, check in checks.items():
        rows.append(_outcome(name, check))
        print(shown(rows[-1], simulated=simulated), flush=True)
    print(f"\n{verdict(rows, simulated=simulated)} It took {time.monotonic() - began:.0f}s.")
    return rows
