"""In the style of the transformers examples."""

import os

from tiny import Faults, Model, data
from transformers import HfArgumentParser, Trainer, TrainingArguments

(args,) = HfArgumentParser(TrainingArguments).parse_args_into_dataclasses()
trainer = Trainer(Model(), args, train_dataset=data(64), eval_dataset=data(40), callbacks=[Faults()])
trainer.train(resume_from_checkpoint=None if os.environ.get("IGNORE_CHECKPOINT") else args.resume_from_checkpoint)
trainer.evaluate()
