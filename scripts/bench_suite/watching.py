"""The rows on what watching a run costs."""

import re
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from support import wait_until
from support.host import Word

from bench_suite import peers
from bench_suite.figures import Figure, medians
from bench_suite.workspace import RANKS, Job, Workspace

_FLAT_MB = 2
_CPU_WINDOW_S = 30  # the default metrics_interval, so that it holds one GPU sample
_LOG_LINES = 300_000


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


def _print_until(space: Workspace, job: Job, name: str, lines: int, step: int) -> None:
    """Returns once the driver itself has read that far: `status` could read the end of the log on its own."""
    job.order(f"print {lines} 0")
    progress = space.run_dir(name) / ".containerrun/progress.json"
    wait_until(lambda: re.search(rf'"step": ?{step}\b', progress.read_text()), f"the driver to read step {step}")


def memory(space: Workspace, _rounds: int) -> Iterator[Figure]:
    space.add_run("memory")
    with space.job(space.up("memory"), RANKS) as job:
        driver = space.driver_pid(space.run_dir("memory"))
        _print_until(space, job, "memory", 1000, 1000)
        before = _megabytes(driver)
        _print_until(space, job, "memory", 1_000_000, 1_001_000)
        after = _megabytes(driver)
    torchrun = _peer_megabytes(space, peers.torchrun(space), "torchrun")
    compose = _peer_megabytes(space, peers.compose(space), "docker-compose")
    others = f"torchrun {torchrun:.0f} MB; Compose {compose:.0f} MB"
    yield Figure("driver memory", f"{before:.1f} MB", others, "at most 60 MB", max(before, after) <= 60)
    ours, flat = f"{after:.1f} MB ({after - before:+.1f})", after - before <= _FLAT_MB
    yield Figure("the same after a million log lines", ours, "", f"flat: at most +{_FLAT_MB} MB", flat)


def cpu(space: Workspace, _rounds: int) -> Iterator[Figure]:
    space.add_run("cpu")
    with space.job(space.up("cpu"), RANKS) as job:
        job.order(f"print {10 * (_CPU_WINDOW_S + 2)} 100")
        clock = ~space.driver_pid(space.run_dir("cpu")) << 3 | 2  # what clock_getcpuclockid gives on Linux
        time.sleep(1)
        before = time.clock_gettime(clock)
        time.sleep(_CPU_WINDOW_S)
        percent = 100 * (time.clock_gettime(clock) - before) / _CPU_WINDOW_S
    yield Figure("driver CPU while training", f"{percent:.2f}% of a core", "", "under 0.5%", percent < 0.5)


def throughput(space: Workspace, rounds: int) -> Iterator[Figure]:
    space.add_run("throughput", gpus=1, keep=1)

    def lines_a_second(argv: list[Word]) -> float:
        with space.job(argv, 1) as job:
            job.order(f"print {_LOG_LINES} 0")
            return _LOG_LINES / (job.times("printed")[0] - job.times("printing")[0])

    contenders = {"ours": space.up("throughput"), "file": peers.shell(space, 1)}
    rate = medians(3 * rounds, {name: partial(lines_a_second, argv) for name, argv in contenders.items()})
    ratio = rate["ours"] / rate["file"]
    ours, beside = f"{rate['ours']:,.0f} lines/s ({ratio:.2f}x)", f"line-buffered to a file {rate['file']:,.0f} lines/s"
    yield Figure("a rank's log throughput", ours, beside, "at least 0.9x", ratio >= 0.9)
