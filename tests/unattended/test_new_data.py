"""data.only_new, if_changed, promote_if's names and the promoted_model link."""

import os
import shutil

import pytest
from support import files
from support.unattended import settled, silent

from containerrun.plan import promote_if
from containerrun.plan.data.selection import SeenShard, as_seen, sort_out
from containerrun.trainers.token_files import Shard

# Its model is the list of the shards that it and its forebears were trained on.
LEARNER = """
{ cat "${CR_PREVIOUS_CHECKPOINT:-/dev/null}"; basename -a $CR_TRAIN_PATTERN; } > "$CR_RUN_DIR/model_1.txt"
echo "tokens $CR_TRAIN_TOKENS"; echo "val loss $(cat loss || echo 1.0)"
[ ! -e broken ] || [ "$CR_ATTEMPT" -gt 1 ]
"""
NEW_ONLY = {"train": "data/*.bin", "total_batch_size": 100, "only_new": True}


def add_learner(project, **keys):
    project.add_run("job", **{"shell": LEARNER, "checkpoint_glob": "${run_dir}/model_*", "data": NEW_ONLY} | keys)


def learned(project, link="promoted_model.txt"):
    return (project.dir / "log_job_runs" / link).read_text().replace(".bin", "").split()


@pytest.mark.long
def test_over_more_nights_than_keep_each_shard_is_trained_on_once(project):
    add_learner(project, keep=1, promote_if="val_loss < 2", if_changed=["data"])

    def night(*new, code=0):
        for name in new:
            project.shard(f"data/{name}.bin", 60)
        before = project.run_dirs()
        project.run("up", "job", "--cron").expect(code)
        return project.run_dirs() != before

    assert night("a", "b")
    assert not night("c")  # less than a step, so it waits
    assert night("d")
    broken = project.write("broken")
    assert night("e", "f", code=1)
    broken.unlink()
    worse = project.write("loss", "3.0")
    assert night()
    assert learned(project) == list("abcd")
    assert not night()  # the same shards would give the same model
    worse.unlink()
    assert night("g")
    assert "tokens 180" in project.log()

    (project.dir / "data/a.bin").rename(project.dir / "data/renamed.bin")
    (project.dir / "data/b.bin").touch()
    (project.dir / "data/c.bin").unlink()
    assert "no shard is new" in project.ok("up", "job").stderr
    assert night("h", "i")
    assert learned(project) == list("abcdefghi")
    assert len(project.run_dirs()) == 1


@pytest.mark.long
def test_only_new_goes_on_from_an_older_run_and_resumes_with_its_own_shards(project):
    add_learner(project, timeout="${1000 + train_tokens}")
    project.shard("data/a.bin", 100)
    project.ok("up", "job", "--set", "data.only_new=false")
    project.shard("data/b.bin", 200)
    broken = project.write("broken")
    project.run("up", "job", "--set", "timeout=1h").expect(1)
    broken.unlink()
    project.shard("data/c.bin", 300)
    project.ok("up", "job", "--resume")
    assert learned(project) == list("ab")
    project.ok("up", "job")
    assert learned(project) == list("abc")
    assert '"timeout": 1300.0' in (project.run_dirs()[-1] / "plan.json").read_text()

    project.ok("up", "job:trial")
    assert learned(project, "promoted_model@trial.txt") == list("abc")
    assert "tokens 600" in project.log()

    (project.dir / "log_job_runs/promoted/seen_shards.jsonl").unlink()
    assert "what the promoted model has seen is not known" in project.run("up", "job").expect(2).stderr


def test_seen_shards_may_be_deleted_but_their_folder_may_not(project):
    add_learner(project)
    shard = project.shard("data/a.bin", 100)
    project.ok("up", "job")
    shard.unlink()
    silent(project.run("up", "job", "--cron"))
    shard.parent.rmdir()
    assert "no file matches" in project.run("up", "job", "--cron").expect(2).stderr


def _rewrite(path):
    path.write_bytes(path.read_bytes()[:-2] + b"zz")


def _copy_elsewhere(path):
    (path.parent / "other").mkdir()
    shutil.copy(path, path.parent / "other")
    path.unlink()


@pytest.mark.parametrize(
    ("change", "new", "new_without_samples"),
    [
        (lambda path: None, [], []),
        (lambda path: path.touch(), [], ["a"]),
        (lambda path: path.rename(path.with_name("b")), [], []),
        (lambda path: shutil.copy2(path, path.with_name("b")), ["b"], ["b"]),
        (lambda path: (path.rename(path.with_name("b")), path.write_bytes(b"other")), ["a"], ["a"]),
        (_copy_elsewhere, [], ["other/a"]),
        (_rewrite, ["a"], ["a"]),
    ],
)
def test_which_shards_are_new(tmp_path, change, new, new_without_samples):
    def listed():
        found = {str(path.relative_to(tmp_path)): path.stat() for path in tmp_path.rglob("*") if path.is_file()}
        return [Shard(name, stat.st_size, stat.st_mtime_ns, 0, "") for name, stat in sorted(found.items())]

    (tmp_path / "a").write_bytes(files.shard(100_000))
    settled(tmp_path / "a")
    (shard,) = listed()
    records = [as_seen(str(tmp_path), shard), SeenShard(*shard[:3])]
    change(tmp_path / "a")
    for record, expected in zip(records, (new, new_without_samples), strict=True):
        found = sort_out(str(tmp_path), listed(), [record])
        assert [shard.path for shard in found.new] == expected
        assert [shard.path for shard in sort_out(str(tmp_path), listed(), found.seen).new] == expected


def test_if_changed_counts_only_its_kinds(project):
    project.shard("data/a.bin", 100)
    project.write("train.py", "one")
    project.write("corpus/a.txt")
    project.add_run(
        "job", shell=": $CR_RATE", requires=["train.py", "corpus"], params={"rate": 1}, data={"train": "data/*"}
    )
    project.ok("up", "job")

    def changes(kinds):
        return project.ok("plan", "job", "--json", "--set", f"if_changed={kinds}", "--set", "rate=2").json()["changes"]

    project.write("train.py", "two")
    assert "skipped" in project.ok("up", "job", "--if-changed", "--set", "if_changed=data,settings").stderr
    assert changes("code,settings") == ["params.rate: 1 -> 2", "required files"]
    project.shard("data/b.bin", 100)
    project.write("corpus/b.txt")
    assert changes("data") == ["1 new shard: data/b.bin", "required files"]


def test_promoted_model_follows_the_checkpoint_and_takes_nobody_elses_place(project):
    keys = {"shell": 'echo "$CR_NAME" > "$CR_RUN_DIR/$(cat name)"', "checkpoint_glob": "${run_dir}/ckpt*"}
    for name in ("job", "other"):
        project.add_run(name, run_root="runs", **keys)

    def links_after(run, checkpoint):
        project.write("name", checkpoint)
        said = project.ok("up", run).stderr
        found = [path for path in sorted(project.dir.glob("runs/promoted_model*")) if path.is_symlink()]
        assert not any(os.path.isabs(os.readlink(path)) for path in found)
        return {path.name.partition("-")[0]: path.read_text().strip() for path in found}, said

    assert links_after("job", "ckpt.pt")[0] == {"promoted_model.pt": "job"}
    theirs = {"promoted_model@other": "other"}
    assert links_after("other", "ckpt.pt")[0] == {"promoted_model.pt": "job"} | theirs
    (project.dir / "runs/promoted_model.onnx").symlink_to(f"../{project.write('export', 'mine').name}")
    theirs |= {"promoted_model.onnx": "mine"}
    assert links_after("job", "ckpt_0.5")[0] == {"promoted_model": "job"} | theirs
    real = project.write("runs/promoted_model.bin", "mine")
    found, said = links_after("job", "ckpt.bin")
    assert (found, real.read_text()) == (theirs, "mine")
    assert "is not this run's link" in said


TRAINED = {"step": 9, "total": 10, "loss": 1.0, "val_loss": 2.0, "initial_val_loss": 3.0, "metrics": {"acc": 0.5}}


@pytest.mark.parametrize(
    ("condition", "snapshots", "objection"),
    [
        ("metrics.acc > 0.4 and val_loss < previous_val_loss", [TRAINED], None),
        ("step == total", [TRAINED, {"step": 3, "total": 3}], "step == total is false (step 9, total 10)"),
        ("metrics.acc > 0.6", [TRAINED, {"metrics": {"acc": 0.7}}], None),
        ("metrics.mfu > 0", [TRAINED], "promote_if needs metrics.mfu, and the log has none (see progress_regex)"),
        ("step > 0", [], "promote_if needs step, and the log has none (see progress_regex)"),
        ("val_loss < 5", [TRAINED, {"val_loss": None}], "promote_if needs val_loss, which was NaN or infinite"),
    ],
)
def test_promote_if(condition, snapshots, objection):
    promote_if.check(condition)
    assert promote_if.objection(condition, snapshots, []) == objection


def test_a_last_validation_loss_of_nan_is_not_promoted_and_an_unknown_name_is_refused(project):
    project.add_run("job", shell="echo val loss 1.0; echo val loss nan", fail_on_nan=False, promote_if="val_loss < 2")
    assert "NaN or infinite" in project.ok("up", "job").stderr
    assert not project.status()["promoted"]
    assert "unknown name mfu" in project.run("plan", "job", "--set", "promote_if=mfu > 1").expect(2).stderr


def test_a_night_with_nothing_new_can_be_planned(project):
    add_learner(project)
    project.shard("data/a.bin", 100)
    project.ok("up", "job")
    plan = project.ok("plan", "job", "--json").json()
    assert (plan["changes"], plan["data"]["train"]["shards"]) == ([], 0)
    assert "`up` would skip this run" in plan["warnings"][0]
    project.shard("data/b.bin", 300)
    plan = project.ok("plan", "job", "--json").json()
    assert (plan["changes"], plan["values"]["max_steps"]) == (["1 new shard: data/b.bin"], 3)
    assert project.ok("shell", "job", "--", "printenv", "CR_MAX_STEPS").stdout == "3\n"


def test_shards_that_a_stage_makes_are_new_only_once(project):
    stages = [
        {"name": "fetch", "shell": "mkdir -p data; cp incoming/* data"},
        {"name": "train", "shell": LEARNER, "launcher": "per-rank", "checkpoint_glob": "${run_dir}/model_*"},
    ]
    project.add_run("job", stages=stages, data=NEW_ONLY | {"after": "fetch"})
    project.shard("incoming/a.bin", 100)
    silent(project.run("up", "job", "--cron"))
    assert "no shard is new" in project.ok("up", "job", "--if-changed").stderr
    assert (project.status()["promoted"], project.log(stage="train")) == (False, "")
    project.shard("incoming/b.bin", 100)
    silent(project.run("up", "job", "--cron"))
    assert learned(project) == list("ab")


def test_a_shard_too_small_for_llmc_waits(project):
    # -b grows with the data, so leaving a shard out changes what the others need.
    command = "true -e d12 -i ${train_pattern} -b ${train_tokens // 1000} -t 64 -x 1"
    project.add_run("job", launcher="llmc", command=command, data={"train": "*.bin", "settle": "10m"})
    settled(project.shard("scrap.bin", 64))
    assert "skipped: nothing to train on" in project.ok("up", "job", "--set", "command=true -i ${train_pattern}").stderr
    settled(project.shard("whole.bin", 3990))
    plan = project.ok("plan", "job", "--json").json()
    assert plan["values"]["train_tokens"] == 3990
    assert "left out scrap.bin (64 tokens), as the trainer needs 257 tokens" in plan["warnings"][0]
