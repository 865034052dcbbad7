"""`keep` and `prune` remove what is ours and no longer needed, and nothing else."""

import shutil

SAVES = 'for n in 1 2 3; do echo $n > "$CR_RUN_DIR/ckpt_$n"; done; echo > "$CR_RUN_DIR/ckpt_best"; [ ! -e broken ]'
KEYS = {"checkpoint_glob": "${run_dir}/ckpt_*", "resume_args": "${checkpoint}"}


def up(project, *words, code=0):
    before = set(project.run_dirs())
    project.run("up", *words).expect(code)
    (new,) = set(project.run_dirs()) - before
    return new


def add_key(project, line):
    project.write("runs.toml", (project.dir / "runs.toml").read_text() + line + "\n")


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
    project.add_run("job", shell=script, checkpoint_glob="${run_dir}/out/*")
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
