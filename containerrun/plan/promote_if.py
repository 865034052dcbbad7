"""The condition of `promote_if`."""

from containerrun.config.placeholders import Scope

NAMES = ("val_loss", "initial_val_loss", "previous_val_loss")


def check(condition: str) -> None:
    Scope({}, dict(zip(NAMES, (1.0, 2.0, 3.0), strict=True)), {}).evaluate(condition)
