"""No run changes another's checkpoint, and no attempt starts over on the last one's."""

import os

import pytest

from containerrun.checkpoints.set_aside import newest_of_each_series
from containerrun.trainers.files import LocalFiles
from containerrun.trainers.in_rank.model_files import looks_like_model
from containerrun.trainers.wholeness import is_whole

TORN = b"PK\3\4" + bytes(100)
WHOLE = TORN + b"PK\5\6" + bytes(18)

# Each word is one way to change the file.
SAVER = """
    import os, shutil, subprocess, sys
    how, path = sys.argv[1:]
    text = os.environ["CR_TAG"]
    os.makedirs(os.path.dirname(path), exist_ok=True)
    if how == "open":
        for _ in range(2):
            open(path, "w").write(text)
    elif how == "replace":
        open(path + ".tmp", "w").write(text)
        os.replace(path + ".tmp", path)
    elif how == "rmtree":
        shutil.rmtree(os.path.dirname(path), ignore_errors=True)
    elif how == "child":
        subprocess.run([sys.executable, sys.argv[0], "open", path])
"""


@pytest.mark.long
def test_a_save_at_an_absolute_path_is_stopped_before_it_changes_anothers_model(project):
    project.write("save.py", SAVER)
    project.add_run("train", command="python3 save.py", retries=1, retry_delay=0)
    model = project.root / "models/model.pt"
    project.ok("up", "train", "--tag", "first", "--", "open", model)
    os.utime(model, (1e9, 1e9))  # a rank waits to see whether a new file is a fellow rank's

    for how in ("open", "replace", "rmtree", "child"):
        said = project.run("up", "train", "--tag", how, "--", how, model).expect(1)
        assert model.read_text() == "first"
        assert "--overwrite" in said.stderr + said.stdout
        assert len(project.events("attempt")) == 1
        assert project.status(f"train:{how}")["failure"]["cause"] == "would-overwrite"
    assert (project.run_dir("train:replace") / f"diverted{model}").read_text() == "replace"

    project.ok("up", "train", "--tag", "replace", "--resume", "--overwrite")
    assert model.read_text() == "replace"


def test_caches_shared_paths_and_a_runs_own_files_are_written_freely(project):
    project.write(
        "work.py",
        """
        import os, shutil, subprocess, sys, tempfile
        home, stage = os.environ["HOME"], sys.argv[1]
        own = f"{home}/of_{os.environ['CR_RUN_ID']}"
        cached = [".cache/huggingface/hub/model.safetensors", "data/cached_train.pt", "checkpoints/train.log"]
        for path in [f"{home}/{name}" for name in cached] + ["kept/model.pt", own + "/step_1/model.pt"]:
            os.makedirs(os.path.dirname(path), exist_ok=True)
            open(path, "w").write(stage)
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run(["cp", "kept/model.pt", folder], check=True)
        if stage == "two":
            os.rename(own + "/step_1", own + "/step_2")
            shutil.rmtree(own)
        """,
    )
    stages = [{"name": name, "command": f"python3 work.py {name}"} for name in ("one", "two")]
    project.add_run("train", shared=["kept"], stages=stages)
    project.write("kept/model.pt", "the user's")
    project.ok("up", "train")
    project.ok("up", "train")
    assert (project.dir / "kept/model.pt").read_text() == "two"


def test_of_two_runs_that_race_for_one_new_file_one_fails(project):
    project.write(
        "race.py",
        """
        import os, sys
        folder, tag = sys.argv[1], os.environ["CR_TAG"]
        os.mkdir(f"{folder}/{tag}")
        while not (os.path.exists(folder + "/a") and os.path.exists(folder + "/b")):
            os.sched_yield()
        open(folder + "/model.pt", "w").write(tag)
        """,
    )
    project.add_run("train", command=f"python3 race.py {project.home}")
    ups = {tag: project.start("up", "train", "--tag", tag) for tag in "ab"}
    codes = {up.wait().code: tag for tag, up in ups.items()}
    assert codes.keys() == {0, 1}
    assert (project.home / "model.pt").read_text() == codes[0]


def test_a_known_place_is_refused_while_another_run_has_it(project):
    folder = project.root / "models"
    line = f"mkdir -p {folder}; echo ready; until [ -e {folder}/go ]; do sleep 0.05; done; echo $CR_TAG >{folder}/m.pt"
    project.add_run("train", shell=line, checkpoint_glob=f"{folder}/*.pt")
    first = project.start("up", "train", "--tag", "first")
    project.wait_for_log("ready")
    assert "which is running" in project.run("up", "train", "--tag", "second").expect(2).stderr
    project.write(folder / "go")
    first.wait().expect(0)
    assert f"{folder}/m.pt" in project.run("up", "train", "--tag", "second").expect(2).stderr
    assert (folder / "m.pt").read_text() == "first\n"
    project.ok("up", "train", "--tag", "second", "--overwrite")


def test_run_works_in_place_and_so_needs_overwrite_the_second_time(project):
    words = "--", "python3", "-c", "import os; open('model.pt', 'w').write(os.environ['CR_TAG'])"
    project.ok("run", *words)
    os.utime(project.dir / "model.pt", (1e9, 1e9))
    project.run("run", *words).expect(1)
    assert (project.dir / "model.pt").read_text() == "1"
    project.ok("run", "--overwrite", *words)


def test_a_resume_is_refused_once_another_run_has_saved_in_its_place(project):
    line = '[ "$CR_TAG$CR_ATTEMPT" != first1 ]; echo $CR_TAG >~/m.pt'
    project.add_run("train", shell=line, checkpoint_glob="~/*.pt")
    project.run("up", "train:first").expect(1)
    project.ok("up", "train:second")
    assert "train:second" in project.run("up", "train:first", "--resume").expect(2).stderr
    assert (project.home / "m.pt").read_text() == "second\n"


def test_a_copy_is_set_aside_before_a_program_starts_over_on_its_checkpoint(project):
    project.write("out/old.pt", "the user's")
    line = "cat out/model.bin || true; [ $CR_ATTEMPT != 1 ] || echo attempt $CR_ATTEMPT >out/model.bin; exit 1"
    project.add_run("train", shell=line, retries=1, retry_delay=0)
    said = project.run("up", "train").expect(1)
    project.run("up", "train", "--resume").expect(1)

    run = project.run_dir()
    copies = {str(path.relative_to(run)): path.read_text() for path in run.glob("set_aside/*/*/*")}
    assert copies == {"set_aside/attempt1/out/model.bin": "attempt 1\n"}
    assert f"The model from before it is kept in {run}/set_aside/attempt1/out/model.bin" in said.stderr + said.stdout
    assert project.log().count("attempt 1\n") == 3, "the later attempts find it in place"

    # It takes no room on the disk, and its copy could.
    os.truncate(run / "code/out/model.bin", 2 * os.statvfs(run).f_bavail * os.statvfs(run).f_frsize)
    assert "no room for a copy" in project.run("up", "train", "--resume").expect(2).stderr


def test_a_folder_whose_files_the_run_wrote_over_is_its_checkpoint(project):
    theirs = project.write("out/checkpoint-6/model.ckpt", "theirs")
    shell = "for n in 3 6; do mkdir -p out/checkpoint-$n; echo ours >out/checkpoint-$n/model.ckpt; done; false"
    project.add_run("train", shell=shell, checkpoint_glob="out/checkpoint-*")
    project.run("up", "train").expect(1)
    assert project.status()["checkpoint"] == str(project.run_dir() / "code/out/checkpoint-6")
    assert theirs.read_text() == "theirs"


@pytest.mark.parametrize("script", ["resumes", "forgets"])
def test_a_script_that_resumes_itself_is_held_to_it(project, script):
    project.write(
        "train.py",
        """
        import os, sys
        start = int(open("last.pt").read()) if os.path.exists("last.pt") and sys.argv[1] == "resumes" else 0
        for step in range(start + 10, start + 60, 10):
            print(f"step {step}/100 | loss 1.0")
        open("last.pt", "w").write(str(step))
        sys.exit(os.environ["CR_ATTEMPT"] == "1")
        """,
    )
    project.add_run("train", command=f"python3 train.py {script}", resumes_itself=True, retries=1, retry_delay=0)
    project.run("up", "train").expect(0 if script == "resumes" else 1)
    assert (project.status()["failure"] or {}).get("cause") == (None if script == "resumes" else "not-resumed")
    assert not (project.run_dir() / "set_aside").exists()


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/home/me/.cache/nanochat/base_checkpoints/d12/model_000100.pt", True),
        ("/data/net.pth.tar", True),
        ("/out/checkpoint-500/rng.pkl", True),
        ("/out/token_classifier.pt", True),
        ("log/state_00000010_00000.bin", True),
        ("/home/me/.cache/nanochat/tokenizer/token_bytes.pt", False),
        ("/scratch/hf/hub/models--gpt2/snapshots/1/model.safetensors", False),
        ("/scratch/torch/hub/checkpoints/resnet50.pth", False),
        ("/data/MNIST/processed/training.pt", False),
        ("/data/fineweb_train_000001.bin", False),
        ("/out/tokenizer.model", False),
        ("/out/checkpoints/events.out.tfevents.17.host.5.0", False),
        ("model.py", False),
    ],
)
def test_what_looks_like_a_model(path, expected):
    assert looks_like_model(path) is expected


def _files(folder, contents):
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return [LocalFiles().glob(str(folder / name))[0] for name in contents]


def test_the_newest_whole_file_of_each_series_is_set_aside(tmp_path):
    shards = {f"ckpt-{step}/model-{part}-of-2.bin": WHOLE for step in (1, 2) for part in (1, 2)}
    files = _files(tmp_path, {"best.pt": WHOLE, "step_1.pt": WHOLE, "step_2.pt": WHOLE, "step_3.pt": TORN} | shards)
    names = [os.path.relpath(file.path, tmp_path) for file in newest_of_each_series(files, LocalFiles())]
    assert names == ["best.pt", "step_2.pt", "ckpt-2/model-1-of-2.bin", "ckpt-2/model-2-of-2.bin"]


@pytest.mark.parametrize(
    ("name", "contents", "is_torn"),
    [
        ("200", {"model.pt": WHOLE, "DONE": b"", "state.json": b"{}\n"}, False),
        ("temp_0.7", {"model.pt": WHOLE}, False),
        ("200", {"model.pt": WHOLE, "rank1/optimizer.pt": TORN}, True),
        ("200", {"model.pt": WHOLE, "optimizer.pt": b""}, True),
        ("200", {"model.pt": WHOLE, "optimizer.pt.tmp": WHOLE}, True),
        ("200", {"model.pt": WHOLE, "state.json": b'{"step": 2'}, True),
        ("200", {"__0_0.distcp": WHOLE}, True),
        ("200", {"__0_0.distcp": WHOLE, ".metadata": b"index"}, False),
        ("200.orbax-checkpoint-tmp-123", {"model.pt": WHOLE}, True),
        ("200.orbax-checkpoint-tmp", {"model.pt": WHOLE}, True),
        ("tmp-checkpoint-200", {"model.pt": WHOLE}, True),
    ],
)
def test_which_folders_are_torn(tmp_path, name, contents, is_torn):
    _files(tmp_path / name, contents)
    assert (is_whole(LocalFiles().glob(str(tmp_path / name))[0], LocalFiles()) is False) is is_torn


def test_without_a_snapshot_the_copy_is_taken_from_the_workspace(project):
    project.add_run("train", shell="echo $CR_ATTEMPT >net.dat; exit 1", snapshot=False, retries=1, retry_delay=0)
    project.run("up", "train").expect(1)
    assert (project.run_dir() / f"set_aside/attempt1{project.dir}/net.dat").read_text() == "1\n"


def test_a_file_in_doubt_is_copied_and_a_runs_own_copy_of_a_model_is_its_own(project):
    project.write(
        "fit.py",
        """
        import os
        tag, home = os.environ["CR_TAG"], os.environ["HOME"]
        for name in ("clf.pkl", "net.brain", "final_preds.npy", "train_ids.pt", "results.json", f"{tag}.pt"):
            open(f"{home}/{name}", "w").write(tag)
        """,
    )
    project.add_run("train", shell="cp fit.py ~/$CR_TAG.pt; touch -d yesterday ~/$CR_TAG.pt; python3 fit.py")
    project.ok("up", "train:first")
    project.ok("up", "train:second")
    kept = project.run_dir("train:second") / f"set_aside/replaced{project.home}"
    names = "clf.pkl", "net.brain", "final_preds.npy", "train_ids.pt"
    assert {path.name: path.read_text() for path in kept.iterdir()} == dict.fromkeys(names, "first")


def test_a_program_that_is_not_python_is_refused_the_place_that_its_command_names(project):
    folder = project.root / "models"
    project.write("train.sh", 'mkdir -p "$1"; echo "$CR_TAG" >"$1/model.bin"')
    project.add_run("train", command=f"sh train.sh {folder}")
    project.add_run("read", command=f"cat {folder}/model.bin")
    project.add_run("trial", shell=f"echo ${{lr}} >{folder}/net.pt", params={"lr": 1})
    project.ok("up", "train:first")
    assert "which train:first" in project.run("up", "train:second").expect(2).stderr
    project.ok("up", "read")
    assert (folder / "model.bin").read_text() == "first\n"
    assert "would both save to" in project.run("sweep", "trial", "lr=1,2").expect(2).stderr
