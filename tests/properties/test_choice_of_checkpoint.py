"""A run goes on from its furthest whole checkpoint, and thinning never takes that one."""

import io
import os
import tempfile
import zipfile
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st
from support.examples import planned, recorded, seeded

from containerrun.checkpoints.choosing import Checkpoints
from containerrun.record import event_log, events
from containerrun.record.history import read_history

KEYS = 'command = "train"\ncheckpoint_glob = "${run_dir}/out/*"\nresume_args = ["--resume", "${checkpoint}"]'
NAMES = [
    "ckpt_{}.pt",
    "step{:07}.pt",
    "model_{}.pt",
    "gpt2_124M_iter_{}_seed7.pt",
    "epoch=3-step={}.ckpt",
    "checkpoint-{}/w.pt",
]
BESIDE = ["best.pt", "gpt2_best_fp16.pt", "ckpt_999999.pt.tmp", "tmp-checkpoint-999999/w.pt"]
with zipfile.ZipFile(WHOLE := io.BytesIO(), "w") as archive:
    archive.writestr("archive/data.pkl", bytes(20))
# By step, whether it is whole. They are written in this order, as after a fall back or a copy.
saves = st.dictionaries(st.integers(1, 12).map(lambda n: n * 125), st.booleans(), min_size=1, max_size=6)


def saved_by(folder, files):
    """Records an attempt that wrote these files, in this order, and failed."""
    run = recorded(planned(Path(folder), KEYS))
    stage = run.plan.main_stage
    event_log.append(run, events.StageStarted(stage.name, {0: 0}, None, []))
    for second, (name, is_whole) in enumerate(files):
        (path := run.path / "out" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(WHOLE.getvalue()[: None if is_whole else -7])
        for written in (path, path.parent):
            os.utime(written, (1e9 + second, 1e9 + second))
    event_log.append(run, events.StageEnded(stage.name, False, checkpoints=[]))
    return run, lambda: Checkpoints(run, read_history(run), stage)


def place(run, name, step):
    return str(run.path / "out" / name.format(step).partition("/")[0])


@seeded(40)
@given(st.sampled_from(NAMES), saves, st.lists(st.sampled_from(BESIDE), unique=True), st.integers(0, 2))
def test_the_furthest_whole_one_that_has_not_failed_is_taken(name, saved, beside, failures):
    whole = sorted((step for step in saved if saved[step]), reverse=True)
    files = [(name.format(step), is_whole) for step, is_whole in saved.items()] + [(other, True) for other in beside]
    with tempfile.TemporaryDirectory() as folder:
        run, checkpoints = saved_by(folder, files)
        for step in whole[: failures + 1]:
            chosen = checkpoints().choose().checkpoint
            assert chosen.path == place(run, name, step)
            event_log.append(run, events.CheckpointRejected(run.plan.main_stage.name, chosen.path, chosen.modified))
        if not whole:
            chosen = checkpoints().choose().checkpoint
            assert not chosen or "best" in os.path.basename(chosen.path)


@seeded(30)
@given(st.sampled_from(NAMES), saves, st.lists(st.sampled_from(BESIDE), unique=True), st.booleans())
def test_thinning_takes_only_older_steps_and_leaves_a_failed_run_one_to_fall_back_to(name, saved, beside, succeeded):
    whole = sorted(step for step in saved if saved[step])
    files = [(name.format(step), is_whole) for step, is_whole in saved.items()] + [(other, True) for other in beside]
    with tempfile.TemporaryDirectory() as folder:
        run, checkpoints = saved_by(folder, files)
        going = {checkpoint.path for checkpoint in checkpoints().superseded(succeeded=succeeded)}
        older = {place(run, name, step) for step in whole[: -1 if succeeded else -2]}
        assert going <= older
        assert len(older - going) <= 1  # the one that was written last
