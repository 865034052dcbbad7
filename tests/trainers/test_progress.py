"""Steps and losses, from what trainers print."""

import math

import pytest
from support import wait_until

from containerrun.logs.lines import ProgressParser, Reading

LLMC = "step {:4d}/500 | loss {:f} (+nanz)| norm 1.0 (+nanz)| lr 6.00e-04 | 9.1 ms | 41.0% bf16 MFU | 123456 tok/s"

FORMATS = {
    LLMC.format(7, 3.25): Reading(7, 500, 3.25, None, 123456),
    "val loss 3.500000": Reading(val_loss=3.5),
    "step 00120/05000 (2.40%) | loss: 3.210000 | lrm: 1.00 | tok/sec: 1,048,576 | mfu: 48.0": Reading(
        120, 5000, 3.21, None, 1048576
    ),
    "step 00012 (1.50%) | loss: 1.400000 | lrm: 1.00": Reading(12, None, 1.4),
    "Step 00003/00700 | Training loss: 1.100000| lrm: 0.99| num_tokens: 9,001": Reading(3, 700, 1.1),
    "Step 00250 | Validation bpb: 0.950000": Reading(250, val_loss=0.95),
    "Step 00100 | Validation loss: 1.010000": Reading(100, val_loss=1.01),
    "\x1b[32mstep \x1b[1m5/10\x1b[0m | loss \x1b[31m2.5e-01\x1b[0m": Reading(5, 10, 0.25),
    " 40%|####      | 4/10 [00:01<00:02,  3.1it/s, lr=0.1, loss=0.512]": Reading(4, 10, 0.512),
    "loss: 0.75:  40%|████      | 4/10 [00:01<00:02,  3.1it/s]": Reading(4, 10, 0.75),
    "Epoch 8:  67% 10/15 [02:53<01:18, 15.76s/it, val_loss=0.6, train_loss=0.429]": Reading(10, None, 0.429, 0.6),
    "12it [00:01, 10.0it/s, loss=0.5]": Reading(12, None, 0.5),
    "{'loss': 1.5214, 'grad_norm': nan, 'learning_rate': 1.4e-06, 'epoch': 0.01}": Reading(loss=1.5214),
    "{'eval_loss': '1.25', 'eval_runtime': '3.1'}": Reading(val_loss=1.25),
    # None of these is divergence.
    "  0%|          | 0/10 [00:00<?, ?it/s, loss=nan]": Reading(0, 10),
    " 10%|#         | 1/10 [00:01<00:09, 1it/s, best_loss=inf, val_loss=inf, loss=2]": Reading(1, 10, 2.0),
    " 10%|#         | 1/10 [00:01<00:09, 1it/s, loss=info]": Reading(1, 10),
    "{'eval_loss': nan, 'eval_runtime': 3.1}": None,
    "Validation:  50%|#####     | 1/2 [00:01<00:01, 1it/s, loss=0.3]": Reading(1, 2),
    "model.bin:  50%|#####     | 10.0M/20.0M [00:01<00:01, 10MB/s]": None,
    "the loss of the ship was 100% their fault": None,
}


@pytest.mark.parametrize("line", FORMATS)
def test_built_in_formats(line):
    reading = ProgressParser().read(line.encode())
    assert (reading and reading._replace(metrics=None)) == FORMATS[line]


@pytest.mark.parametrize("word", ["nan", "-nan", "inf", "NaN"])
def test_divergence_is_found_deep_in_a_burst(word):
    lines = [LLMC.format(step, 2) for step in range(1000)]
    lines[5] = lines[5].replace("2.000000", word)
    readings = list(ProgressParser().skim("\n".join(lines).encode()))
    assert [(one.step, math.isfinite(one.loss)) for one in readings if one.diverged] == [(5, False)]


def test_a_regex_without_steps_adds_to_the_built_in_formats():
    text = f"{LLMC.format(7, 3)}\nheld out: 2.5\n".encode()
    assert [(one.step, one.val_loss) for one in ProgressParser(r"out: (?P<val_loss>\S+)").read_all(text)] == [
        (7, None),
        (None, 2.5),
    ]
    assert list(ProgressParser(r"iter (?P<step>\d+)").read_all(text)) == []


BARS = "".join(f"\r {n}0%|#| {n}/9 [00:01<00:01, 1it/s]" for n in range(1, 6))
LOGS = {
    "llm.c, then a flood of other output": (
        f"val loss 4.0\n{LLMC.format(1, 3.9)}\n{LLMC.format(2, 3.8)}\nval loss 3.7\n" + "100% noise\n" * 3000,
        {"step": 2, "total": 500, "loss": 3.8, "val_loss": 3.7},
    ),
    "nanochat in colour, after a download": (
        "100%|##| 900/900 [00:01<00:00, 9it/s]\nStep 00000 | Validation bpb: 0.950000\n"
        "\x1b[1mstep 00012\x1b[0m (1.50%) | loss: \x1b[32m1.400000\x1b[0m | lrm: 1.00\n",
        {"step": 12, "total": None, "loss": 1.4, "val_loss": 0.95},
    ),
    "the Hugging Face Trainer, in an evaluation": (
        f"{BARS}\r   \r{{'loss': 1.5, 'grad_norm': nan}}\n" + "\r 50%|#| 100/200 [00:01<00:01, 1it/s]\x1b[A\n" * 300,
        {"step": 5, "total": 9, "loss": 1.5, "val_loss": None},
    ),
}


@pytest.mark.parametrize("trainer", LOGS)
def test_status_and_metrics_agree_on_the_progress(project, trainer):
    log, expected = LOGS[trainer]
    project.write("log", b"\xff\x00\xc3\n" + log.encode())
    project.add_run("job", command="cat log")
    project.ok("up", "job")
    progress = project.status()["progress"]
    metrics = progress.pop("metrics", {})
    assert progress == expected
    (stage,) = project.ok("metrics", "--json").json()["stages"]
    assert {name: value for name, value in stage.get("metrics", {}).items() if value is not None} == metrics
    assert (stage["step"], stage["total"], stage["loss"]["last"]) == (
        expected["step"],
        expected["total"],
        expected["loss"],
    )


def test_progress_regex(project):
    regex = r"it=(?P<step>[\d,]+) of (?P<total>[\d,]+) l=(?P<loss>\S+) v=(?P<val_loss>\S+)"
    shell = r"printf 'it=\033[1m1,200\033[0m of 5,000 l=2.5e-1 v=0.5\n 50%%|#| 1/2 [00:01<00:01, 1it/s, loss=9]\n'"
    project.add_run("job", shell=shell, progress_regex=regex)
    assert "step 1200/5000, loss 0.2500, val loss 0.5000" in (up := project.ok("up", "job")).stdout + up.stderr


def test_a_bar_is_read_before_its_line_ends(project):
    project.write(
        "bar", b"\r 30%|###| 3/10 [00:01<00:02, 3it/s, loss=0.512]\r 40%|####| 4/10 [00:01<00:02, loss=0.5]  "
    )
    project.add_run("job", shell="cat bar; sleep infinity")
    project.ok("up", "job", "-d")
    progress = wait_until(lambda: project.status()["progress"], "the bar to be read")
    assert (progress["step"], progress["loss"]) == (4, 0.5)
    metrics = project.ok("metrics", "--json").json()
    assert (metrics["state"], metrics["stages"][0]["loss"]["last"]) == ("running", 0.5)


@pytest.mark.cluster
def test_real_tqdm(project, bed):
    project.write(
        "train.py",
        """
        from tqdm import tqdm

        for epoch in tqdm(range(3), desc="epochs", mininterval=0):
            with tqdm(total=20, colour="green", mininterval=0, leave=False) as bar:
                for step in range(20):
                    bar.set_postfix(loss=1 - (20 * epoch + step) / 100, refresh=False)
                    bar.update()
            for _ in tqdm(range(7), mininterval=0, leave=False):
                pass
        """,
    )
    project.add_run("job", command=[str(bed.torch / "bin/python"), "train.py"])
    project.ok("up", "job")
    assert b"\r" in (project.run_dir() / "rank0.log").read_bytes()
    assert project.status()["progress"] == {"step": 20, "total": 20, "loss": 0.41, "val_loss": None}
    (stage,) = project.ok("metrics", "--json").json()["stages"]
    assert (stage["step"], stage["loss"]) == (60, {"first": 1, "last": 0.41, "lowest": 0.41, "lowest_step": 60})
