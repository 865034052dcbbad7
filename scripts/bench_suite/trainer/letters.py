"""Trains a small network to guess the next letter of the Python manual's text, with AdamW. It needs only NumPy.

letters.py LEARNING_RATE WEIGHT_DECAY WARMUP_STEPS FINAL_LR_FRAC
"""

import math
import sys
import time
from pydoc_data.topics import topics

import numpy as np

STEPS, VAL_EVERY, STEP_SECONDS = 200, 20, 0.05
BATCH, CONTEXT, WIDTH, HIDDEN, LETTERS = 128, 4, 16, 128, 128

rate, decay, warmup, final = map(float, sys.argv[1:])
text = np.frombuffer(" ".join(" ".join(topics.values()).split()).encode("ascii", "replace"), np.uint8)
dice = np.random.default_rng(0)
windows = np.lib.stride_tricks.sliding_window_view(text, CONTEXT + 1)
training, held_out = np.split(windows, [len(windows) * 9 // 10])
validation = held_out[:: len(held_out) // 4096]
shapes = {(LETTERS, WIDTH): 1, (CONTEXT * WIDTH, HIDDEN): (CONTEXT * WIDTH) ** -0.5, (HIDDEN, LETTERS): 0.02}
weights = [dice.normal(0, scale, shape).astype(np.float32) for shape, scale in shapes.items()]
means, squares = ([np.zeros_like(one) for one in weights] for _ in range(2))


def forward(batch):
    inputs = weights[0][batch[:, :-1]].reshape(len(batch), -1)
    hidden = np.maximum(inputs @ weights[1], 0)
    scores = hidden @ weights[2]
    scores -= scores.max(axis=1, keepdims=True)
    logs = scores - np.log(np.exp(scores).sum(axis=1, keepdims=True))
    return -logs[np.arange(len(batch)), batch[:, -1]].mean(), inputs, hidden, logs


def gradients(batch, inputs, hidden, logs):
    at_scores = (np.exp(logs) - np.eye(LETTERS, dtype=np.float32)[batch[:, -1]]) / BATCH
    at_hidden = (at_scores @ weights[2].T) * (hidden > 0)
    at_letters = np.zeros_like(weights[0])
    np.add.at(at_letters, batch[:, :-1], (at_hidden @ weights[1].T).reshape(BATCH, CONTEXT, WIDTH))
    return at_letters, inputs.T @ at_hidden, hidden.T @ at_scores


for step in range(1, STEPS + 1):
    time.sleep(STEP_SECONDS)
    loss, *kept = forward(batch := training[dice.integers(len(training), size=BATCH)])
    cosine = (1 + math.cos(math.pi * (step - warmup) / (STEPS - warmup))) / 2
    now = rate * (step / warmup if step < warmup else final + (1 - final) * cosine)
    for weight, mean, square, gradient in zip(weights, means, squares, gradients(batch, *kept), strict=True):
        mean += 0.1 * (gradient - mean)
        square += 0.05 * (gradient**2 - square)
        weight -= now * (mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.95**step)) + 1e-8) + decay * weight)
    print(f"step {step}/{STEPS} loss {loss:.4f}", f"val_loss {forward(validation)[0]:.4f}" * (step % VAL_EVERY == 0))
