"""Time containerrun beside its peers on a test bed, and print a Markdown table. Use an idle machine."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path

from support import Bed
from support.paths import provide

from bench_suite import phases, reading, starting, watching
from bench_suite.figures import table
from bench_suite.workspace import Workspace

ROWS = {
    "launch": starting.launch,
    "profile": phases.profile,
    "crash": starting.crash,
    "nodes": starting.nodes,
    "retry": starting.retry,
    "memory": watching.memory,
    "cpu": watching.cpu,
    "throughput": watching.throughput,
    "shards": starting.shards,
    "big-log": reading.big_log,
    "old-runs": reading.old_runs,
    "imports": reading.imports,
}
_NEED_PEERS = {"launch", "crash", "memory"}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add = parser.add_argument
    add("--only", metavar="ROW", nargs="+", choices=ROWS, default=list(ROWS), help=f"any of {', '.join(ROWS)}")
    add("--rounds", type=int, default=7, help="samples behind each median (7)")
    add("--in-folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def _measure(options: argparse.Namespace) -> int:
    figures, load = [], os.getloadavg()[0]
    with closing(Workspace(options.in_folder)) as space:
        for row in dict.fromkeys(options.only):
            began = time.monotonic()
            figures += (new := list(ROWS[row](space, options.rounds)))
            print(f"{row} ({time.monotonic() - began:.0f} s): {'; '.join(one.ours for one in new)}", file=sys.stderr)
    print(table(figures))
    print(f"\nMedians of {options.rounds} rounds on {os.cpu_count()} cores; load average {load:.1f} at the start.")
    return 0


def _on_a_node(options: argparse.Namespace) -> int:
    """Start this program again on node1. A bed that was up already stays up."""
    bed = Bed(Path(os.environ.get("TESTBED_DIR") or f"/tmp/bench-{os.getpid()}").resolve())
    was_up = bed.is_on("login")
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        try:
            bed.testbed("up")
            bed.testbed("load", "gcc")
            if _NEED_PEERS.intersection(options.only):
                bed.testbed("load", "python", "node1")
                for peer in ("torch", "compose"):
                    provide(peer)  # here, as the node has no network
            argv = [sys.executable, "-m", "bench_suite", *sys.argv[1:], "--in-folder", folder]
            return subprocess.run(bed.host("node1").wrap(argv, Path("/"))).returncode
        finally:
            if was_up:
                bed.restore()
            else:
                bed.testbed("down")


if __name__ == "__main__":
    given = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(_measure(given) if given.in_folder else _on_a_node(given))
    except KeyboardInterrupt:
        sys.exit(130)
