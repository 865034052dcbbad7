"""Train under seeded faults, check the guarantees after each run, and print a Markdown table."""

import argparse
import os
import signal
import sys
import time
from collections import Counter, deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from chaos_suite import trainer
from chaos_suite.cases import FAULTS, MOMENTS, PLACES, Case, draw
from chaos_suite.rig import Rig
from chaos_suite.runner import Report, run_case

_SHORT_WAITS = {"TESTBED_KILL_WAIT": "2", "TESTBED_NODE_TIMEOUT": "9", "TESTBED_CRED_EXPIRE": "10"}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    add = parser.add_argument
    add("--runs", type=_count, default=500, help="how many cases to draw (500)")
    add("--seed", type=int, default=1, help="what they are drawn from (1)")
    add("--only", metavar="CASE", nargs="+", default=[], help="case numbers; or a place, fault or moment to keep")
    add("--jobs", type=_count, default=8, help="cases at once, each on a test bed of its own at $TESTBED_DIR-N (8)")
    add("--evidence", type=Path, metavar="DIR", help="where failed cases are kept ($TESTBED_DIR-evidence)")
    return parser


def _chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Case]:
    numbers = [int(word) for word in options.only if word.isdecimal()]
    words = {word for word in options.only if not word.isdecimal()}
    if unknown := words - {*PLACES, *FAULTS, *MOMENTS}:
        parser.error(f"--only {min(unknown)}: give a number, or one of {', '.join([*PLACES, *FAULTS, *MOMENTS])}")
    cases = [draw(options.seed, number) for number in numbers or range(1, options.runs + 1)]
    return [case for case in cases if words <= {case.place, case.fault, case.moment}] or parser.error("no such case")


def _run_all(cases: list[Case], jobs: int, base: str, evidence: Path) -> list[Report]:
    reference, reports = trainer.prepare(), []
    # Those that wait for a timeout go first, so that none is left to run alone at the end.
    waiting = deque(sorted(cases, key=lambda case: case.fault != "lose-node"))

    def work(job: int) -> None:
        with Rig(Path(f"{base}-{job}")) as rig, suppress(IndexError):
            rig.start()
            while True:
                reports.append(report := run_case(waiting.popleft(), rig, reference, evidence))
                verdict = f"VIOLATION: {report.violation}" if report.violation else report.state
                line = f"[{len(reports)}/{len(cases)}] {report.case} ({report.seconds:.1f} s): {verdict}\n"
                sys.stderr.write(line)

    with ThreadPoolExecutor(jobs) as pool:
        try:
            list(pool.map(work, range(min(jobs, len(cases)))))
        finally:
            waiting.clear()
    return reports


def _table(reports: list[Report]) -> str:
    def row(name: str, mine: list[Report]) -> list[str]:
        columns = [*([one for one in mine if one.case.place == place] for place in PLACES), mine]
        cells = [f"{sum(not one.violation for one in column)}/{len(column)}" if column else "" for column in columns]
        endings = Counter(one.state.replace("none", "not started") for one in mine if one.state)
        late = sum(not one.landed for one in mine)
        return [name, *cells, str(late), ", ".join(f"{count} {state}" for state, count in endings.most_common())]

    head = ["fault", *PLACES, "all", "missed", "endings"]
    rows = [row(fault, mine) for fault in FAULTS if (mine := [one for one in reports if one.case.fault == fault])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows, row("all", reports)))


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    cases, began = _chosen(parser, options), time.monotonic()
    base = os.path.abspath(os.environ.get("TESTBED_DIR") or f"/tmp/chaos-{os.getpid()}")
    evidence = options.evidence or Path(f"{base}-evidence")
    for name, value in _SHORT_WAITS.items():
        os.environ.setdefault(name, value)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    reports = _run_all(cases, options.jobs, base, evidence)

    violations = sorted(one for one in reports if one.violation)
    print(_table(reports))
    seconds = time.monotonic() - began
    print(f"\n{len(reports)} runs of seed {options.seed}, {len(violations)} violations, {seconds:.0f} s.")
    for one in violations:
        print(f"\n{one.case}\n  {one.violation.splitlines()[0]}\n  evidence: {evidence}/case-{one.case.number}")
        print(f"  again: scripts/chaos --seed {options.seed} --only {one.case.number}")
    return 1 if violations else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
