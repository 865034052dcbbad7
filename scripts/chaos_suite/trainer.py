"""The two trainers, and the weights that each reaches with nothing in its way."""

import hashlib
import os
import re
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from support import CHECKOUT
from support.paths import provide

DEMO = CHECKOUT / "containerrun/templates/demo"
PROGRAM = "train_gpt2cu"
TORCH_SCRIPT = Path(__file__).with_name("torch_train.py")
STEPS, STEP_MS = 12, 40
FLAGS = f"-e d12 -b 1 -t 16 -d 64 -x {STEPS} -n 3 -v 6 -m 1 -s 0"
TRAIN, VAL = "data/stories_train_*.bin", "data/stories_val_*.bin"
LAST_MODEL = f"model_{STEPS:08}.bin"


class Trainer(NamedTuple):
    program: Path
    """The compiled demo, or the Python that has torch."""
    ranks: int
    weights: bytes
    checksum: str

    def last_line(self, rank: int) -> str:
        return f"rank {rank} of {self.ranks}: done, weights checksum {self.checksum}\n"


def _compiled() -> Path:
    sources = [DEMO / "Makefile", *sorted((DEMO / "llmc").iterdir())]
    digest = hashlib.sha256(b"".join(path.read_bytes() for path in sources)).hexdigest()[:8]
    cache = Path(os.environ.get("TESTBED_CACHE", "/var/cache/containerrun-testbed"))
    program = cache / f"{PROGRAM}-{digest}"
    if not program.exists():
        cache.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=cache) as folder:
            shutil.copytree(DEMO, folder, dirs_exist_ok=True)
            subprocess.run(["make", "-s", "-C", folder, PROGRAM, "PRECISION=FP32"], check=True)
            Path(folder, PROGRAM).replace(program)
    return program


def _result(program: Path, ranks: list[subprocess.Popen[str]], folder: str) -> Trainer:
    [checksum] = set(re.findall(r"checksum (\w+)", "".join(rank.communicate()[0] for rank in ranks)))
    return Trainer(program, len(ranks), Path(folder, LAST_MODEL).read_bytes(), checksum)


def demo() -> Trainer:
    """The reference is trained without containerrun, so that no fault of its own can hide in it."""
    program = _compiled()
    with tempfile.TemporaryDirectory() as folder:
        argv = [str(program), *FLAGS.split(), "-i", TRAIN, "-j", VAL, "-o", folder, "-pi", "fs", "-pf", folder]
        argv += ["-pn", "4", "-pg", "4", "-pr"]
        ranks = [subprocess.Popen([*argv, str(n)], cwd=DEMO, stdout=subprocess.PIPE, text=True) for n in range(4)]
        return _result(program, ranks, folder)


def torch() -> Trainer:
    python = provide("torch") / "bin/python"
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": "2", "GLOO_SOCKET_IFNAME": "lo"}
    with tempfile.TemporaryDirectory() as folder:
        argv = [python, "-I", TORCH_SCRIPT, folder]
        ranks = [subprocess.Popen(argv, env=env | {"RANK": n}, stdout=subprocess.PIPE, text=True) for n in "01"]
        return _result(python, ranks, folder)
