"""nanochat."""

from containerrun.trainers.base import Trainer


class Nanochat(Trainer):
    name = "nanochat"
