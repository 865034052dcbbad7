"""--cron, --if-changed, arriving data, promotion and hooks."""

import re

import pytest
from support import CHECKOUT, wait_until
from support.ranks import UNTIL_GO
from support.unattended import TELL, lose_run, settled, silent, told

# It prints the two validation losses that it is told to, and saves what it started from.
TRAINER = """
echo "val loss 3.0"; echo "val loss $(cat loss)"
echo "from [$CR_PREVIOUS_CHECKPOINT]" > "$CR_RUN_DIR/ckpt_1"
[ ! -e broken ]
"""


def test_only_what_matters_counts_as_a_change(project):
    project.write("train.py", "one\n")
    project.write("vocab", "one\n")
    project.add_run("job", shell=': "$CR_RATE"', requires=["vocab"], params={"rate": 1})
    for command in ("init", "add train.py runs.toml", "-c user.name=t -c user.email=t@localhost commit -m first"):
        project.spawn("git", *command.split()).wait().expect(0)
    silent(project.run("up", "job", "--cron"))

    project.write("runs.toml", (project.dir / "runs.toml").read_text() + 'keep = 3\non_failure = "true"\n')
    silent(project.run("up", "job", "--cron"))
    assert len(project.run_dirs()) == 1

    project.write("train.py", "two\n")
    project.write("vocab", "two\n")
    changes = project.ok("plan", "job", "--json", "--set", "rate=2").json()["changes"]
    assert changes[:2] == ["params.rate: 1 -> 2", "required files"]
    assert changes[2].startswith("uncommitted changes: ") and "train.py" in changes[2]
    silent(project.run("up", "job", "--cron"))
    assert len(project.run_dirs()) == 2


def test_cron_starts_at_once_make_one_run(project):
    project.add_run("job", shell=UNTIL_GO, on_failure=TELL)
    starts = [project.start("up", "job", "--cron") for _ in range(3)]
    wait_until(lambda: sum(start.done for start in starts) == 2, "two to give way")
    project.write("go")
    for start in starts:
        silent(start.wait())
    assert (len(project.run_dirs()), told(project)) == (1, [])


def test_arriving_shards_disturb_neither_a_run_nor_its_retry(project):
    first = settled(project.shard("data/train_1.bin", 100))
    settled(project.shard("data/train_2.bin", 100))
    late = project.dir / "data/train_3.bin"
    script = f"cat $CR_TRAIN_PATTERN | wc -c; [ -e {late} ] || {{ echo half > {late}; exit 1; }}"
    project.add_run("job", shell=script, retries=1, retry_delay=0, data={"train": "data/train_*.bin", "settle": "10m"})
    silent(project.run("up", "job", "--cron"))
    assert project.log().split() == ["2448", "2448"]

    first.touch()  # being written again is not being removed
    assert "skipped" in project.ok("up", "job", "--if-changed").stderr


def test_only_a_better_untagged_success_is_tomorrows_start(project):
    keys = {"checkpoint_glob": "${run_dir}/ckpt_*", "promote_if": "val_loss < previous_val_loss - 0.1"}
    project.add_run("job", shell=TRAINER, **keys)
    promoted = project.dir / "log_job_runs/promoted"

    def night(loss, *words, code=0):
        project.write("loss", loss)
        return project.run("up", "job", *words).expect(code)

    night("2.0")
    best = promoted.resolve()
    assert (best / "ckpt_1").read_text() == "from []\n"
    assert "is false (val_loss 1.95, previous_val_loss 2.0)" in night("1.95").stderr
    night("0.5", "--tag", "trial")
    broken = project.write("broken")
    night("0.5", code=1)
    assert promoted.resolve() == best

    broken.unlink()
    night("1.0")
    assert (promoted / "ckpt_1").read_text() == f"from [{best}/ckpt_1]\n"


@pytest.mark.parametrize("file", ["ckpt", "ckpt/model.ckpt"])
def test_a_promoted_checkpoint_that_a_failed_run_overwrote_is_refused(project, file):
    shell = f'mkdir -p "$(dirname {file})"; echo "$CR_PREVIOUS_CHECKPOINT" > {file}; [ ! -e broken ]'
    project.add_run("job", shell=shell, checkpoint_glob="ckpt", snapshot=False)
    project.ok("up", "job")
    project.ok("up", "job", "--overwrite")
    project.write("broken")
    project.run("up", "job", "--overwrite").expect(1)
    assert "has been written again" in project.run("up", "job").expect(2).stderr


def test_a_renamed_promoted_run_is_never_taken_for_a_first_night(project):
    project.add_run("job", shell=TRAINER, checkpoint_glob="${run_dir}/ckpt_*")
    project.write("loss", "2.0")
    project.ok("up", "job")
    (first,) = project.run_dirs()
    renamed, link = first.rename(f"{first}_paper"), first.with_name("promoted")
    assert f"points at {first.name}, which is gone" in project.run("up", "job", "--cron").expect(2).stderr
    link.unlink()
    link.symlink_to(renamed.name)
    project.ok("up", "job")
    assert (link / "ckpt_1").read_text() == f"from [{renamed}/ckpt_1]\n"


@pytest.mark.long
def test_five_failed_nights_leave_the_promoted_model(project):
    project.add_run("job", shell=TRAINER, checkpoint_glob="${run_dir}/ckpt_*", keep=2, on_failure=TELL)
    project.write("loss", "2.0")
    silent(project.run("up", "job", "--cron"))
    (good,) = project.run_dirs()
    project.write("broken")
    for _ in range(5):
        assert "failed" in project.run("up", "job", "--cron").expect(1).stderr

    failures = told(project)
    assert [status["state"] for status in failures] == ["failed"] * 5
    assert {str(path) for path in project.run_dirs()} == {str(good), *(one["run_dir"] for one in failures[-2:])}
    assert (project.dir / "log_job_runs/promoted/ckpt_1").resolve() == good / "ckpt_1"
    assert (good / "ckpt_1").read_text() == "from []\n"


def test_a_refused_cron_start_runs_on_failure_even_if_the_file_is_broken(project):
    project.add_run("job", command="true", on_failure=TELL)
    project.ok("up", "job")
    project.run("up", "job", "--set", "min_free_disk=1000P").expect(2)
    assert told(project) == []

    assert "min_free_disk" in project.run("up", "job", "--cron", "--set", "min_free_disk=1000P").expect(2).stderr
    project.config("[runs.job\n")
    project.run("up", "job", "--cron").expect(2)
    full, broken = told(project)
    assert (full["state"], full["run_dir"], full["failure"]["kind"]) == ("failed", None, "start")
    assert "runs.toml, line 1" in broken["failure"]["message"]
    assert len(project.run_dirs()) == 1


@pytest.mark.parametrize(("hook", "problem"), [("exit 3", "exited with code 3"), ("sleep 600 | cat", "hook_timeout")])
def test_a_hooks_own_failure_is_told_and_changes_nothing(project, hook, problem):
    project.add_run("job", command="true", on_success=hook, hook_timeout=0.2 if "sleep" in hook else 60)
    assert problem in project.ok("up", "job", "--cron").stderr
    assert problem in project.events("hook_ended")[0]["problem"]
    assert project.events("ended")[0]["state"] == "succeeded"
    project.assert_nothing_left()


def test_values_stay_text_in_a_hook(project):
    odd = "a  'b' \"c\" $(touch made) `touch made` ; é %"
    hook = "# the hook's lines\nprintf '%s\\n' ${odd} \"<${odd}>\" '<${odd}>' \"$CR_ODD\" > seen"
    project.add_run("job", command="true", params={"odd": odd}, on_success=hook)
    project.ok("up", "job")
    assert (project.dir / "seen").read_text().splitlines() == [odd, f"<{odd}>", f"<{odd}>", odd]
    assert not (project.dir / "made").exists()


@pytest.mark.parametrize("hook", [TELL, ""])
def test_the_next_night_tells_once_of_a_lost_run(project, hook):
    project.add_run("job", shell="echo ready; [ -e mended ] || exec sleep 600", on_failure=hook)
    project.ok("up", "job", "-d")
    project.wait_for_log("ready")
    lose_run(project)
    project.write("mended")

    night = project.ok("up", "job", "--cron")
    assert ("was lost" in night.stderr, night.stdout) == (not hook, "")
    silent(project.run("up", "job", "--cron"))
    assert [status["state"] for status in told(project)] == ["lost"] * bool(hook)


def test_the_manuals_mail_hook_works(project):
    (hook,) = re.findall(r"(?m)^on_failure = '(.*)'", (CHECKOUT / "docs/guide/5-unattended.md").read_text())
    project.add_run("mailed", command="true", on_failure=hook)
    project.script(project.bin / "mail", 'echo "$@" > mail.args; cat > mail.body')
    project.run("up", "mailed", "--cron", "--set", "command=sh -c 'exit 7'").expect(1)

    assert (project.dir / "mail.args").read_text() == "-s mailed: failed me@example.com\n"
    assert "code 7" in (project.dir / "mail.body").read_text()
