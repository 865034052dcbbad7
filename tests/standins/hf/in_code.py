"""In the style of the tutorials: no word on its command line says where it saves, or can make it resume."""

import argparse

from tiny import Faults, Model, data
from transformers import Trainer, TrainingArguments

argparse.ArgumentParser().parse_args()
args = TrainingArguments("results", max_steps=20, save_steps=5, learning_rate=0.01, use_cpu=True)
Trainer(Model(), args, train_dataset=data(64), callbacks=[Faults()]).train()
