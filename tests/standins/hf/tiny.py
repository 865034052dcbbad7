"""A tiny model and its data for the real Hugging Face Trainer, with the faults that FAULT=KIND:STEP asks for."""

import hashlib
import os
import signal

import torch
from transformers import TrainerCallback

KIND, _, STEP = os.environ.get("FAULT", "").partition(":")


def due(kind, step):
    return kind == KIND and step == int(STEP)


def die_once():
    if os.environ["CR_ATTEMPT"] == "1":
        os.kill(os.getpid(), signal.SIGKILL)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.1), torch.nn.Linear(8, 3))
        self.step = 0

    def forward(self, x, labels):
        if self.training and due("masked", self.step):
            labels = torch.full_like(labels, -100)
        return {"loss": torch.nn.functional.cross_entropy(self.layers(x), labels)}


def data(count):
    points = torch.randn(count, 4, generator=torch.Generator().manual_seed(count))
    return [{"x": x, "labels": x[:3].argmax()} for x in points]


class Faults(TrainerCallback):
    def on_step_begin(self, args, state, control, model, **_):
        model.step = step = state.global_step + 1
        if due("kill", step) and args.process_index == args.world_size - 1:
            die_once()
        if due("nan", step):
            model.layers[0].weight.data.fill_(float("nan"))
        if due("save", step) and args.process_index == 0:

            def save_half(path):
                with open(path, "w") as file:
                    file.write(f'{{\n  "global_step": {step},\n')
                die_once()

            if os.environ["CR_ATTEMPT"] == "1":
                state.save_to_json = save_half

    def on_train_end(self, args, state, control, model, **_):
        digest = hashlib.sha256(b"".join(weight.detach().numpy().tobytes() for weight in model.parameters()))
        print(f"\ndone: world size {args.world_size}, weights {digest.hexdigest()[:16]}")
