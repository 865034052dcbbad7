"""Time containerrun beside its peers on a test bed, and print the tables of docs/figures.md. Use an idle machine."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

from support import Bed
from support.paths import provide

from bench_suite import experiments, faults, growth, in_ranks, search, starting, stops, stops_tables, watching
from bench_suite.figures import TABLE_HEAD, as_row
from bench_suite.workspace import Workspace

SPEED = {
    "launch": starting.launch,
    "sweep": experiments.sweep,
    "hooks": in_ranks.hooks,
    "snapshot": experiments.snapshot,
    "driver": watching.driver,
    "nodes": starting.nodes,
    "queue": experiments.queue,
    **search.ROWS,
}
ROWS = ["faults", "stops", *SPEED, *growth.ROWS]
"""In the order in which they are measured: the most important first."""
_NEED_PEERS = {"launch", "driver"}


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("scripts/bench", description=__doc__)
    add, names = parser.add_argument, [*ROWS, "search", "growth"]
    usual = [name for name in ROWS if name not in search.ROWS]
    listed = f"any of {', '.join(names)}. Default: all but search"
    add("--only", metavar="ROW", nargs="+", choices=names, default=usual, help=listed)
    add("--rounds", type=int, default=6, help="samples behind each median (6)")
    peers = list(faults.CONTENDERS)
    add("--contenders", metavar="NAME", nargs="+", choices=peers, default=peers, help=f"of faults: {', '.join(peers)}")
    add("--in-folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    options.only = [name for name in ROWS if {name, name.split("-")[0]} & {*options.only}]
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    return options


def _show(name: str, lines: Callable[[], Iterable[str]]) -> bool:
    """Print each line as soon as it is measured. Return whether all were; an error does not stop the next row."""
    began = time.monotonic()
    try:
        for line in lines():
            print(line, flush=True)
    except Exception:
        traceback.print_exc()
        print(f"{name} FAILED after {time.monotonic() - began:.0f} s", file=sys.stderr)
        return False
    print(f"{name} took {time.monotonic() - began:.0f} s", file=sys.stderr)
    return True


def _speed(name: str, options: argparse.Namespace) -> Iterator[str]:
    """Each row has a workspace of its own, so that one that fails leaves no run on the cards."""
    with closing(Workspace(options.in_folder / name)) as space:
        yield from map(as_row, SPEED[name](space, options.rounds))


def _measure_here(options: argparse.Namespace) -> bool:
    shown = []
    for head, rows in (
        (TABLE_HEAD, {name: partial(_speed, name, options) for name in SPEED}),
        (growth.HEAD, {name: partial(lines, options.in_folder) for name, lines in growth.ROWS.items()}),
    ):
        if names := [name for name in rows if name in options.only]:
            print(head, flush=True)
            shown += [_show(name, rows[name]) for name in names]
            print(flush=True)
    return all(shown)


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


def _faults(options: argparse.Namespace) -> Iterator[str]:
    """From outside the nodes, since some lose their power. Its many nodes are a bed of their own."""
    contenders = list(dict.fromkeys(options.contenders))
    with _bed("-faults", str(faults.nodes_for(contenders))) as (bed, folder):
        results, is_whole = faults.measure(bed, folder, contenders, options.rounds)
        yield f"{faults.table(results)}\n"
    assert is_whole, "a contender did not meet every fault"


def _stops() -> Iterator[str]:
    with _bed("-stops", str(stops.NODES)) as (bed, folder):
        results, is_whole = stops.measure(bed, folder)
        yield f"{stops_tables.measured(results)}\n"
        yield f"{stops_tables.projected(results)}\n"
    assert is_whole, "a contender did not meet every stop"


def _on_a_node(options: argparse.Namespace) -> bool:
    """Start this program again on node1, so that no timing includes the way in."""
    with _bed() as (bed, folder):
        if SPEED.keys() & options.only:
            bed.testbed("load", "gcc")
        if {"hooks", *_NEED_PEERS}.intersection(options.only):
            provide("torch")  # here, as the node has no network
        if _NEED_PEERS.intersection(options.only):
            bed.testbed("load", "python", "node1")
            provide("compose")
        argv = [sys.executable, "-m", "bench_suite", *sys.argv[1:], "--in-folder", str(folder)]
        return subprocess.run(bed.host("node1").wrap(argv, Path("/"))).returncode == 0


def _main(options: argparse.Namespace) -> bool:
    if options.in_folder:
        return _measure_here(options)
    print(f"{os.cpu_count()} cores; load average {os.getloadavg()[0]:.1f} at the start", file=sys.stderr)
    own_beds = {"faults": partial(_faults, options), "stops": _stops}
    shown = [_show(name, lines) for name, lines in own_beds.items() if name in options.only]
    return (_on_a_node(options) if options.only - own_beds.keys() else True) and all(shown)


if __name__ == "__main__":
    given = _options()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        sys.exit(0 if _main(given) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
