"""The watchdog, retries, --resume and --from-checkpoint."""

import os
import random
import time

import pytest
from support import wait_until
from support.ranks import WORKSPACE, starts
from support.unattended import TELL, lose_run, settled, told

# It counts to 4, saves each step, and crashes at each step that has a file, once.
COUNTER = f"""
step=0; [ $# = 0 ] || step=$(cat "$2"); [ "$step" != junk ] || exit 3
echo "from $step"
while [ $step -lt 4 ]; do
    step=$((step + 1))
    [ ! -e {WORKSPACE}/crash_$step ] || {{ rm {WORKSPACE}/crash_$step; exit 9; }}
    echo "step $step/4 | loss 1.0"; echo $step > "$CR_RUN_DIR/ckpt_$step"
done
"""
RESUMES = {"checkpoint_glob": "${run_dir}/ckpt_*", "resume_args": "--resume ${checkpoint}", "retry_delay": 0}


def test_a_silent_run_stalls_even_beside_a_file_from_the_future(project):
    project.add_run("job", shell='touch -d "next year" "$CR_RUN_DIR/x"; exec sleep 600', stall_timeout=0.5)
    project.run("up", "job").expect(1)
    assert project.status()["failure"]["kind"] == "stall"
    assert "with changes:  start a new run" in project.ok("status").stdout
    project.assert_nothing_left()


def test_a_run_that_only_writes_files_has_not_stalled(project):
    # By a file server's clock that is far behind.
    script = 'for n in $(seq 35); do echo > "$CR_RUN_DIR/x$n"; touch -d "last year" "$CR_RUN_DIR/x$n"; sleep 0.1; done'
    project.add_run("job", shell=script, stall_timeout=3)
    project.ok("up", "job")
    assert project.log() == ""


@pytest.mark.parametrize(
    ("script", "keys", "kind"),
    [
        ("echo 'step 2/9 | loss -nan (+nanz)| norm 1'", {}, "nan"),
        ("echo 'val loss inf'; exec sleep 600", {}, "nan"),
        ("while :; do echo busy; sleep 0.05; done", {"timeout": 0.3}, "timeout"),
        ("echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1", {}, "exit"),
    ],
)
def test_what_a_retry_cannot_mend_is_not_retried(project, script, keys, kind):
    project.add_run("job", shell=script, retries=2, retry_delay=0, **keys)
    project.run("up", "job").expect(1)
    assert project.events("ended")[0]["failure"]["kind"] == kind
    assert len(project.events("attempt")) == 1


def test_a_new_checkpoint_resets_the_retries(project):
    project.add_run("job", shell=COUNTER, retries=1, on_failure=TELL, on_success=TELL, **RESUMES)
    project.write("crash_2")
    project.write("crash_4")
    project.ok("up", "job")
    assert starts(project) == ["", "ckpt_1", "ckpt_3"]
    assert [(status["state"], status["attempt"]) for status in told(project)] == [("succeeded", 3)]


def test_retries_run_out(project):
    project.add_run("job", command="false", retries=2, retry_delay=0, on_failure=TELL)
    project.run("up", "job").expect(1)
    assert [(status["state"], status["attempt"]) for status in told(project)] == [("failed", 3)]


def test_resume_falls_back_one_checkpoint(project):
    project.add_run("job", shell=COUNTER, **RESUMES)
    project.write("crash_4")
    project.run("up", "job").expect(1)
    (project.run_dirs()[0] / "ckpt_3").write_text("junk")
    project.run("up", "job", "--resume").expect(1)
    project.ok("up", "job", "--resume")
    assert starts(project) == ["", "ckpt_3", "ckpt_2"]


def test_from_checkpoint_is_a_change_and_the_last_fall_back(project):
    project.add_run("job", shell=COUNTER, keep=1, **RESUMES)
    project.ok("up", "job")
    project.write("crash_3")
    project.run("up", "job", "--if-changed", "--from-checkpoint", "log_job_runs/latest/ckpt_1").expect(1)
    (project.run_dirs()[-1] / "ckpt_2").write_text("junk")
    project.run("up", "job", "--resume").expect(1)
    project.ok("up", "job", "--resume")
    assert starts(project) == ["ckpt_1", "ckpt_2", "ckpt_1"]


def test_resume_refuses_other_settings_and_changed_shards(project):
    shard = settled(project.shard("train_1.bin", 100))
    project.add_run(
        "job", shell=f"[ -e {WORKSPACE}/mended ]", params={"rate": 1}, data={"train": "train_*.bin", "pin": True}
    )
    project.run("up", "job").expect(1)
    project.write("mended")
    project.write("train_2.bin", "half written")
    stamp = shard.stat().st_mtime_ns
    shard.touch()
    refusal = project.run("up", "job", "--resume", "--set", "rate=2").expect(2).stderr
    assert "params.rate: 1 -> 2" in refusal and "1 modified shard: train_1.bin" in refusal
    os.utime(shard, ns=(time.time_ns(), stamp))
    project.ok("up", "job", "--resume")
    assert len(project.run_dirs()) == 1


@pytest.mark.long
def test_the_demo_ends_with_the_same_weights_however_it_is_interrupted(project):
    project.copy_demo()
    short = ["--set", "params.max_steps=60", "--set", "checkpoint_every=10", "--set", "sample_every=0"]

    def up(tag, *words, **env):
        knobs = [word for name, value in env.items() for word in ("--set", f"env.DEMO_{name}={value}")]
        return project.run("up", "demo", "--tag", tag, *short, *knobs, *words)

    def folder(tag):
        return (project.dir / f"log_demo_runs/latest.{tag}").resolve()

    up("alone").expect(0)
    assert "(+nanz)" in project.log(run_dir=folder("alone"))
    weights = (folder("alone") / "model_00000060.bin").read_bytes()

    # The rank hangs at that step, so that the kill comes there and at no other.
    step = random.Random(3).randrange(31, 60)
    up("killed", "-d", FAULT=f"1:{step}:hang", FAULT_ONCE=project.dir / "hung").expect(0)
    wait_until((project.dir / "hung").exists, "the step to be reached")
    lose_run(project)
    assert project.status("demo:killed")["state"] == "lost"
    project.ok("up", "demo:killed", "--resume")
    assert starts(project, folder("killed")) == ["", f"model_{(step - 1) // 10 * 10:08}.bin"]

    # Checkpoint 40 is incomplete, and 30 is cut short.
    up("damaged", FAULT="0:45:segv", FAULT_ONCE="crashed").expect(1)
    (folder("damaged") / "state_00000040_00001.bin").unlink()
    os.truncate(folder("damaged") / "model_00000030.bin", 2000)
    project.ok("up", "demo:damaged", "--resume")
    assert starts(project, folder("damaged")) == ["", "model_00000020.bin"]

    up("forked", "--from-checkpoint", folder("alone") / "model_00000050.bin").expect(0)
    assert "resuming from step 50" in project.log(run_dir=folder("forked"))

    for tag in ("killed", "damaged", "forked"):
        assert (folder(tag) / "model_00000060.bin").read_bytes() == weights, tag


def test_an_attempt_that_prints_nothing_keeps_the_last_ones_progress(project):
    script = """
    [ $# = 0 ] || exit 3
    echo 'step 1/4 | loss 2.0'
    until [ -e "$CR_RUN_DIR/.containerrun/progress.json" ]; do sleep 0.02; done
    echo 'step 2/4 | loss 1.0'; echo 2 > "$CR_RUN_DIR/ckpt_2"; exit 9
    """
    project.add_run("job", shell=script, retries=1, **RESUMES)
    project.run("up", "job").expect(1)
    status = project.status()
    assert (status["attempt"], status["progress"]["step"], status["progress"]["loss"]) == (2, 2, 1.0)
