"""Trains with real Hugging Face or Lightning, with dropout and shuffling, and notes each batch and the last weights.

Usage: train.py CASE, such as hf-noisy-accumulate. Its steps are slow for as long as the file $SLOW exists.
"""

import os
import random
import sys
import time
import zlib
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, IterableDataset

if any(word.startswith("hf") for word in sys.argv):
    from transformers import EarlyStoppingCallback, Trainer, TrainerCallback, TrainingArguments
if any(word.startswith("lightning") for word in sys.argv):
    import lightning
    from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
torch.set_num_threads(1)


class Rows(Dataset):
    def __init__(self, count, noisy=False):
        self.rows, self.noisy = torch.randn(count, 5, generator=torch.Generator().manual_seed(count)), noisy

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        row = self.rows[index] + (torch.rand(5) + random.random() if self.noisy else 0)
        return {"x": row[:4], "labels": row[4:]}


class Stream(IterableDataset):
    def __init__(self, count, seeded=True):
        self.rows, self.seeded = Rows(count), seeded

    def __iter__(self):
        order = list(range(len(self.rows)))
        (random if self.seeded else random.SystemRandom()).shuffle(order)
        return (self.rows[index] for index in order)


def network():
    return torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))


def note(seen, x):
    with open(f"seen{os.environ.get('RANK', 0)}", "a") as file:
        file.write(f"{seen} {zlib.crc32(x.numpy().tobytes())}\n")


def data(options):
    count = (400 if "endless" in options else 44 if "long" in options else 10) * int(os.environ.get("WORLD_SIZE", 1))
    if options & {"stream", "unseeded"}:
        return Stream(count, "unseeded" not in options)
    return Rows(count, "noisy" in options)


def hf(options, at_step):
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = network()

        def forward(self, x, labels):
            if self.training:
                note(trainer.state.global_step, x)
            return {"loss": (self.net(x) - labels).square().mean()}

    class Steps(TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            at_step(state.global_step)

    settings = {"num_train_epochs": 2, "save_strategy": "no", "eval_strategy": "epoch"}
    for option, more in {
        "accumulate": {"gradient_accumulation_steps": 2},
        "steps": {"max_steps": 8},
        "stream": {"max_steps": 12},
        "unseeded": {"max_steps": 4},
        "own": {"save_strategy": "steps", "save_steps": 3, "save_total_limit": 1},
        "epochs": {"save_strategy": "epoch", "save_total_limit": 2},
        "weights": {"save_only_model": True},
        "workers": {"dataloader_num_workers": 2},
        "persistent": {"dataloader_num_workers": 1, "dataloader_persistent_workers": True, "num_train_epochs": 3},
        "best": {"eval_strategy": "steps", "eval_steps": 1, "load_best_model_at_end": True, "learning_rate": 0.3},
    }.items():
        settings |= more if option in options else {}
    common = {"per_device_train_batch_size": 2, "use_cpu": True, "report_to": [], "disable_tqdm": True}
    args = TrainingArguments("out", **{"learning_rate": 0.05, **common, **settings})
    callbacks = [Steps(), *([EarlyStoppingCallback(3)] if "early" in options else [])]
    trainer = Trainer(Model(), args, train_dataset=data(options), eval_dataset=Rows(4), callbacks=callbacks)
    trainer.train()
    return trainer.model


def lightning_(options, at_step):
    workers = {"num_workers": 2 if "workers" in options else int("persistent" in options)}
    workers["persistent_workers"] = "persistent" in options
    shuffled = {} if options & {"stream", "unseeded"} else {"shuffle": True}
    if "generator" in options:
        shuffled["generator"] = torch.Generator().manual_seed(1)

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = network()

        def on_train_epoch_start(self):
            self.scale = 1 + self.current_epoch + random.random()

        def training_step(self, batch, index):
            note(self.global_step, batch["x"])
            return (self.net(batch["x"]) - batch["labels"]).square().mean() * self.scale

        def on_train_batch_end(self, *_):
            at_step(self.global_step)

        def validation_step(self, batch, index):
            self.log("val_loss", (self.net(batch["x"]) - batch["labels"]).square().mean(), sync_dist=True)

        def train_dataloader(self):
            return DataLoader(data(options), 2, **shuffled, **workers)

        def val_dataloader(self):
            return DataLoader(Rows(4), 2, **workers)

        def configure_optimizers(self):
            optimizer = torch.optim.Adam(self.parameters(), 0.05)
            if "plateau" in options:
                plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0, threshold=0.9, factor=0.5)
                return [optimizer], [{"scheduler": plateau, "monitor": "val_loss"}]
            return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]

    settings = {"max_epochs": 2, "enable_checkpointing": False}
    for option, more in {
        "accumulate": {"accumulate_grad_batches": 2},
        "steps": {"max_steps": 8},
        "often": {"val_check_interval": 3},
        "plateau": {"max_epochs": 3},
        "persistent": {"max_epochs": 3},
        "reload": {"reload_dataloaders_every_n_epochs": 1},
        "own": {"enable_checkpointing": True, "callbacks": [ModelCheckpoint("out", every_n_train_steps=3)]},
        "epochs": {"enable_checkpointing": True, "callbacks": [ModelCheckpoint("out")]},
        "best": {"enable_checkpointing": True, "callbacks": [ModelCheckpoint(monitor="step", every_n_train_steps=1)]},
        "early": {"max_epochs": 9, "callbacks": [EarlyStopping("val_loss", min_delta=9, patience=1)]},
    }.items():
        settings |= more if option in options else {}
    model = Model()
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(accelerator="cpu", **quiet, **settings).fit(model)
    return model


def main(case, at_step):
    kind, *options = case.split("-")
    torch.manual_seed(0)
    random.seed(0)
    model = (hf if kind == "hf" else lightning_)(set(options), at_step)
    Path("weights").write_text(str([weight.tolist() for weight in model.parameters()]))


if __name__ == "__main__":
    main(sys.argv[1], lambda step: time.sleep(0.2 * os.path.exists(os.environ.get("SLOW", ""))))
