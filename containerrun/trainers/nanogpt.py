"""nanoGPT."""

from containerrun.trainers.base import Trainer


class NanoGpt(Trainer):
    name = "nanogpt"
