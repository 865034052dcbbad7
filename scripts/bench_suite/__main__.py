"""Time containerrun beside its peers on a test bed, and print a Markdown table. Use an idle machine."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from support import Bed
from support.paths import provide

from bench_suite import (
    experiments,
    goodput,
    goodput_tables,
    healing,
    in_ranks,
    phases,
    reading,
    starting,
    stops,
    stops_tables,
    watching,
)
from bench_suite.fault_trace import short_trace, trace
from bench_suite.figures import TABLE_HEAD, as_row
from bench_suite.search import search
from bench_suite.workspace import Workspace

ROWS = {
    "restart": healing.restart,
    "blame": healing.blame,
    "step-time": healing.step_time,
    "hooks": in_ranks.hooks,
    "sweep": experiments.sweep,
    "search": search,
    "queue": experiments.queue,
    "snapshot": experiments.snapshot,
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
    "long-log": reading.long_log,
    "old-runs": reading.old_runs,
    "imports": reading.imports,
}
_NEED_PEERS = {"launch", "crash", "memory"}
_NEED_TORCH = {"restart", "blame", "step-time", "hooks", *_NEED_PEERS}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add, rows, names = parser.add_argument, ["goodput", "stops", *ROWS], list(goodput.CONTENDERS)
    add("--only", metavar="ROW", nargs="+", choices=rows, default=rows, help=f"any of {', '.join(rows)}")
    add("--rounds", type=int, default=7, help="samples behind each median (7)")
    add("--seed", type=int, default=1, help="of goodput's trace of faults (1)")
    add("--contenders", metavar="NAME", nargs="+", choices=names, default=names, help=f"of goodput: {', '.join(names)}")
    add("--quick", action="store_true", help="only goodput, with fewer faults, beside torchrun and ft_launcher")
    add("--in-folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.quick:
        options.only, options.contenders = ["goodput"], [n for n in goodput_tables.QUICK if n in options.contenders]
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def _measure(options: argparse.Namespace) -> int:
    """Each row is printed as soon as it is measured, and one that fails does not stop the rest."""
    code, load = 0, os.getloadavg()[0]
    print(TABLE_HEAD, flush=True)
    with closing(Workspace(options.in_folder)) as space:
        for row in filter(ROWS.__contains__, dict.fromkeys(options.only)):
            began = time.monotonic()
            try:
                for figure in ROWS[row](space, options.rounds):
                    print(as_row(figure), flush=True)
            except Exception:
                traceback.print_exc()
                code = 1
            print(f"{row} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    print(f"\nMedians of {options.rounds} rounds on {os.cpu_count()} cores; load average {load:.1f} at the start.")
    return code


@contextmanager
def _bed(suffix: str = "", *nodes: str) -> Iterator[tuple[Bed, Path]]:
    """With a folder to work in. A bed that was up already stays up."""
    bed = Bed(Path((os.environ.get("TESTBED_DIR") or f"/tmp/bench-{os.getpid()}").rstrip("/") + suffix).resolve())
    was_up = bed.is_on("login")
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        try:
            bed.testbed("up", *nodes)
            yield bed, Path(folder)
        finally:
            if was_up:
                bed.restore()
            else:
                bed.testbed("down")


def _goodput(options: argparse.Namespace) -> int:
    """From outside the nodes, since some lose their power. Its many nodes are a bed of their own."""
    contenders = list(dict.fromkeys(options.contenders))
    faults = {name: trace(options.seed, 12) for name in contenders}
    if options.quick:
        faults = {name: short_trace(waits=name != goodput_tables.TUNED) for name in contenders}
    with _bed("-goodput", str(goodput.nodes_for(contenders))) as (bed, folder):
        results, is_whole = goodput.measure(bed, folder, faults)
        targets = map(as_row, goodput_tables.targets(results))
        tables = goodput_tables.measured(results), goodput_tables.projected(results), "\n".join([TABLE_HEAD, *targets])
        print(*tables, sep="\n\n", end="\n\n", flush=True)
    return int(not is_whole)


def _stops() -> None:
    with _bed("-stops", str(stops.NODES)) as (bed, folder):
        results = stops.measure(bed, folder)
    targets = "\n".join([TABLE_HEAD, *map(as_row, stops_tables.targets(results))])
    print(stops_tables.measured(results), stops_tables.projected(results), targets, sep="\n\n", end="\n\n", flush=True)


def _on_a_node(options: argparse.Namespace) -> int:
    """Start this program again on node1."""
    with _bed() as (bed, folder):
        bed.testbed("load", "gcc")
        if _NEED_TORCH.intersection(options.only):
            provide("torch")  # here, as the node has no network
        if _NEED_PEERS.intersection(options.only):
            bed.testbed("load", "python", "node1")
            provide("compose")
        argv = [sys.executable, "-m", "bench_suite", *sys.argv[1:], "--in-folder", str(folder)]
        return subprocess.run(bed.host("node1").wrap(argv, Path("/"))).returncode


def _main(options: argparse.Namespace) -> int:
    if options.in_folder:
        return _measure(options)
    code = _goodput(options) if "goodput" in options.only else 0
    if "stops" in options.only:
        _stops()
    return (_on_a_node(options) if ROWS.keys() & options.only else 0) or code


if __name__ == "__main__":
    given = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(_main(given))
    except KeyboardInterrupt:
        sys.exit(130)
