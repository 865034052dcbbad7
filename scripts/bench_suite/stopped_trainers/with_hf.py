"""A stock Hugging Face script. Only the peers give it options."""

import argparse
from pathlib import Path

import device
from transformers import Trainer, TrainerCallback, TrainingArguments


class Stamps(TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        device.stamp("step", state.global_step)


parser = argparse.ArgumentParser()
parser.add_argument("--save_steps", type=int, default=500, help="Hugging Face's own default")
parser.add_argument("--resume_newest", action="store_true")
options = parser.parse_args()
whole = [file.parent for file in Path("results").glob("*/trainer_state.json") if file.read_text().endswith("}\n")]
newest = max(whole, key=lambda folder: int(folder.name.split("-")[1]), default=None) if options.resume_newest else None

args = TrainingArguments("results", save_steps=options.save_steps, use_cpu=True)
trainer = Trainer(device.Net(), args, train_dataset=[{"x": x} for x in device.examples()], callbacks=[Stamps()])
trainer.train(resume_from_checkpoint=newest and str(newest))
