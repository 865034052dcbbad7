"""In the style of the tutorials: no word on its command line says where it saves, or can make it resume."""

import argparse

import lightning
from tiny import Model

parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int)
devices = parser.parse_args().devices
lightning.seed_everything(0)
trainer = lightning.Trainer(max_epochs=4, **({"devices": devices} if devices else {}))
trainer.fit(Model())
