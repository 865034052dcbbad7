"""The ways in which the driver ends an attempt, one file each. A new one is a `Check` that the monitor lists."""

from abc import ABC, abstractmethod
from typing import NamedTuple

from containerrun.driver.stage import StageRun
from containerrun.record.states import Outcome


class Turn(NamedTuple):
    """What the checks are shown in one turn of the monitor's loop."""

    stages: list[StageRun]
    """The stages that have not ended, oldest first."""
    unreachable: dict[int, float]
    """The nodes that cannot be reached, and for how many seconds."""

    @property
    def stage_name(self) -> str | None:
        stages = [stage for stage in self.stages if not stage.stage.is_beside] or self.stages
        return next(filter(None, (stage.stage.public_name for stage in reversed(stages))), None)


class Check(ABC):
    @abstractmethod
    def look(self, turn: Turn) -> Outcome | None:
        """Return an outcome to end the attempt, or None to let it go on."""
