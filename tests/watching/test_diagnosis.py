"""What `status` and a failed `up` say of why a run died."""

import json
import re
import shlex
import sys

import pytest
from support.waiting import wait_until

from containerrun.diagnosis import hints

# As the programs print them.
OLD_DRIVER = "[CUDA ERROR] at file llmc/zero.cuh:4:\nCUDA driver version is insufficient for CUDA runtime version"
MESSAGES = {
    'could not select device driver "" with capabilities: [[gpu]]': "Container Toolkit",
    OLD_DRIVER: "Set gpus = 1",  # as CUDA also says when it is given no card
    "error while loading shared libraries: libnvidia-ml.so.1: cannot open shared object file: No such file": "no GPUs",
    "[CUDA ERROR] at file train_gpt2.cu:287:\nout of memory": "GPU ran out of memory",
    "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB": "GPU ran out of memory",
    "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=7.0": "host ran out of memory",
    "NCCL WARN Error while creating shared memory segment /dev/shm/nccl-x: No space left on device": "/dev/shm",
    "NCCL WARN Duplicate GPU detected : rank 1 and rank 0 both on CUDA device 1000": "more ranks than GPUs",
    "NCCL WARN Call to ibv_reg_mr_iova2 failed with error Cannot allocate memory": "memlock",
    "socketStartConnect: Connect to 172.17.0.1<39275> failed : Software caused connection abort": "NCCL_SOCKET_IFNAME",
    "DistNetworkError: The server socket has failed to listen on any local network address": "master port",
    "KeyError: 'getpwuid(): uid not found: 1000'": "passwd",
    "Bad magic model file": "wrong kind",
    "Precision is configured as BF16 but model at m.bin is not.": "PRECISION",
    "MPI support is disabled. Please enable MPI support to use MPI-based NCCL-init method.": 'launcher = "llmc"',
    "OSError: [Errno 28] No space left on device": "disk is full",
    "*** STEP 7.0 ON n1 CANCELLED AT 2026-03-01T03:00:00 DUE TO TIME LIMIT ***": "slurm.time",
    "*** STEP 7.0 ON n1 CANCELLED AT 2026-03-01T03:00:00 DUE TO PREEMPTION ***": "pre-empted",
}


def test_with_a_card_an_old_driver_is_what_it_says():
    assert "older CUDA" in hints.explain(OLD_DRIVER).hint


@pytest.mark.parametrize("message", MESSAGES, ids=list(MESSAGES.values()))
def test_hints(project, message):
    project.write("said", f"\x1b[31m{message}\x1b[0m\ncleaning up\n")
    project.add_run("job", shell="cat said; exit 1")
    up = project.run("up", "job").expect(1)
    (hint,) = re.findall(r"^hint: (.*)", up.stderr, re.MULTILINE)
    assert MESSAGES[message] in hint


@pytest.mark.parametrize(
    "text",
    ["ValueError: bad shape", 'File "/lib/torch/x.py"\nsort: out of memory', "ray.exceptions.OutOfMemoryError: killed"],
)
def test_no_hint_is_better_than_a_wrong_one(text):
    assert hints.explain(text) is None


def test_a_chained_traceback_is_shown_whole(project):
    functions = "".join(f"def f{n}():\n    f{n + 1}()\n" for n in range(40))
    project.write(
        "train.py",
        f"{functions}def f40():\n    {{}}['first']\n"
        "print('long before\\n' * 50)\n"
        "try:\n    try:\n        f0()\n    except KeyError as error:\n        raise ValueError('second') from error\n"
        "except ValueError:\n    raise RuntimeError('third\\n' + 'more\\n' * 12)\n",
    )
    project.add_run("job", command=[sys.executable, "train.py"])
    up = project.run("up", "job").expect(1)
    traceback = project.log()[project.log().index("Traceback") :].splitlines()
    assert sum("Traceback" in line for line in traceback) == 3
    for text in (up.stderr, project.ok("status").stdout):
        assert [line[4:] for line in text.splitlines() if line.startswith("  |")] == traceback


@pytest.mark.parametrize(
    "loss",
    [
        "RuntimeError: [gloo/transport/tcp/pair.cc:534] Connection closed by peer [127.0.0.1]:4312",
        "sh: 1: nvidia-smi: command not found\n[NCCL ERROR]:\nremote process exited or there was a network error",
    ],
    ids=["gloo", "nccl"],
)
def test_a_rank_that_lost_its_peer_is_not_blamed_though_it_exits_first(project, loss):
    project.write("lost", loss + "\n")
    project.write(
        "train.py",
        """
        import os, signal, sys, time

        if os.environ["RANK"] == "0":
            while not os.path.exists("dying"):
                time.sleep(0.01)
            sys.exit(open("lost").read())
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
        open("dying", "w").close()
        signal.sigwait([signal.SIGTERM])
        raise ValueError("the real cause")
        """,
    )
    project.add_run("job", command=[sys.executable, "train.py"], ranks_per_node=2, grace="5m")
    up = project.run("up", "job").expect(1)
    assert "rank 1 exited with code 1" in up.stderr
    assert "| ValueError: the real cause" in up.stderr


def test_a_lost_peer_is_explained_when_nothing_else_is_known(project):
    shell = '[ "$RANK" = 1 ] || sleep infinity; echo "Connection reset by peer"; exit 1'
    project.add_run("job", shell=shell, ranks_per_node=2)
    project.run("up", "job").expect(1)
    failure = project.status()["failure"]
    assert failure["rank"] == 1
    assert "lost a peer" in failure["hint"]


def continuation(text: str) -> list[str]:
    return shlex.split(re.search(r"to continue: +containerrun (.*)", text)[1])


def test_the_command_to_continue_works(project):
    project.script(
        "train",
        r"""
        [ "$2" != --load ] || { echo "$1 $SIZE loaded $3"; exit; }
        echo 'step 20/50 | loss 2.5'; echo weights >"$CR_RUN_DIR/ckpt_20"; printf 'title\033]0;x\007\377\n'; exit 3
        """,
    )
    keys = {"checkpoint_glob": "${run_dir}/ckpt_*", "resume_args": "--load ${checkpoint}"}
    project.add_run("job", command="./train word", **keys)
    start = ("up", "job", "--tag", "t", "--set", "env.SIZE=very big")
    project.run(*start).expect(1)
    (first,) = project.run_dirs()
    said = project.run(*start).expect(1).stderr
    second = project.run_dirs()[-1]
    for part in ("rank 0 exited with code 3", "step 20/50", f"{second}/ckpt_20", "  | title\ufffd\n"):
        assert part in said

    project.ok(*continuation(said))
    assert f"word very big loaded {second}/ckpt_20" in project.log(run_dir=second)
    # --resume would now mean the second run.
    project.ok(*continuation(project.ok("status", first).stdout))
    assert f"word very big loaded {first}/ckpt_20" in project.log()


def test_only_the_failed_attempt_is_quoted(project):
    shell = '[ "$CR_ATTEMPT" = 2 ] || echo "No space left on device"; exit 1'
    project.add_run("job", shell=shell, retries=1, retry_delay=0)
    project.run("up", "job").expect(1)
    said = project.ok("status").stdout
    assert "(it printed nothing)" in said
    assert "hint" not in said


def test_a_rank_that_we_end_as_it_dies_of_an_exception_is_blamed(project):
    project.write(
        "train.py",
        """
        import atexit, os, sys, time

        if os.environ["RANK"] == "0":
            while not os.path.exists("dying"):
                time.sleep(0.01)
            sys.exit("RuntimeError: Connection closed by peer")
        atexit.register(lambda: (open("dying", "w").close(), time.sleep(600)))
        raise ValueError("the real cause")
        """,
    )
    project.add_run("job", command=[sys.executable, "train.py"], ranks_per_node=2)
    up = project.run("up", "job").expect(1)
    assert "rank 1 raised an exception" in up.stderr
    assert "| ValueError: the real cause" in up.stderr


def test_an_error_that_was_survived_gives_no_cause_by_the_runs_own_step_lines(project):
    shell = "echo 'RuntimeError: CUDA out of memory'; echo 'tick 5'; exit 3"
    project.add_run("job", shell=shell, progress_regex=r"tick (?P<step>\d+)")
    project.run("up", "job").expect(1)
    failure = project.status()["failure"]
    assert (failure["message"], failure["cause"]) == ("rank 0 exited with code 3", None)


def test_a_program_that_cannot_be_executed_is_known_by_its_code(project):
    project.write("train.sh", "true\n")
    project.add_run("job", shell="./train.sh")
    project.run("up", "job").expect(1)
    assert "chmod +x" in project.status()["failure"]["hint"]


def paste(project, command, cwd):
    return project.spawn("sh", "-c", command, cwd=cwd).wait().expect(0)


def test_commands_in_hints_work_from_another_folder_and_after_a_later_run(project):
    stages = [{"name": "first", "shell": 'echo "$SAID"; exit 1', "launcher": "per-rank"}, {"name": "z", "shell": ":"}]
    project.add_run("job", stages=stages)
    commands = []
    for said in ("Connection closed by peer", "No space left on device"):
        project.run("up", "job", "--tag", "t", "--set", f"env.SAID={said}").expect(1)
        commands += re.findall("`(containerrun .*?)`", project.status()["failure"]["hint"])
    logs, prune = commands
    assert "Connection closed by peer" in paste(project, logs, project.home).stdout
    assert "Nothing to remove" in paste(project, prune, project.home).stderr


def test_the_ways_on_work_from_another_folder_and_shell(project):
    project.script(
        "train",
        """
        [ "$2" != --load ] || { echo "$1|$4|$SIZE loaded"; exit; }
        echo 'step 20/50 | loss 2.5'; echo weights >"$CR_RUN_DIR/ckpt_20"; echo 'CUDA out of memory'; exit 1
        """,
    )
    keys = {"checkpoint_glob": "${run_dir}/ckpt_*", "resume_args": "--load ${checkpoint}"}
    project.add_run("job", command="./train ${env.CORPUS}", **keys)
    start = ("up", "job:t", "--node-rank", "0", "--set", "env.SIZE=it's big", "--", "two words")
    project.run(*start, env={"CORPUS": "a $b"}).expect(1)
    said = project.ok("status", cwd=project.home).stdout
    for label in ("to continue", "with changes"):
        paste(project, re.search(f"{label}: +(.*)", said)[1], project.home)
        assert "a $b|two words|it's big loaded" in project.log()
    assert len(project.run_dirs()) == 2


def test_a_hook_gets_the_errors_line_and_no_secret(project):
    project.write(".env", "FROM_FILE=file-s3cret\n")
    project.write(
        "train.py",
        """
        import os
        os.remove(".env")
        raise ValueError(f"refused {os.environ['TOKEN']} \\x1b[31m{os.environ['FROM_FILE']} " + "x" * 5000)
        """,
    )
    keys = {"pass_env": ["TOKEN", "UNSET"], "env_file": ".env", "on_failure": "cat >told"}
    project.add_run("job", command=[sys.executable, "train.py"], **keys)
    project.run("up", "job", env={"TOKEN": "env-s3cret"}).expect(1)
    told = project.dir / "told"
    message = json.loads(wait_until(lambda: told.exists() and told.read_text(), "the hook"))["failure"]["message"]
    assert message.startswith("rank 0 exited with code 1: ValueError: refused [secret] [secret] xxx")
    assert len(message) < 400
    assert "s3cret" not in (project.run_dirs()[0] / "events.jsonl").read_text()


def test_a_later_stages_checkpoint_is_not_offered_to_an_earlier_one(project):
    keys = {"checkpoint_glob": "${run_dir}/sft_*", "resume_args": "${checkpoint}"}
    shell = 'echo weights >"$CR_RUN_DIR/sft_20"; echo "CUDA out of memory"; exit 1'
    base = {"name": "base", "shell": ":", **keys, "checkpoint_glob": "${run_dir}/base_*"}
    project.add_run("job", stages=[base, {"name": "sft", "shell": shell, **keys}])
    said = project.run("up", "job").expect(1).stderr
    assert "/sft_20" in said
    assert "--from-checkpoint" not in said


def test_named_metrics_are_in_the_progress_row(project):
    regex = r"tick (?P<step>\d+) acc (?P<accuracy>\S+)"
    project.add_run("job", shell="echo tick 5 acc 0.75", progress_regex=regex)
    project.ok("up", "job")
    assert re.search(r"progress: +step 5, accuracy 0.75\n", project.ok("status").stdout)


def test_a_script_that_ignores_its_checkpoint_is_not_sent_to_resume_again(project):
    project.script(
        "train",
        """
        if [ -e $CONTAINERRUN_WORKSPACE/mended ]; then echo "given $*"; exit; fi
        echo '  2%|          | 1/50 [00:01<00:49, 1.0it/s]'; echo "{'loss': 2.5}"
        folder=$CR_RUN_DIR/out/checkpoint-20; mkdir -p "$folder"
        echo weights >"$folder/pytorch_model"; echo '{"global_step": 20}' >"$folder/trainer_state.json"
        exit 1
        """,
    )
    project.add_run("job", command="./train --output_dir ${run_dir}/out", trainer="hf", retries=1, retry_delay=0)
    said = project.run("up", "job").expect(1).stderr
    assert project.status()["failure"]["cause"] == "not-resumed"
    assert "up job --resume" not in said
    paste(project, re.search("to check: +(.*)", said)[1], ".")
    project.write("mended")
    paste(project, re.search("once mended: +(.*)", said)[1], ".")
    assert f"{project.run_dirs()[0]}/out/checkpoint-20" in project.log()


def test_status_says_when_going_on_would_start_again(project):
    project.add_run("job", shell="echo step 7/10 loss 1.5; exit 3")
    assert "none is known, so the training would start from its beginning" in project.run("up", "job").expect(1).stderr
