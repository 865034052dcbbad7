"""The row on what the driver costs while a run trains."""

import re
import time
from collections.abc import Iterator
from pathlib import Path

from support.host import Word

from bench_suite import peers
from bench_suite.figures import Figure
from bench_suite.workspace import RANKS, Workspace

_CPU_WINDOW_S = 30  # the default metrics_interval, so that it holds one GPU sample


def _megabytes(pid: int) -> float:
    [kibibytes] = re.findall(r"VmRSS:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(kibibytes) * 1024 / 1e6


def _peer_megabytes(space: Workspace, argv: list[Word], program: str) -> float:
    def is_it(folder: Path) -> bool:
        try:
            return any(word.endswith(f"bin/{program}") for word in (folder / "cmdline").read_text().split("\0")[:2])
        except OSError:
            return False

    with space.job(argv, RANKS):
        [folder] = filter(is_it, Path("/proc").glob("[0-9]*"))
        return _megabytes(int(folder.name))


def driver(space: Workspace, _rounds: int) -> Iterator[Figure]:
    """Rank 0 prints ten step lines a second. The attached `up`, which can be closed, is not counted."""
    space.add_run("watched")
    with space.job(space.up("watched"), RANKS) as job:
        job.order(f"print {10 * (_CPU_WINDOW_S + 2)} 100")
        pid = space.driver_pid(space.run_dir("watched"))
        clock = ~pid << 3 | 2  # what clock_getcpuclockid gives on Linux
        time.sleep(1)
        before = time.clock_gettime(clock)
        time.sleep(_CPU_WINDOW_S)
        percent, megabytes = 100 * (time.clock_gettime(clock) - before) / _CPU_WINDOW_S, _megabytes(pid)
    torchrun = _peer_megabytes(space, peers.torchrun(space), "torchrun")
    compose = _peer_megabytes(space, peers.compose(space), "docker-compose")
    ours, others = (
        f"{megabytes:.0f} MB, {percent:.2f}% of a core",
        f"torchrun {torchrun:.0f} MB; Compose {compose:.0f} MB",
    )
    yield Figure("the driver while training", ours, others, "under 60 MB and 0.5%", megabytes < 60 and percent < 0.5)
