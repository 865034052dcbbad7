"""The demo trainer stands in for llm.c in every other test, so its likeness is checked here, on the bare binary."""

import math
import os
import re
import signal
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
from support import CHECKOUT, wait_until

ROOT = CHECKOUT
DEMO = ROOT / "containerrun/templates/demo"
SHARD_MAGIC, MODEL_MAGIC, STATE_MAGIC = 20240520, 20240326, 20240527
SMALL = "-e d12 -o out -b 2 -t 16 -x 12 -l 0.01 -q 0.1 -u 2 -v 4 -m 2 -s 0 -n 4"
Z = r"\(\+nanz\)|\([+-]\d+\.\d\dz\)"
STEP_LINE = re.compile(
    rf"step [ \d]{{4}}/\d+ \| loss \d+\.\d{{6}} ({Z})\| norm \d+\.\d{{4}} ({Z})\| lr \d\.\d\de-\d\d"
    r" \| \d+\.\d\d ms \| \d+\.\d% bf16 MFU \| \d+ tok/s"
)


def build(folder, *variables):
    for name in ("Makefile", "llmc"):
        (folder / name).symlink_to(DEMO / name)
    subprocess.run(["make", "train_gpt2cu", "CFLAGS=-Werror", *variables], cwd=folder, check=True)
    return folder / "train_gpt2cu"


class Trainer:
    def __init__(self, binary, folder):
        self.binary, self.folder, self.out, self.processes = binary, folder, folder / "out", []

    def start(self, flags="", ranks=2, only=None, **knobs):
        sync = tempfile.mkdtemp(dir=self.folder)
        argv = [self.binary, "-i", DEMO / "data/*_train_*.bin", "-j", DEMO / "data/*_val_*.bin", *SMALL.split()]
        argv += ["-pi", "fs", "-pf", sync, "-pn", str(ranks), *flags.split()]
        options = {"cwd": self.folder, "env": knobs, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started = [subprocess.Popen([*argv, "-pr", str(rank)], text=True, **options) for rank in only or range(ranks)]
        self.processes += started
        return started

    def run(self, flags="", ranks=2, codes=None, **knobs):
        """Return each rank's output, having checked its exit code."""
        started = self.start(flags, ranks, **knobs)
        logs = [process.communicate(timeout=60)[0] for process in started]
        assert [process.returncode for process in started] == (codes or [0] * ranks), logs
        return logs


@pytest.fixture(scope="module")
def binary(tmp_path_factory):
    return build(tmp_path_factory.mktemp("fp32"), "PRECISION=FP32", "FORCE_NVCC_O=3")


@pytest.fixture
def trainer(binary, tmp_path):
    trainer = Trainer(binary, tmp_path)
    yield trainer
    for process in trainer.processes:
        with process:
            process.kill()


def write_header(path, *fields, body_bytes=0):
    path.write_bytes(struct.pack(f"<{len(fields)}i", *fields))
    os.truncate(path, 1024 + body_bytes)


def write_zeros(path, tokens):
    write_header(path, SHARD_MAGIC, 1, tokens, body_bytes=2 * tokens)


def header(path):
    return struct.unpack("<256i", path.read_bytes()[:1024])


def steps(log):
    return [int(step) for step in re.findall(r"^step +(\d+)/", log, re.M)]


def val_losses(log):
    return [float(loss) for loss in re.findall(r"^val loss (\S+)$", log, re.M)]


def checksum(logs):
    (common,) = {re.search(r"weights checksum (\w+)", log)[1] for log in logs}
    return common


def test_it_learns_and_prints_llmc_lines(trainer):
    logs = trainer.run("-x 130 -v 65 -n 0 -s 130")
    lines = [line for line in logs[0].splitlines() if line.startswith("step ")]
    assert steps(logs[0]) == list(range(1, 131))
    assert all(STEP_LINE.fullmatch(line) for line in lines)
    assert "(+nanz)" in lines[0] and "nan" not in lines[-1]
    first, _, last = val_losses(logs[0])
    assert last < first / 2
    assert "generating:\n---\n" in logs[0]
    assert "rank 1 of 2" in logs[1] and not steps(logs[1]) and checksum(logs)
    main_log = (trainer.out / "main.log").read_text()
    assert re.match(r"s:0 tel:\d\.\d{4}\ns:0 trl:\d\.\d{4} lr:0\.005000 norm:\d\.\d\d\n", main_log)
    assert os.listdir(trainer.out) == ["main.log"]


def test_two_ranks_average_to_what_one_computes(trainer):
    assert val_losses(trainer.run()[0]) == pytest.approx(val_losses(trainer.run("-b 4", ranks=1)[0]), abs=1e-3)


def test_tcp_and_fs_give_the_same_weights(trainer):
    # The port is fixed, so a loopback address of its own keeps this apart from parallel tests.
    address = "127.{}.{}.{}".format(*os.getpid().to_bytes(3, "big"))
    assert checksum(trainer.run(f"-pi tcp -ps {address}", ranks=3)) == checksum(trainer.run(ranks=3))


def test_checkpoint_files(trainer):
    trainer.run("-n 2 -nk 1 -nm 8")
    names = ("model_{:08}.bin", "state_{:08}_00000.bin", "state_{:08}_00001.bin", "DONE_{:08}")
    assert set(os.listdir(trainer.out)) == {"main.log"} | {name.format(step) for name in names for step in (8, 12)}
    assert header(trainer.out / "model_00000012.bin")[:3] == (MODEL_MAGIC, 3, 1024)
    state = header(trainer.out / "state_00000012_00001.bin")
    assert (*state[:4], state[10]) == (STATE_MAGIC, 1, 2, 1, 12)


@pytest.mark.parametrize(("fault", "code"), [("segv", -signal.SIGSEGV), ("exit7", 7)])
def test_resume_after_a_fault_is_bit_for_bit(trainer, fault, code):
    knobs = {"DEMO_FAULT": f"1:7:{fault}", "DEMO_FAULT_ONCE": "fired"}
    survivor, _ = trainer.run("-y 1", ranks=2, codes=[1, code], **knobs)
    assert steps(survivor)[-1] == 6
    assert re.search(r"^\[NCCL ERROR\].* remote process exited or there was a network error$", survivor, re.M)

    assert steps(trainer.run("-y 1", **knobs)[0])[0] == 5
    trainer.run("-o calm")
    name = "model_00000012.bin"
    assert (trainer.out / name).read_bytes() == (trainer.folder / "calm" / name).read_bytes()


def test_warm_start(trainer):
    before, after = trainer.run()[0], trainer.run("-e out/model_00000012.bin -o next")[0]
    assert val_losses(after)[0] == val_losses(before)[-1]
    assert steps(after)[0] == 1


@pytest.mark.parametrize(
    ("name", "flags", "damage"),
    [
        ("model_00000012.bin", "-y 1 -x 16", lambda data: data[:-1]),
        ("model_00000012.bin", "-e out/model_00000012.bin", lambda data: data[:1024]),
        ("state_00000012_00001.bin", "-y 1 -x 16", lambda data: data[:-1] + bytes([data[-1] ^ 1])),
    ],
)
def test_a_damaged_checkpoint_fails_before_any_step(trainer, name, flags, damage):
    trainer.run()
    path = trainer.out / name
    path.write_bytes(damage(path.read_bytes()))
    logs = trainer.run(flags, codes=[1, 1])
    assert name in logs[1] and not steps(logs[0])


def test_resume_needs_the_same_world_size(trainer):
    trainer.run()
    trainer.run("-y 1", ranks=1, codes=[-signal.SIGABRT])


@pytest.mark.parametrize(
    ("flags", "code", "message"),
    [
        ("-e bf16.bin", 1, "Precision is configured as FP32 but model at bf16.bin is not."),
        ("-e short.bin", 1, "Bad magic model file"),
        ("-i bf16.bin", 1, "Bad magic in the data file"),
        ("-i none*.bin", 1, "failed to glob pattern"),
        ("-j short.bin", -signal.SIGABRT, "shard_ntok"),
        ("-d 100", -signal.SIGABRT, "total_batch_size"),
        ("-t 2048", 1, "maximum of 1024"),
        ("-v 0", -signal.SIGFPE, ""),
        ("-pi mpi", 1, "MPI support is disabled"),
        ("--help 1", 1, "Usage:"),
    ],
)
def test_llmc_traps(trainer, flags, code, message):
    write_header(trainer.folder / "bf16.bin", MODEL_MAGIC, 5, 1024)
    write_zeros(trainer.folder / "short.bin", 32)
    assert message in trainer.run(flags, ranks=1, codes=[code])[0]


@pytest.mark.parametrize(("flags", "knobs"), [("-l 1000", {}), ("", {"DEMO_FAULT": "1:3:nan"})])
def test_divergence_exits_0(trainer, flags, knobs):
    assert math.isnan(val_losses(trainer.run(flags, **knobs)[0])[-1])


def test_a_hung_rank_dies_of_sigterm_and_loses_its_buffered_output(trainer):
    (process,) = trainer.start(ranks=1, DEMO_FAULT="0:5:hang", DEMO_FAULT_ONCE="fired")
    while not (trainer.folder / "fired").exists():
        assert process.poll() is None
        time.sleep(0.01)
    process.terminate()
    assert (process.communicate()[0], process.returncode) == ("", -signal.SIGTERM)


def test_a_rank_that_is_suspended_while_the_ranks_meet_goes_on(trainer):
    def suspend(process):
        process.send_signal(signal.SIGSTOP)
        os.waitpid(process.pid, os.WUNTRACED)

    def awaits_an_answer(process):
        folder = Path(f"/proc/{process.pid}")
        has_called = any(link.is_socket() for link in (folder / "fd").iterdir() if int(link.name) > 2)
        return has_called and (folder / "stat").read_text().rpartition(")")[2].split()[0] == "S"

    [first] = trainer.start("-pf .", only=[0])
    wait_until((trainer.folder / "ncclUniqueId.sync").exists)
    suspend(first)
    [second] = trainer.start("-pf .", only=[1])
    wait_until(lambda: awaits_an_answer(second))
    suspend(second)
    second.send_signal(signal.SIGCONT)
    first.send_signal(signal.SIGCONT)
    logs = [process.communicate(timeout=60)[0] for process in (first, second)]
    assert checksum(logs) == checksum(trainer.run())


def test_step_ms(trainer):
    durations = re.findall(r"\| ([\d.]+) ms", trainer.run("-x 2", DEMO_STEP_MS="50")[0])
    assert len(durations) == 2 and all(float(ms) >= 50 for ms in durations)


def test_gpu_sized_batches_of_any_tokens(trainer):
    write_zeros(trainer.folder / "zeros.bin", 2_700_001)
    write_zeros(trainer.folder / "high.bin", 65_537)
    with (trainer.folder / "high.bin").open("r+b") as file:
        file.seek(1024)
        file.write(struct.pack("<65536H", *range(65_536)))
    write_header(trainer.folder / "bare.bin", MODEL_MAGIC, 3, 1024)
    log, _ = trainer.run("-e bare.bin -i zeros.bin -j high.bin -b 32 -t 1024 -d 196608 -m 20 -r 1 -c 0.1 -f 0")
    assert "training on a sample of each batch" in log
    assert len(steps(log)) == 12 and math.isfinite(val_losses(log)[-1])


def test_16_ranks_of_the_default_precision_train_for_one_epoch(trainer):
    trainer.binary = build(trainer.folder, "USE_CUDNN=1", "NO_USE_MPI=1", "FORCE_NVCC_O=0")
    write_zeros(trainer.folder / "zeros.bin", 3 * 2_097_152 + 1)
    flags = "-i zeros.bin -j zeros.bin -x -1 -b 64 -t 1024 -d 2097152 -g 144 -h 1 -r 0 -z 1 -lg 0 -ge 0 -w 1 -pg 8"
    logs = trainer.run(flags, ranks=16)
    assert steps(logs[0]) == [1, 2, 3] and checksum(logs)
    assert header(trainer.out / "model_00000003.bin")[:2] == (MODEL_MAGIC, 5)


def test_the_committed_shards_are_what_the_script_makes(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/make-demo-data", tmp_path], check=True)
    made, committed = ({path.name: path.read_bytes() for path in top.iterdir()} for top in (tmp_path, DEMO / "data"))
    assert made == committed
