"""The generic reader: which lines are training, and what they say."""

import pytest

from containerrun.logs.lines import LineReader, ProgressParser, Reading

BAR = "50%|#####     | 5/10 [00:20<00:20,  5.00it/s"
READ = {
    "iter 7: loss 2.5000, time 512.25ms, mfu 31.50%": Reading(7, None, 2.5, metrics={"mfu": 31.5}),
    "iter 0: loss 2.5000, time 512.25ms, mfu -100.00%": Reading(0, None, 2.5),
    "step 250: train loss 2.5000, val loss 2.7500": Reading(250, None, 2.5, 2.75),
    "7 | loss 2.5000 | lr 4.000000e-04 | 88.20ms | mfu 9.10%": Reading(7, None, 2.5, metrics={"lr": 4e-4, "mfu": 9.1}),
    "step:7/200 val_loss:2.5000 train_time:5120ms step_avg:41.00ms": Reading(7, 200, val_loss=2.5),
    "step:8/200 train_time:5120ms step_avg:nanms": Reading(8, 200),
    "step:8/200 train_loss:2.5000 train_time:5120ms step_avg:nanms": Reading(8, 200, 2.5),
    "[titan] 2030-01-02 03:04:05,678 - INFO - step:  7  loss:  2.50000  grad_norm:  1.2500  memory:  8.2GiB(9.5%)"
    "  tps: 9,000  tflops: 52.1  mfu: 16.70%": Reading(7, None, 2.5, metrics={"grad_norm": 1.25, "mfu": 16.7}),
    "Epoch 1 | iter 28 step 7 | loss train: 2.500, val: n/a | iter time: 210.00 ms (step)": Reading(7, None, 2.5),
    "Epoch 1 | iter 28 step 7 | loss train: 2.500, val: 2.750 | iter time: 210.00 ms": Reading(7, None, 2.5, 2.75),
    " [2030-01-02 03:04:05] iteration        7/     200 | consumed samples: 6400 | learning rate: 1.0E-04 | lm loss: "
    "2.500000E+00 | loss scale: 1.0 | grad norm: 1.250 | params norm: 9.0 | number of nan iterations:   0 |": Reading(
        7, 200, 2.5, metrics={"lr": 1e-4, "grad_norm": 1.25}
    ),
    " validation loss at iteration 100 | lm loss value: 2.500000E+00 | lm loss PPL: 1.2E+01 |": Reading(
        100, val_loss=2.5
    ),
    "step    7/500 | loss 2.500000 (+nanz)| norm 1.2500 (+nanz)| lr 6.00e-04 | 41.0% bf16 MFU | 123 tok/s": Reading(
        7, 500, 2.5, None, 123, {"grad_norm": 1.25, "lr": 6e-4, "mfu": 41}
    ),
    f"Steps:  {BAR}, lr=0.0001, step_loss=2.5]": Reading(5, 10, 2.5, metrics={"lr": 1e-4}),
    f"Epoch 3: {BAR}, v_num=0, train_loss_step=2.5, train_loss_epoch=9]": Reading(5, None, 2.5),
    "run=test model=gpt global_step=1,200 best_loss=inf loss=2.5 aux_loss=9": Reading(1200, None, 2.5),
    "12/25/2030 03:04:05 INFO loss=2.5 step=7": Reading(7, None, 2.5),
    "step=7 split=val loss=2.5": Reading(7, val_loss=2.5),
    '{"step": 7, "train/loss": 2.5, "val/loss": 2.75, "lr": 1e-3}': Reading(7, None, 2.5, 2.75, metrics={"lr": 1e-3}),
    "{'loss': '2.5', 'grad_norm': '1.25', 'learning_rate': '2e-05', 'epoch': '1'}": Reading(
        loss=2.5, metrics={"grad_norm": 1.25, "lr": 2e-5}
    ),
    "Epoch [1/5], Step [100/600], Loss: 2.5000": Reading(100, None, 2.5),
    "Train Epoch: 1 [640/60000 (1%)]\tLoss: 2.500000": Reading(640, None, 2.5),
    "Epoch 2/5 - loss: 2.5 - val_loss: 2.75": Reading(2, 5, 2.5, 2.75),
    "step 7 of 9, loss tensor(2.5000, device='cuda:0')": Reading(7, 9, 2.5),
    "step 7 hellaswag 0.2500": Reading(7, metrics={"hellaswag": 0.25}),
}
PASSED_OVER = [
    "step 7 | best_loss inf",
    "step 7 | best val loss: inf",
    "New best model at step 7, loss 2.5",
    "Resuming from step 7 (loss 2.5)",
    "iteration 7/200 | loss scale: 65536.0 |",
    "[INFO] OVERFLOW! Rank 0 Skipping step. Attempted loss scale: 65536, reducing to 32768",
    "step=7 loss_scale=inf",
    "  min_loss_scale .................................. 1.0",
    "Namespace(lr=0.001, step=1, loss=1.0)",
    "{'max_steps': 100, 'loss': 'mse', 'learning_rate': 0.001, 'val_loss_every': 125}",
    "| val_loss_every        | 20                                                 |",
    "| run hellaswag         | 1                                                  |",
    "    loss = 0.0",
    "{'train_runtime': 3.1, 'train_loss': 2.5, 'epoch': 1.0}",
    "Test set: Average loss: 0.0300, Accuracy: 9900/10000 (99%)",
    "eval step 3/10 loss nan",
    "4 packets transmitted, 0% packet loss, time 3004ms",
    "Step 2/5 : RUN make",
    "And at step 5 the loss 3 ships took was great",
    f"Loading weights: {BAR}]",
    f"Loading checkpoint shards: {BAR}]",
    f"Fetching 10 files: {BAR}]",
    f"Map (num_proc=4): {BAR}]",
    "Preparing: 50%|#####     | 5/10 [00:20<00:20,  5.00 examples/s]",
]


@pytest.mark.parametrize("line", READ)
def test_the_usual_shapes(line):
    assert ProgressParser().read(line.encode()) == READ[line]


@pytest.mark.parametrize("line", [line for line, reading in READ.items() if reading.loss])
def test_a_nan_is_read_in_each_shape(line):
    for written in ("2.500000E+00", "2.500000", "2.50000", "2.5000", "2.500", "2.5"):
        line = line.replace(written, "NaN")
    assert ProgressParser().read(line.encode()).diverged


@pytest.mark.parametrize("line", PASSED_OVER)
def test_what_is_not_training(line):
    assert ProgressParser().read(line.encode()) is None


@pytest.mark.parametrize("at_once", [True, False])
def test_a_generated_sample_is_not_read(at_once):
    lines = ["step 1 loss 3", "generating:", "---", "step 9 loss nan", "", "val loss inf", "---", "step 2 loss 2"]
    lines += ["generating:", "step 3 loss 1", "---", "step 4 loss 1"]
    parser, pieces = ProgressParser(), ["\n".join(lines)] if at_once else lines
    assert [reading.step for piece in pieces for reading in parser.skim(f"{piece}\n".encode())] == [1, 2, 3, 4]


def test_other_groups_of_a_regex_are_metrics():
    parser = ProgressParser(r"acc (?P<accuracy>\S+)(?: f1 (?P<f1>\S+))?")
    assert parser.read(b"step 1 loss 2 lr 0.5 acc 91%") == Reading(1, None, 2, metrics={"lr": 0.5, "accuracy": 91})
    assert parser.read(b"acc 0.5 f1 0.25") == Reading(metrics={"accuracy": 0.5, "f1": 0.25})
    assert parser.read(b"acc unknown") is None


def test_a_skim_keeps_the_order_and_every_change_of_shape():
    seen = []

    class Recorder(LineReader):
        def read(self, line):
            seen.append(line)

    lines = [f"step {step} | loss {1 / step}" for step in range(1, 3000)]
    lines[1000], lines[2000] = "val loss 2", "step 2001 | loss nan"
    list(ProgressParser(reader=Recorder([])).skim("\n".join(lines).encode()))
    assert seen == [line for line in lines if line in set(seen)]
    assert {lines[at] for at in (0, 999, 1000, 1001, 1999, 2000, 2001, -1)} <= set(seen)
    assert len(seen) < 200


@pytest.mark.parametrize("filler", ["1", "1,", "1/", "1 ", "a ", "a=b ", "%|", "loss ", "step 1 ", " ", "é", "1e", "."])
def test_a_hostile_line_is_read_in_passing(filler):
    text = f"{filler * 60_000} loss\nstep 1 loss 2\n".encode()
    assert list(ProgressParser().read_all(text))[-1] == Reading(1, None, 2)
