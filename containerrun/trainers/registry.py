"""The trainers, by the names that runs.toml gives them."""

from containerrun.trainers.base import Trainer
from containerrun.trainers.hf import HuggingFace
from containerrun.trainers.lightning import Lightning
from containerrun.trainers.llmc import Llmc
from containerrun.trainers.nanochat import Nanochat
from containerrun.trainers.nanogpt import NanoGpt

TRAINERS: dict[str, Trainer] = {
    trainer.name: trainer for trainer in (Trainer(), Llmc(), HuggingFace(), Lightning(), NanoGpt(), Nanochat())
}
