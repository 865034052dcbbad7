"""The launchers, by the names that runs.toml gives them."""

from containerrun.launchers.base import Launcher, Once, PerNode
from containerrun.launchers.llmc import LlmcLauncher
from containerrun.launchers.torch import Accelerate, Torchrun

LAUNCHERS: dict[str, Launcher] = {
    "per-rank": Launcher(),
    "per-node": PerNode(),
    "once": Once(),
    "llmc": LlmcLauncher(),
    "torchrun": Torchrun(),
    "accelerate": Accelerate(),
}
