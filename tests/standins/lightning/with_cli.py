from lightning.pytorch.cli import LightningCLI
from tiny import Model

LightningCLI(Model, seed_everything_default=0)
