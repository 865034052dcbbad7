"""`keep` and `prune` remove what is ours and no longer needed, and nothing else."""

import os
import random
import shutil
import zipfile

import pytest
from support.ranks import UNTIL_GO

SAVES = 'for n in 1 2 3; do echo $n > "$CR_RUN_DIR/ckpt_$n"; done; echo > "$CR_RUN_DIR/ckpt_best"; [ ! -e broken ]'
KEYS = {"checkpoint_glob": "${run_dir}/ckpt_*", "resume_args": "${checkpoint}"}


def up(project, *words, code=0):
    before = set(project.run_dirs())
    project.run("up", *words).expect(code)
    (new,) = set(project.run_dirs()) - before
    return new


def add_key(project, line):
    project.write("runs.toml", (project.dir / "runs.toml").read_text() + line + "\n")


@pytest.mark.long
def test_prune_removes_only_our_own_surplus_runs(project):
    project.add_run("other", command="true", run_root="runs")
    project.add_run("job", command="true", run_root="runs")
    other, tagged, old, new = (up(project, name) for name in ("other", "job:trial", "job", "job"))
    precious = project.write("outside/precious", "mine")
    (old / "to_folder").symlink_to(precious.parent)
    (old / "to_file").symlink_to(precious)
    stranger = project.write("runs/20200101_000000/notes", "mine")
    copy = shutil.copytree(old, old.with_name("20200101_000001_best"), symlinks=True)
    assert "Without `keep`" in project.ok("prune").stderr

    add_key(project, "keep = 1")
    assert project.ok("prune", "--dry-run").stdout.startswith(f"would remove run {old} (")
    assert old.exists()
    (line,) = project.ok("prune").stdout.splitlines()
    assert line.startswith(f"removed run {old} (")
    assert set(project.run_dirs()) == {other, tagged, new, copy}
    assert not old.exists() and precious.read_text() == stranger.read_text() == "mine"
    assert "Did you mean job?" in project.run("prune", "jbo").expect(2).stderr


@pytest.mark.long
def test_prune_checkpoints_keeps_each_runs_last_and_all_that_a_run_may_need(project):
    project.add_run("job", shell=f'[ -z "$CR_TAG" ] || exec sleep 600; {SAVES}', **KEYS)
    source, old, promoted = (up(project, "job") for _ in range(3))
    project.write("broken")
    resumable = up(project, "job", code=1)
    up(project, "job:live", "-d", "--from-checkpoint", source / "ckpt_1")

    project.ok("prune", "job", "--checkpoints")

    def left(run_dir):
        return sorted(path.name.removeprefix("ckpt_") for path in run_dir.glob("ckpt_*"))

    assert left(old) == ["3", "best"]
    assert left(source) == left(promoted) == left(resumable) == ["1", "2", "3", "best"]
    add_key(project, "keep = 0")
    project.ok("prune")
    assert [path.exists() for path in (source, old, promoted, resumable)] == [True, False, True, True]
    assert project.status("job:live")["state"] == "running"


def test_prune_checkpoints_does_not_follow_a_link_out_of_the_run(project):
    script = 'mkdir -p big; ln -s "$PWD/big" "$CR_RUN_DIR/out"; for n in 1 2; do echo $n > big/$CR_RUN_ID-step$n; done'
    project.add_run("job", shell=script, checkpoint_glob="${run_dir}/out/*", snapshot=False)
    up(project, "job")
    up(project, "job")
    assert project.ok("prune", "--checkpoints").stdout == ""
    assert len(list((project.dir / "big").iterdir())) == 4


def test_runs_are_still_known_once_run_root_has_moved(project):
    project.add_run("job", command="true", keep=1)
    old = up(project, "job")
    old.parent.rename(project.dir / "bigger_disk")
    add_key(project, 'run_root = "bigger_disk"')
    new = up(project, "job")
    assert project.run_dirs() == [new]


def thinned(project, script, pattern="*.pt", code=0):
    """What `prune --checkpoints` leaves of an old run that ran the script in its directory."""
    project.add_run("job", shell=f'cd "$CR_RUN_DIR"; {script}', checkpoint_glob="${run_dir}/" + pattern)
    old = up(project, "job", code=code)
    up(project, "job", code=code)
    project.ok("prune", "--checkpoints")
    return {path.name for path in old.glob(pattern)}


def test_prune_checkpoints_thins_only_a_numbered_series(project):
    others = "best.pt gpt2_best.pt best_fp16.pt best_val_loss=0.31.pt model_124M_final.pt tokenizer_v2.pt best_top1.pt"
    left = thinned(project, f"for name in ckpt_100.pt {others} ckpt_200.pt; do echo x >$name; done")
    assert left == {*others.split(), "ckpt_200.pt"}


def test_prune_checkpoints_keeps_what_a_link_points_at(project):
    script = "for n in 1 2 3; do echo x >ckpt_$n.pt; done; mkdir links; ln -s ../ckpt_2.pt links/best"
    assert thinned(project, script) == {"ckpt_2.pt", "ckpt_3.pt"}


def test_prune_checkpoints_keeps_two_of_a_run_that_may_have_died_saving(project):
    script = "for n in 1 2; do echo whole >ckpt_$n.pt; done; printf who >ckpt_3.pt; exit 1"
    assert thinned(project, script, code=1) == {"ckpt_2.pt", "ckpt_3.pt"}


SERIES = ["ckpt_{}.pt", "model_{:06}.pt", "epoch=0-step={}.pt", "w_{}_bf16.pt", "iter_{}_rank1.pt", "checkpoint-{}"]
OTHERS = ["gpt{}_best.pt", "top{}.pt", "last-v{}.pt", "seed_{}.pt", "fold{}.pt", "m-{}-of-99.pt", "model_{}M.pt"]
OTHERS += ["val_loss=0.{}.pt", "best_fp{}.pt", "optim_rank_{}.pt", "shard_{}.pt"]


def generated_folder(folder, chance):
    """Returns the paths that must stay."""
    stay = []
    for name in chance.sample(OTHERS, 4):
        stay += [folder / name.format(number) for number in chance.sample(range(1, 50), 3)]
    for path in stay:
        path.write_text("model")
    for name in chance.sample(SERIES, chance.randint(1, 3)):
        steps = sorted(chance.sample(range(1, 2000), chance.randint(1, 7)))
        torn = steps[len(steps) - chance.randint(0, min(3, len(steps))) :]
        for step in chance.sample(steps, len(steps)):  # so that their times say nothing
            with zipfile.ZipFile(path := folder / name.format(step), "w") as archive:
                archive.writestr("data.pkl", bytes(100))
            if step in torn:
                os.truncate(path, 60)
            if chance.random() < 0.2:
                (folder / f"link_to_{path.name}.lnk").symlink_to(path.name if chance.random() < 0.5 else path)
                stay.append(path)
        stay += [folder / name.format(step) for step in steps if step not in torn][-1:]
    return stay


@pytest.mark.long
def test_prune_checkpoints_never_removes_what_cannot_be_spared(project):
    project.add_run("job", shell="[ ! -e broken ]", checkpoint_glob="${run_dir}/out/*")
    models = [up(project, "job"), project.write("broken") and up(project, "job", code=1)]
    (project.dir / "broken").unlink()
    up(project, "job")
    stay, made = [], []
    for seed in range(200):
        folder = shutil.copytree(models[seed % 2], models[0].with_name(f"20200101_{seed:06}")) / "out"
        folder.mkdir()
        stay += generated_folder(folder, random.Random(seed))
        made += folder.iterdir()
    project.ok("prune", "--checkpoints")
    assert [path for path in stay if not path.exists()] == []
    assert sum(not os.path.lexists(path) for path in made) > 200


@pytest.mark.long
def test_keep_spares_what_a_live_run_names_and_what_a_resumable_one_started_from(project):
    project.add_run("train", shell='[ ! -e broken ]; echo x >"$CR_RUN_DIR/ckpt_1"', keep=1, **KEYS)
    project.add_run("test", params={"model": ""}, shell=f'{UNTIL_GO}; cat "$CR_MODEL"', snapshot=False)
    read, source, unused = (up(project, "train", "--set", "keep=9") for _ in range(3))
    project.ok("up", "test", "-d", "--set", f"model={read.relative_to(project.dir)}/ckpt_1")
    project.write("broken")
    up(project, "train:tune", "--from-checkpoint", source / "ckpt_1", code=1)
    (project.dir / "broken").unlink()
    up(project, "train")
    assert [path.exists() for path in (read, source, unused)] == [True, True, False]
    project.write("go")
    project.ok("wait", "test")
    project.ok("up", "train:tune", "--resume", "--new-code")
