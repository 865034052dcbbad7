"""How a rank's log and its hooks' reports become one series of steps, losses and checkpoints."""

import json

import pytest

from containerrun.checkpoints.reported import likely_checkpoints
from containerrun.logs.files import Follower
from containerrun.logs.lines import ProgressParser
from containerrun.logs.metrics import MetricsReader
from containerrun.logs.readings import Known, Readings


def count(step, **more):
    return {"kind": "steps", "step": step, "rank": 0} | more


def scalars(step=None, **values):
    return {"kind": "scalars", "step": step, "values": {name.replace("__", "/"): v for name, v in values.items()}}


def loop(after, steps=range(1, 41)):
    return [item for step in steps for item in (count(step), *after(step))]


def summed_up(folder, items, regex="", *, stores=False):
    """Text goes to the log, and the rest is reported. With `stores`, each item is read by a new reader."""
    log, reports, stored = folder / "log", folder / "reports", ""
    log.write_text("")
    reports.write_text("")

    def reader():
        return MetricsReader(1, Readings(ProgressParser(regex), Follower(log), reports, Known()), stored)

    for item in items:
        is_text = isinstance(item, str)
        with (log if is_text else reports).open("a") as file:
            usual = {"kind": "", "time": 1, "pid": 7, "at": log.stat().st_size}
            print(item if is_text else json.dumps(usual | item, separators=(",", ":")), file=file)
        if stores:
            (each := reader()).read()
            stored = each.stored()
    (last := reader()).read()
    found = last.finish(final=True)
    return found.step, found.total, found.train.last, found.val.last, found.last_metrics


STORIES = {
    "silent": (loop(lambda _: []), (40, None, None, None, {})),
    "the log agrees": (loop(lambda n: [f"step {n}/50 loss 2"]), (40, 50, (40, 2), None, {})),
    "it counts from 0": (loop(lambda n: [f"step {n - 1}/50 loss 2"]), (40, 50, (39, 2), None, {})),
    "it counts batches": (loop(lambda n: [f"step {2 * n}/100 loss 2"]), (40, None, (40, 2), None, {})),
    "it counts within epochs": (loop(lambda n: [f"step {n % 25}/25 loss 2"]), (40, None, (40, 2), None, {})),
    "batches before the first step": (
        ["step 1/99 loss 2", "step 2/99 loss 2", "step 3/99 loss 2", *loop(lambda _: [])],
        (40, None, (3, 2), None, {}),
    ),
    "an evaluation's bar": (
        loop(lambda n: [f"step {n}/50 loss 2" if n < 30 else " 30%|###   | 3/10 [00:01<00:02, 3.1it/s]"]),
        (40, 50, (29, 2), None, {}),
    ),
    "only the script knows where it began": (
        loop(lambda n: [f"step {500 + n}/600 loss 2"]),
        (540, 600, (540, 2), None, {}),
    ),
    "a resume from an unknown step": ([count(None), "step 61/90 loss 2", count(None)], (61, 90, (61, 2), None, {})),
    "ranks that share the file": (
        [count(1, pid=8, rank=1), *loop(lambda n: [count(n - 1, pid=8, rank=1)])],
        (40, None, None, None, {}),
    ),
    "scalars win": (
        loop(lambda n: [scalars(n * 32, Loss__train=1, eval__loss=120 / n, learning_rate=4, epoch=1), "loss 9"]),
        (40, None, (40, 1), (40, 3), {"lr": 4}),
    ),
    "scalars with no optimizer": (
        [scalars(70, loss=1, aux_loss=5), scalars(2, val_loss=3)],
        (70, None, (70, 1), (70, 3), {"aux_loss": 5}),
    ),
    "a callback wins": (
        [{"kind": "progress", "step": 5, "total": 9, "values": {"loss": 1}}, count(10), "step 7 loss 9"],
        (5, 9, (5, 1), None, {}),
    ),
    "nonsense": ([count(3), count("x"), {"kind": "scalars"}, {"at": None}], (3, None, None, None, {})),
}


@pytest.mark.parametrize("name", STORIES)
def test_the_step_is_the_optimizers(tmp_path, name):
    items, expected = STORIES[name]
    assert summed_up(tmp_path, items) == expected
    assert summed_up(tmp_path, items, stores=True) == expected


def test_the_users_own_pattern_wins(tmp_path):
    assert summed_up(tmp_path, loop(lambda n: [f"round {3 * n}"]), r"round (?P<step>\d+)")[0] == 120


@pytest.mark.parametrize(
    ("saved", "kept"),
    [
        (["net.pt", "optimizer.pt", "rng_state.pth", "val_preds.pt"], ["net.pt"]),
        (["out/ckpt.pt", "out/sample_7.pt", "cache/part_1.pt"], ["out/ckpt.pt"]),
        (["step_40"], ["step_40"]),
        (["features.pt"], []),
    ],
)
def test_which_saves_are_checkpoints(saved, kept):
    assert likely_checkpoints(saved) == kept
