"""Holds back Ctrl-C and SIGTERM while a run is being launched, until someone is there to stop it."""

import signal

_held: list[int] = []


def hold() -> None:
    # Handlers, not a signal mask, which the driver and the ranks would inherit.
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _keep)


def _keep(number: int, _: object) -> None:
    _held.append(number)


def release() -> None:
    """Deliver what was held. The caller has set its own handler for SIGTERM."""
    if signal.getsignal(signal.SIGINT) is _keep:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if _held:
        number = signal.SIGTERM if signal.SIGTERM in _held else signal.SIGINT
        _held.clear()
        signal.raise_signal(number)
