"""Lightning."""

from containerrun.trainers.base import Trainer


class Lightning(Trainer):
    name = "lightning"
