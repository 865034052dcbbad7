"""The Hugging Face Trainer."""

from containerrun.trainers.base import Trainer


class HuggingFace(Trainer):
    name = "hf"
