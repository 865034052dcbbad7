"""A workspace in which any contender can start the same ranks, and the stamps that those ranks write."""

import os
import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from support import Host, Project, Running, wait_until
from support.host import Word

HERE = Path(__file__).parent
IMAGE = "testbed/gcc"
RANKS = 8
_TRAINER = "${build_dir}/rank -e d12 -i ${train_pattern} -j ${val_pattern} -o ${run_dir} -b 1 -t 64 -d 4096"


class Job:
    """Ranks that are running. Times are seconds on the monotonic clock, which containers share."""

    def __init__(self, folder: Path, began: float, command: Running) -> None:
        self.began, self.command, self._folder = began, command, folder

    def times(self, what: str, count: int = 1) -> list[float]:
        """Wait for so many stamps of one kind."""

        def found() -> list[float] | None:
            over = self.command.done
            lines = (line.split() for line in (self._folder / "stamps").read_text().split("\n")[:-1])
            times = sorted(int(nanoseconds) / 1e9 for kind, nanoseconds in lines if kind == what)
            assert len(times) >= count or not over, f"it ended before {count} '{what}':\n{self.command.wait()!r}"
            return times if len(times) >= count else None

        return wait_until(found, lambda: f"{count} '{what}' from {self.command.argv}\n{self.command.stderr}")

    def order(self, text: str) -> None:
        (self._folder / "orders").write_text(text + "\n")


class Workspace(Project):
    """It is on the bed's node, where this process is too, so no timing includes the way in."""

    def __init__(self, root: Path) -> None:
        super().__init__(root, Host())
        del self.env["DOCKER_HOST"]
        self.meeting = self.dir / "meeting"
        self.write("meeting/stamps")
        os.mkfifo(self.meeting / "orders")
        for name in ("rank.c", "launcher.sh"):
            shutil.copy(HERE / name, self.dir)
        for name in ("val_0", *(f"train_{number}" for number in range(8))):
            self.shard(f"data/{name}.bin", 100_000)
        self.write(".gitignore", "*\n!rank.c\n")
        git = "git init -q; git add .; git -c user.name=bench -c user.email=bench@localhost commit -qm start"
        self.spawn("sh", "-ec", f"cc -O2 -o peer-rank rank.c; {git}").wait().expect(0)
        # `env` and `shared` are how the ranks reach the bench. The rest is what any llm.c run has.
        self.defaults = {
            "image": IMAGE,
            "gpus": 8,
            "launcher": "llmc",
            "command": _TRAINER,
            "env": {"BENCH_DIR": "meeting"},
            "shared": ["meeting"],
            "data": {"train": "data/train_*.bin", "val": "data/val_*.bin", "total_batch_size": 4096},
            "build": {"command": "cc -O2 -o rank rank.c", "inputs": ["rank.c"], "outputs": ["rank"]},
        }

    @contextmanager
    def job(self, argv: list[Word], ranks: int) -> Iterator[Job]:
        """Start a contender and wait for its ranks. Rank 0 crashes at the end, which every contender must survive."""
        self.write("meeting/stamps")
        began = time.monotonic()
        job = Job(self.meeting, began, self.spawn(*argv))
        job.times("up", ranks)
        yield job
        job.order("crash")
        job.command.wait()

    def up(self, name: str, *words: Word) -> list[Word]:
        return [self.program, "up", name, *words]
