"""What `trainer = "hf"` and `"lightning"` read and assume. The lines are as transformers 5 and Lightning 2.6 print."""

import json
import os
import pickle
import sys
import zipfile

import pytest

from containerrun.errors import Error
from containerrun.logs.lines import ProgressParser
from containerrun.logs.reports import Reports
from containerrun.record.layout import RunDir
from containerrun.trainers.base import Command, Setup
from containerrun.trainers.files import LocalFiles
from containerrun.trainers.registry import TRAINERS

HF, LIGHTNING = TRAINERS["hf"], TRAINERS["lightning"]


def read(trainer, text, words=""):
    parser = ProgressParser("", trainer.line_reader(words.split()))
    return [reading[:4] for reading in parser.read_all(text.encode())]


def test_only_hfs_training_bar_is_a_step():
    log = """
Loading weights: 100%|██████████| 28/28 [00:00<00:00, 9034.11it/s]
Map:  50%|█████     | 1000/2000 [00:00<00:00, 5120.40 examples/s]
  0%|          | 0/4 [00:00<?, ?it/s]
{'loss': '1.27', 'grad_norm': '1.266', 'learning_rate': '3.75e-05', 'epoch': '0.25'}
 50%|█████     | 2/4 [00:00<00:00, 268.13it/s]
  0%|          | 0/5 [00:00<?, ?it/s]\x1b[A
\x1b[A{'eval_loss': '1.282', 'eval_runtime': '0.0033', 'eval_steps_per_second': '1519', 'epoch': '0.25'}
100%|██████████| 5/5 [00:00<00:00, 1488.71it/s]\x1b[A
{'train_runtime': '0.0361', 'train_steps_per_second': '110.7', 'train_loss': '1.308', 'epoch': '0.5'}
100%|██████████| 4/4 [00:00<00:00, 114.80it/s]
100%|██████████| 5/5 [00:00<00:00, 1494.23it/s]
"""
    assert read(HF, log) == [
        (0, 4, None, None),
        (None, None, 1.27, None),
        (2, 4, None, None),
        (None, None, None, 1.282),
        (4, 4, None, None),
    ]


@pytest.mark.parametrize(
    ("words", "step", "total"),
    [
        ("", 13, None),
        ("fit --trainer.max_epochs 4", 13, 40),
        ("trainer.max_epochs=4 +trainer.max_steps=25", 13, 25),
        ("--max-epochs=4 --accumulate_grad_batches 2", 6, 20),
    ],
)
def test_lightnings_bar_counts_within_an_epoch(words, step, total):
    log = """
Epoch 1:  30%|███       | 3/10 [00:00<00:00, 117.58it/s, v_num=0, train_loss=0.980, val_loss=1.040]
Validation DataLoader 0:  25%|██▌       | 1/4 [00:00<00:00, 797.55it/s]\x1b[A
"""
    assert read(LIGHTNING, log, words) == [(step, total, 0.98, 1.04)]


def test_the_hooks_lines_replace_the_bars():
    log = """
containerrun: following the trainer
100%|██████████| 5/5 [00:00<00:00, 1494.23it/s]
containerrun: step 11/20 | loss 1.08312 | grad_norm 0.714 | lr 5e-05
{'loss': '1.083', 'grad_norm': '0.714', 'learning_rate': '5e-05', 'epoch': '0.25'}
containerrun: step 11 | val_loss 1.5
"""
    assert read(HF, log) == [(11, 20, 1.08312, None), (11, None, None, 1.5)]


def archive(path, **content):
    """Laid out as by torch.save."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as file:
        file.writestr("archive/data.pkl", pickle.dumps(content, 2))
    return path


def cut(path, by=20):
    os.truncate(path, path.stat().st_size - by)


def setup_in(folder, argv=(), world_size=2):
    return Setup(list(argv), world_size, str(folder), LocalFiles(), lambda path: path, python_folder=str(folder))


def whole(trainer, setup):
    found = filter(None, (trainer.inspect(file, setup) for file in trainer.candidates(setup)))
    return {os.path.relpath(checkpoint.path, setup.folder): checkpoint.step for checkpoint in found}


def hf_checkpoint(folder, step, logged=1):
    for name in ("pytorch_model.bin", "optimizer.pt", "rng_state_0.pth", "rng_state_1.pth"):
        archive(folder / f"checkpoint-{step}" / name)
    state = {"global_step": step, "log_history": [{"loss": 1.5}] * logged}
    (folder / f"checkpoint-{step}/trainer_state.json").write_text(json.dumps(state, indent=2) + "\n")
    return folder / f"checkpoint-{step}"


@pytest.mark.parametrize("logged", [1, 1000])
@pytest.mark.parametrize("name", ["trainer_state.json", "rng_state_1.pth"])
@pytest.mark.parametrize("harm", [os.unlink, cut])
def test_an_hf_folder_needs_its_state_and_every_ranks_files(tmp_path, harm, name, logged):
    older, newer = hf_checkpoint(tmp_path, 9, logged), hf_checkpoint(tmp_path, 10, logged)
    setup = setup_in(tmp_path)
    assert whole(HF, setup) == {"checkpoint-9": 9, "checkpoint-10": 10}
    harm(newer / name)
    assert whole(HF, setup) == {"checkpoint-9": 9}
    assert HF.given_checkpoint(str(tmp_path), setup).path == str(older)
    with pytest.raises(Error, match="not a whole Hugging Face checkpoint"):
        HF.given_checkpoint(str(newer), setup)


def test_a_lightning_checkpoints_step_is_read_from_it(tmp_path):
    steps = {
        "lightning_logs/version_0/checkpoints/epoch=1-step=40.ckpt": 40,
        "lightning_logs/version_1/checkpoints/epoch=02-val_loss=0.80.ckpt": 60,
        "last.ckpt": 40,
        "last-v1.ckpt": 80,
    }
    for name, step in steps.items():
        archive(tmp_path / name, hyper_parameters={"global_step": 7}, global_step=step)
    cut(torn := archive(tmp_path / "last-v2.ckpt", global_step=100))
    assert whole(LIGHTNING, setup_in(tmp_path)) == steps
    weights = archive(tmp_path / "weights.ckpt", global_step=1, **{"pytorch-lightning_version": "2.6.6"})
    for path, why in ((torn, "not a whole"), (weights, "only weights")):
        with pytest.raises(Error, match=why):
            LIGHTNING.given_checkpoint(str(path), setup_in(tmp_path))


def test_in_a_shared_folder_only_what_the_hook_saw_saved_counts(tmp_path):
    mine, rewritten, _ = (archive(tmp_path / f"[a]/step={step}.ckpt", global_step=step) for step in (1, 2, 3))
    lines = [json.dumps([str(path), path.stat().st_mtime]) for path in (mine, rewritten)]
    (tmp_path / "saved.jsonl").write_text("\n".join([*lines, '["/cut sho']))
    os.utime(rewritten, (0, rewritten.stat().st_mtime + 60))
    assert whole(LIGHTNING, setup_in(tmp_path)) == {"[a]/step=1.ckpt": 1}


def test_a_rich_bar_that_moves_is_heard_and_the_users_sitecustomize_still_runs(project):
    project.write("mine/sitecustomize.py", "MINE = True")
    project.write(
        "train.py",
        """
        import sitecustomize
        from rich.progress import Progress

        assert sitecustomize.MINE
        with Progress() as progress:
            task = progress.add_task("Epoch 0", total=1000)
            for _ in range(1000):
                progress.advance(task)
        """,
    )
    project.add_run("job", command=[sys.executable, "train.py"], env={"PYTHONPATH": "mine"})
    project.ok("up", "job")
    run = RunDir(project.run_dir())
    assert Reports(run.reports(1, run.plan.stages[0].name, 0), "bar").read()[0]["done"] == 1
    assert "containerrun" not in project.log()


def test_plan_tells_of_a_trap(project):
    project.add_run("job", trainer="lightning", command="true fit --trainer.num_nodes 4")
    result = project.ok("plan", "job")
    assert "Make them agree" in " ".join((result.stdout + result.stderr).split())


@pytest.mark.parametrize(
    ("words", "stage", "more_source", "expected"),
    [
        ([], "", "", "--output_dir ${run_dir}/output"),
        ([], "tune", "", "--output_dir ${run_dir}/output/tune"),
        (["--output_dir", "${run_dir}"], "", "training_args.overwrite_output_dir", "--overwrite_output_dir true"),
        (["--output_dir", "/models"], "", "training_args.overwrite_output_dir", ""),
    ],
)
def test_a_hugging_face_script_gets_a_folder_that_it_will_accept(words, stage, more_source, expected):
    source = f"from transformers import HfArgumentParser\nprint({more_source})"
    command = Command(["run.py", *words], "", source, "/work", {}, "per-rank", 1, 1, 0, stage=stage)
    assert " ".join(HF.assume(command).args) == expected
