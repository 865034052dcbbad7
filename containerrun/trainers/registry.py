"""Lists the trainers and launchers by the names that runs.toml gives them."""

from containerrun.launchers.base import Launcher, Once, Own, PerNode
from containerrun.launchers.torch import Accelerate, Torchrun
from containerrun.trainers.base import Trainer
from containerrun.trainers.hf import HuggingFace
from containerrun.trainers.lightning import Lightning
from containerrun.trainers.llmc.flags import LlmcLauncher
from containerrun.trainers.llmc.trainer import Llmc
from containerrun.trainers.nanochat import Nanochat
from containerrun.trainers.nanogpt import NanoGpt

TRAINERS = {trainer.name: trainer for trainer in (Llmc(), HuggingFace(), Lightning(), NanoGpt(), Nanochat(), Trainer())}
LAUNCHERS: dict[str, Launcher] = {
    "per-rank": Launcher(),
    "own": Own(),
    "per-node": PerNode(),
    "once": Once(),
    "llmc": LlmcLauncher(),
    "torchrun": Torchrun(),
    "accelerate": Accelerate(),
}
