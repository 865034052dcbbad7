"""llm.c's own habits: which checkpoints it resumes from, its command line, and what it prints."""

import json
import os
import re
import struct
import subprocess

import pytest
from support import files
from test_demo_trainer import binary, trainer  # noqa: F401

from containerrun.logs.lines import ProgressParser, Reading
from containerrun.trainers.base import Command, Setup
from containerrun.trainers.files import LocalFiles
from containerrun.trainers.llmc.flags import flags_of
from containerrun.trainers.llmc.lines import LlmcLines
from containerrun.trainers.llmc.trainer import Llmc

# Seen with the public llm.c: on shards of 20, 20 and 7 batches, with two ranks and two batches a step, it resumes by
# itself from only these of steps 1 to 60.
BATCHES = [20, 20, 7]
ACCEPTED = [1, 2, 3, 34, 35, 36, 37]
FLAGS = "-i train_*.bin -d 128 -x 60 -n 1 -v 100"


@pytest.fixture
def saved(trainer):  # noqa: F811
    """A run of the demo trainer on unequal shards, and how to ask for its checkpoints."""
    for number, batches in enumerate(BATCHES):
        (trainer.folder / f"train_{number}.bin").write_bytes(files.shard(64 * batches + 1))
    trainer.run(FLAGS)

    def setup(flags="", skip=(), ranks="-pi fs -pn 2 -pr 0"):
        argv = f"train_gpt2cu -i train_*.bin -o {trainer.out} -b 2 -t 16 -d 128 -x 60 {ranks} {flags}".split()
        return Setup(argv, 2, str(trainer.out), LocalFiles(), lambda path: str(trainer.folder / path), skip)

    return setup


def by_step(setup):
    llmc = Llmc()
    return {found.step: found for file in llmc.candidates(setup) if (found := llmc.inspect(file, setup))}


def accepted(setup):
    return sorted(step for step, found in by_step(setup).items() if not Llmc().refusal(found, setup))


@pytest.mark.long
def test_the_demo_trainer_rejects_what_llmc_does(saved, trainer):  # noqa: F811
    for step in range(60, 0, -1):
        if step in (38, 37, 34, 33, 4, 3):
            ranks = trainer.start(f"{FLAGS} -y 1 -n 0")
            said = "".join(process.communicate(timeout=60)[0] for process in ranks)
            assert ("shard_num_samples ==" not in said) == (step in ACCEPTED)
        (trainer.out / f"DONE_{step:08}").unlink()


def test_every_checkpoint_on_unequal_shards_is_taken_and_none_is_altered(saved, trainer):  # noqa: F811
    setup = saved()
    assert accepted(setup) == list(range(1, 61))
    before = {path: path.read_bytes() for path in trainer.out.glob("*_00000020*")}
    subprocess.run(["sh"], input=Llmc().selection_script(by_step(setup)[20], setup), text=True, check=True)
    assert {path: path.read_bytes() for path in before} == before
    assert (trainer.out / "state_99999999_00000.bin").exists() and max(by_step(setup)) == 60


def test_ranks_under_mpirun_are_given_one_listing(saved):
    assert accepted(saved(ranks="")) == list(range(1, 61))
    setup = saved(ranks="")
    assert len({tuple(words) for words in Llmc().selection_words(by_step(setup)[20], setup).values()}) == 1


def test_other_settings_are_refused_and_what_cannot_be_told_is_tried(saved, trainer):  # noqa: F811
    found = by_step(saved())[1]
    reasons = {"-b 1": "same -b, -t", "-pn 1": "by 2 ranks", "-w 0": "with -w 1", "-i train_[01].bin": "not 2"}
    for flags, reason in reasons.items():
        assert reason in Llmc().refusal(found, saved(flags))
        assert not Llmc().refusal(found, saved(flags, skip=("resume",)))
    assert not Llmc().refusal(found, saved("-i out-of-reach/*.bin"))
    for path in trainer.out.glob("state_*"):  # a fork's, with a smaller optimizer
        os.truncate(path, 5000)
    assert len(accepted(saved("-b 1"))) == 60


def test_a_file_that_is_cut_short_is_torn_and_a_strange_one_is_not(saved, trainer):  # noqa: F811
    for name, cut in (("model_00000001", 1), ("state_00000002_00001", 1), ("state_00000003_00000", 100_000)):
        path = trainer.out / f"{name}.bin"
        os.truncate(path, path.stat().st_size - cut)
    (trainer.out / "state_00000004_00000.bin").write_bytes(files.header(20240527, 2) + b"another version")
    assert sorted(by_step(saved())) == list(range(4, 61))


@pytest.mark.parametrize("pinned", [True, False])
@pytest.mark.long
def test_each_resume_on_unequal_shards_goes_on_from_the_newest_checkpoint(project, pinned):
    """The later ones start from what a resumed attempt has saved."""
    project.copy_demo()
    for number, batches in enumerate((9, 20, 7, 13)):
        project.shard(f"train_{number}.bin", 512 * batches + 1)
    keys = [
        "data.train=train_*.bin",
        f"data.pin={pinned}",
        "checkpoint_every=4",
        "sample_every=0",
        "params.max_steps=60",
    ]
    words = ["up", "demo", *(f"--set={key}" for key in keys)]
    project.ok(*words)
    calm = project.run_dir()

    # Two steps on: in the very next one, rank 1 can die before rank 0 has marked the checkpoint as whole.
    project.run(*words, "--set=env.DEMO_FAULT=1:10:segv").expect(1)
    for crash in (22, 38):
        project.run("up", "demo", "--resume", "--allow-changes", f"--set=env.DEMO_FAULT=1:{crash}:segv").expect(1)
    project.ok("up", "demo", "--resume", "--allow-changes", "--set=env.DEMO_FAULT=1:99:segv")
    logs = project.log(0) + project.log(1)
    assert re.findall(r"rank 1: resuming from step (\d+)", logs) == ["8", "20", "36"] and "another order" not in logs
    assert (project.run_dir() / "model_00000060.bin").read_bytes() == (calm / "model_00000060.bin").read_bytes()
    assert not list(project.run_dir().glob("*99999999*"))


@pytest.mark.long
def test_from_checkpoint_is_checked_against_the_state_file(project):
    project.copy_demo()
    project.ok("up", "demo", "--set=params.max_steps=8")
    given = ["demo", "--from-checkpoint", project.run_dir()]
    for change, reason in {
        "params.max_steps=8": "llm.c would train nothing",
        "micro_batch_size=2": "the same -b, -t and shards",
        "data.train=data/*_000001.bin": "written with 2 training shards",
        "ranks_per_node=1": "more than 1 ranks",
    }.items():
        assert reason in project.run("plan", *given, "--set", change).expect(2).stderr
    project.ok("up", *given, "--set=params.max_steps=12")
    assert "resuming from step 8" in project.log() and project.status()["progress"]["step"] == 12


def test_it_resumes_when_something_else_starts_the_ranks(project, binary):  # noqa: F811
    project.copy_demo()
    script = """
    shift 2; meet=$(mktemp -d "$PWD/meet.XXXXXX")
    "$@" -pi fs -pf "$meet" -pn 2 -pr 1 &
    "$@" -pi fs -pf "$meet" -pn 2 -pr 0; code=$?; wait; exit $code
    """
    project.script(project.bin / "mpirun", script)
    command = f"mpirun -np 2 {binary} -e d12 -i data/*train* -j data/*val* -o ${{run_dir}} -t 64 -x 12 -n 4"
    env = {"DEMO_FAULT": "1:10:segv", "DEMO_FAULT_ONCE": "fired"}
    project.add_run("job", trainer="llmc", launcher="once", command=command, env=env, retries=1, retry_delay=0)
    project.ok("up", "job")
    assert "rank 1: resuming from step 8" in project.log()


WRAPPERS = ["", "nice", "nice -n 10", "nsys profile -o p", "nsys profile -o out/p --stats=true", "numactl -l", "python"]
WRAPPERS += ["nsys profile -o train_gpt2cu", "numactl --cpunodebind=0 -m 0", "env A=1 taskset -c 0-3", "mpirun -np 8"]


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("program", ["./train_gpt2cu", "${build_dir}/fork"])
def test_a_wrappers_flags_are_not_the_programs(wrapper, program):
    flags = flags_of(f"{wrapper} {program} -o runs/train_gpt2cu -bs 8 -x -1".split())
    assert flags == {"-o": "runs/train_gpt2cu", "-b": "8", "-x": "-1"}


def tokenizer(project):
    project.write("gpt2_tokenizer.bin", files.header(20240328, 2, 50257, 50256))


def small_model(project, missing=0):
    size = 4 * (100 + 1024 + 25 + 2) - missing
    project.write("small.bin", files.header(files.MODEL_MAGIC, 3, 1024, 100, 1, 1, 1, 100) + bytes(size))


@pytest.fixture
def plan(project):
    project.shard("train.bin", 100_000)
    project.write("low.bin", files.header(files.SHARD_MAGIC, 1, 9000) + struct.pack("<H", 99) * 9000)
    command = "nice -n 10 ./train_gpt2cu -e d12 -i train.bin -j train.bin -o ${run_dir} -x 10"
    project.add_run("job", launcher="llmc", command=command)
    tokenizer(project)
    small_model(project)
    return lambda flags, *options: project.run("plan", "job", *options, "--", *flags.split())


TRAPS = [
    ("-wd 0.1", "flags", "takes it for -w. You may mean -c"),
    ("-lr 0.1", "flags", "no flag -lr"),
    ("-l abc", "values", "would read -l 'abc' as 0"),
    ("-k cos", "values", "no schedule -k 'cos'"),
    ("-bs 3 -d 4096", "batch", "not a multiple of -b 3"),
    ("-t 63 -s 0", "sequence", "not a multiple of 4"),
    ("-e d13", "model", "no model -e d13"),
    ("-t 64 -g 66", "sampling", "Give -g 64 or less"),
    ("-e small.bin -i low.bin -j low.bin", "sampling", "the end token of gpt2_tokenizer.bin, 50256"),
    ("-e small.bin -s 0", "vocabulary", "has the token 122"),
    ("-o a/b", "paths", "only the last folder"),
    ("-pi tcp -ps node1", "ranks", "no IPv4 address"),
]


@pytest.mark.long
def test_each_trap_is_refused_by_name_and_can_be_let_through(plan):
    for flags, check, message in TRAPS:
        said = plan(flags).expect(2).stderr
        assert message in said and f'skip_checks = ["{check}"]' in said, flags
    checks = json.dumps(sorted({check for _, check, _ in TRAPS}))
    plan(" ".join(flags for flags, *_ in TRAPS), f"--set=skip_checks={checks}").expect(0)


def test_what_may_work_is_only_a_warning(plan, project):
    assert plan("-l 3e-4 -t 64 -g 65").expect(0).stderr == ""
    (project.dir / "gpt2_tokenizer.bin").unlink()
    said = plan("-x 0 -m 0 -bs 8").expect(0).stderr
    for warning in ("only evaluates and samples", "NaN validation loss", "reads it as -b", "without gpt2_tokenizer"):
        assert warning in said
    small_model(project, missing=1)
    assert "small.bin is truncated" in plan("-e small.bin").expect(2).stderr


@pytest.mark.parametrize(
    ("words", "shell", "is_llmc"),
    [
        ("mpirun -np 8 ./train_gpt2cu -e d12", "", True),
        ("", "cd x\n./train_gpt2cu \\\n -i a", True),
        ("make train_gpt2cu", "", False),
        ("python train_gpt2.py -e 1", "", False),
    ],
)
def test_it_is_recognised(words, shell, is_llmc):
    assert Llmc().recognises(Command(words.split(), shell, "", "/w", {}, "once", 1, 1, 0)) == is_llmc


def step_line(step, speed):
    figures = "loss 3.500000 (+nanz)| norm 1.2500 (+nanz)| lr 3.00e-04 | 500.00 ms | 41.5% bf16 MFU"
    return f"step {step:4}/900 | {figures} | {speed} tok/s\n"


def read(text, flags=""):
    return list(ProgressParser("", LlmcLines(f"train_gpt2cu {flags}".split())).read_all(text.encode()))


def test_its_lines_are_read_and_its_samples_are_not():
    table = "| val_loss_every        | 20     |\nevaluating HellaSwag: 10/79\r"
    sample = f"generating:\n---\nval loss nan\n{step_line(899, 1)}\n---\nskipping update due to loss z-score of 9.0\n"
    assert read(f"{table}{step_line(1, 8000)}val loss 3.25\nHellaSwag: 30/100 = 0.300000\n{sample}") == [
        Reading(1, 900, 3.5, None, 8000, {"grad_norm": 1.25, "lr": 0.0003, "mfu": 41.5}),
        Reading(val_loss=3.25),
        Reading(metrics={"hellaswag": 0.3}),
    ]
    assert read("val loss -nan\n")[0].diverged and not read("val loss -nan\n", "-m 0")


def test_throughput_is_right_after_a_resume():
    start = "batch_size B=4 * seq_len T=1024 * num_processes=1 and total_batch_size=4096\n"
    assert read(step_line(1, 8000) + start + step_line(501, 410))[-1].tokens_per_second == 8192
    assert read(step_line(501, 410), "-d 8192")[0].tokens_per_second == 16384
