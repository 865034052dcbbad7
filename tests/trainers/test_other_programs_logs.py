"""Logs of programs that no trainer knows. Those of Keras and MMEngine are real; the others follow their source."""

import json

import pytest
from support import wait_until

from containerrun.logs.divergence import Divergence
from containerrun.logs.lines import ProgressParser

FULL = "\x1b[32m━━━━\x1b[0m\x1b[37m\x1b[0m \x1b[1m0s\x1b[0m 6ms/step"
MMENGINE = "12/30 07:47:20 - mmengine - INFO -"
TIMM = "Time: 0.210s, 1219.05/s  (0.215s, 1190.70/s)  LR: 1.000e-02  Data: 0.011 (0.014)"
FAIRSEQ = "2030-01-02 03:04:05 | INFO |"
TITAN = "[rank0]:[titan] 2030-01-02 03:04:05,678 - root - INFO - \x1b[31m"
# Each line comes with its step, total, loss and validation loss, or with None if it must give nothing.
LOGS = {
    "Keras": [
        (f"\r\x1b[1m3/3\x1b[0m {FULL} - loss: 9.0", None),
        ("Epoch 2/5", None),
        (f"\r\x1b[1m1/4\x1b[0m {FULL} - loss: 1.5 - mae: 1.16\b\b\b", (5, 20, 1.5, None)),
        (f"\r\x1b[1m4/4\x1b[0m {FULL} - loss: 1.25 - mae: 1.28 - val_loss: 1.75 - val_mae: 1.18", (8, 20, 1.25, 1.75)),
        (f"\r\x1b[1m3/3\x1b[0m {FULL} - loss: 1.1416 - mae: 1.0006", None),
        ("Epoch 3/5", None),
        ("4/4 - 0s - 4ms/step - loss: 0.5 - mae: 0.7676 - val_loss: 0.75 - val_mae: 0.7168", (12, 20, 0.5, 0.75)),
        ("3/3 - 0s - 2ms/step - loss: 0.6248 - mae: 0.7169", None),
        ("Epoch 1/5", None),
        ("      7/Unknown 0s 2ms/step - loss: 0.5", (7, None, 0.5, None)),
        (" 2/10 [=====>........................] - ETA: 0s - loss: 0.5", (2, 50, 0.5, None)),
    ],
    "MMEngine": [
        (f"{MMENGINE} Epoch(train)  [2][10/20]  lr: 1.0e-02  eta: 0:00:00  loss: 0.25", (30, None, 0.25, None)),
        (f"{MMENGINE} Epoch(val) [2][10/10]    accuracy: 0.5000  loss: 0.3  time: 0.0005", None),
    ],
    "MMEngine by iterations": [
        (f"{MMENGINE} Iter(train) [10/20]  lr: 1.0e-02  time: 0.0031  loss: 0.5  loss_cls: 0.14", (10, 20, 0.5, None)),
        (f"{MMENGINE} Iter(test) [10/10]    eta: 0:00:00  loss: 0.3", None),
    ],
    "timm": [
        (f"Train: 2 [  50/200 ( 26%)]  Loss: 1.50 (1.75)  {TIMM}", (450, None, 1.5, None)),
        ("Test: [  24/48]  Time: 0.081 (0.093)  Loss:   1.300 ( 1.300)  Acc@1:  61.250 ( 61.250)", None),
        ("Test (EMA): [  24/48]  Time: 0.081 (0.093)  Loss:   1.300 ( 1.300)  Acc@1:  61.250 ( 61.250)", None),
    ],
    "PyTorch's word language model": [
        ("| epoch   3 |    10/   12 batches | lr 20.00 | ms/batch 66.94 | loss  6.25", (34, None, 6.25, None)),
        ("| end of epoch   3 | time: 10.03s | valid loss  6.50 | valid ppl   665.14", (None, None, None, 6.5)),
    ],
    "fairseq": [
        (
            f"{FAIRSEQ} train_inner | epoch 002:     99 / 1101 loss=8.5, nll_loss=7.9, ups=3.1, num_updates=1200, lr=1",
            (1200, None, 8.5, None),
        ),
        (
            f"{FAIRSEQ} valid | epoch 002 | valid on 'valid' subset | loss 7.5 | num_updates 2202 | best_loss 7.1",
            (2202, None, None, 7.5),
        ),
        (
            f'{FAIRSEQ} train_inner | {{"epoch": 3, "update": 2.089, "loss": "6.5", "num_updates": "2300"}}',
            (2300, None, 6.5, None),
        ),
    ],
    "torchtitan": [
        (f"{TITAN}step: 10  \x1b[32mloss:  7.5000  grad_norm:  1.2500  tps: 9,000  mfu: 1.70%", (10, None, 7.5, None)),
        (f"{TITAN}validate step: 10  \x1b[32mloss:  7.7500  memory:  1.39GiB(1.46%)", (10, None, None, 7.75)),
    ],
    "Megatron": [
        (" iteration        1/     200 | learning rate: 0.000E+00 | loss scale: 4294967296.0 | skipped:   1 |", None),
        (" iteration       20/     200 | lm loss: 2.500000E+00 | loss scale: 65536.0 |", (20, 200, 2.5, None)),
        (" validation loss at iteration 200 on test set | lm loss value: 2.5E+00 | lm loss PPL: 1.2E+01 |", None),
    ],
    "a count that goes on through the epochs": [
        ("epoch 0 step 10/40 loss 2", (10, None, 2, None)),
        ("epoch 1 step 20/40 loss 2", (20, 40, 2, None)),
    ],
    "a count that starts again under each heading": [
        ("--- Epoch 1 ---", None),
        ("[07/15 10:02:03] [600/600] loss 2", (600, None, 2, None)),
        ("--- Epoch 2 ---", None),
        ("[07/15 10:02:04] [100/600] loss 2", (100, None, 2, None)),
    ],
    "a single epoch": [("Epoch 1/1, step 10/40, loss 2", (10, 40, 2, None))],
}


@pytest.mark.parametrize("name", LOGS)
def test_what_each_line_gives(name):
    parser = ProgressParser()
    readings = [parser.read(line.encode()) for line, _ in LOGS[name]]
    assert [reading and reading[:4] for reading in readings] == [expected for _, expected in LOGS[name]]


@pytest.mark.parametrize(("skipped", "trained", "diverged"), [(20, 0, False), (20, 9, False), (50, 0, True)])
def test_the_steps_that_fp16_skips_at_first_are_not_divergence(skipped, trained, diverged):
    log = "{'eval_loss': 3.5}\n" + "{'loss': 0.0, 'grad_norm': inf}\n" * skipped
    divergence = Divergence()
    for reading in ProgressParser().read_all((log + "{'loss': 3.0, 'grad_norm': 1.5}\n" * trained).encode()):
        divergence.add(reading, None)
    assert bool(divergence.verdict(ended=False)) == diverged
    assert bool(divergence.verdict(ended=True)) == (not trained)


def test_status_counts_the_batches_of_pytorchs_examples_over_all_epochs(project):
    project.add_run("job", shell='for n in 1 2 3; do echo "| epoch   $n |    10/   12 batches | loss  6.25"; done')
    project.ok("up", "job")
    assert project.status()["progress"]["step"] == 34


def test_the_pace_does_not_slow_with_each_epoch_whose_count_starts_again(project):
    lines = project.write(project.root / "lines", "")
    project.add_run("job", shell=f"tail -n +1 -f {lines}")
    project.ok("up", "job", "-d")
    stored = project.run_dirs()[0] / ".containerrun/progress.json"

    def pace_after(loss, *steps):
        with lines.open("a") as file:
            file.write("".join(f"step {step} loss {loss}\n" for step in steps))
        wait_until(lambda: stored.exists() and json.loads(stored.read_text())["loss"] == loss, f"a loss of {loss}")
        return json.loads(stored.read_text()).get("seconds_per_step")

    pace_after(4, 5)
    assert pace_after(3, 10)
    assert pace_after(2, 5, 10) == pace_after(1, 5, 10)  # an epoch that is read at one look cannot be timed
