"""Judges a card's health by its readings. NVML and nvidia-smi both fill in a CardState."""

from typing import NamedTuple

from containerrun.gpu.cards import Gpu

CARD_XIDS = {
    46: "it has stopped processing",
    48: "a double-bit memory error",
    62: "its microcontroller has halted",
    64: "a memory row could not be remapped",
    74: "an NVLink error",
    79: "it has fallen off the bus",
    95: "an uncontained memory error",
    110: "a security fault",
    119: "its system processor does not answer",
    120: "an error in its system processor",
    136: "its NVLink could not be set up",
    140: "an unrecovered memory error",
    143: "it failed to initialize",
    155: "an NVLink error",
    156: "a part of it has been retired",
    158: "a fatal timeout",
}
PROGRAM_XIDS = (13, 31, 43, 45, 68)
"""The program's fault, or harmless. Tools disagree on those in neither table, so they only earn a warning."""
CONTAINED_XID = 94
"""A memory error that ends only the process that met it."""
LOST, NEEDS_RESET = "it is lost", "it needs a reset"
NO_ANSWERS = ("Unknown Error", "Timeout")
"""What most cards that have failed say to every question. Their Xid, such as 79 or 119, often reaches no listener."""
RESET, REBOOT, DRAIN = "reset", "reboot", "drain"
"""The recovery actions that a driver asks for. Before a drain, the work that is running may finish."""
_CONTAINING_ERRORS = ("80", "90", "100", "103")
"""The compute capabilities of the cards that can keep a memory error to one process."""
DESKTOP_MIB = 1024
"""A process that both computes and draws, in less memory than this, is a desktop's daemon."""
_SLOWDOWNS = {0x8: "a hardware slowdown", 0x40: "heat", 0x80: "the power brake"}


class CardState(NamedTuple):
    """A card and its readings. What it does not support reads as no fault. One that does not answer has no UUID."""

    gpu: Gpu
    error: str = ""
    """Why it does not work, such as LOST or NEEDS_RESET."""
    unreadable: str = ""
    """Any other error in reaching it, which proves nothing by itself."""
    recovery: str = ""
    uncorrected_errors: int = 0
    remap_failed: bool = False
    remap_pending: bool = False
    clock_events: int = 0
    is_mig: bool = False
    used_mib: int = 0
    xid: int = 0
    """The one for which it has been set aside."""
    kills_runs: bool = False
    """It has been set aside because runs die on it. That is no proof, so a run that is on it goes on."""

    @property
    def name(self) -> str:
        return f"GPU {self.gpu.number}"

    @property
    def _errors_are_contained(self) -> bool:
        """Tell whether the card has fenced off the memory that had errors, to replace it at its next reset."""
        return self.remap_pending and self.gpu.capability in _CONTAINING_ERRORS

    @property
    def fault(self) -> str:
        """Return the proof that the card is bad, if there is any."""
        errors = 0 if self._errors_are_contained else self.uncorrected_errors
        reasons = [
            self.xid and xid_fault(self.xid),
            self.error or {RESET: NEEDS_RESET, REBOOT: "its machine needs a reboot"}.get(self.recovery),
            errors and f"it has uncorrected memory errors (ECC count {errors})",
            self.remap_failed and "a memory row could not be remapped",
        ]
        return "; ".join(reason for reason in reasons if reason)

    @property
    def slowdown(self) -> str:
        return " and ".join(reason for bit, reason in _SLOWDOWNS.items() if self.clock_events & bit)

    @property
    def warning(self) -> str:
        reasons = [
            self.uncorrected_errors and self._errors_are_contained and "it has contained a memory error",
            self.remap_pending and "a memory row will be remapped at its next reset",
            self.slowdown and f"it is slowed by {self.slowdown}",
        ]
        return "; ".join(reason for reason in reasons if reason)

    def why_unusable(self, check_health: bool = True) -> str:
        if self.fault and (check_health or not self.gpu.uuid):
            return self.fault
        if self.recovery == DRAIN and check_health:
            return "its driver asks that no new work is started on it before a reset"
        if self.kills_runs and check_health:
            return "three runs in a row died on it at once, while the same code trained on another card"
        if self.unreadable:
            return f"it cannot be read ({self.unreadable})"
        return "it is in MIG mode, so it is not a whole card" if self.is_mig else ""


def xid_fault(xid: int) -> str:
    return f"it reported Xid {xid}" + (f" ({CARD_XIDS[xid]})" if xid in CARD_XIDS else "")


def silent_card(number: int, *, error: str = "", unreadable: str = "") -> CardState:
    return CardState(Gpu(number, "", "[N/A]", ""), error, unreadable)


def judged_together(found: list[CardState]) -> list[CardState]:
    """Add what only a machine's other cards can tell of each one."""
    if any(card.recovery == REBOOT for card in found):
        found = [card._replace(recovery=REBOOT) for card in found]
    if all(card.unreadable or card.error for card in found):
        return found  # it may be the driver, or our own right to the cards
    return [
        card._replace(error=f"it does not answer ({card.unreadable}), while the other cards do")
        if card.unreadable in NO_ANSWERS
        else card
        for card in found
    ]


def card_of(gpu: Gpu, found: list[CardState]) -> CardState | None:
    """Find the reading of a card that we took earlier. One that does not answer is known only by its index."""
    named = [card for card in found if card.gpu.uuid == gpu.uuid]
    silent = [card for card in found if not card.gpu.uuid and card.gpu.number == gpu.number]
    # A driver may stop listing a card that has fallen off the bus.
    gone = [CardState(gpu, LOST)] if found and all(card.gpu.uuid for card in found) else []
    return next((card._replace(gpu=gpu) for card in named + silent + gone), None)
