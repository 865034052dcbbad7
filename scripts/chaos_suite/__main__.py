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
from chaos_suite.cases import FAULTS, MOMENTS, PLACES, TRAINERS, Case, draw
from chaos_suite.rig import Rig
from chaos_suite.runner import Report, run_case

# No job is requeued here, so a credential may last as long as a busy machine needs.
_SLURM_WAITS = {"TESTBED_KILL_WAIT": "2", "TESTBED_NODE_TIMEOUT": "24", "TESTBED_CRED_EXPIRE": "60"}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("scripts/chaos", description=__doc__)
    add = parser.add_argument
    add("--runs", type=_count, default=500, help="how many cases to draw from each seed (500)")
    add("--seed", type=int, nargs="+", default=[1], help="what they are drawn from (1)")
    add("--first", type=_count, default=1, metavar="CASE", help="leave out the cases before this one")
    add("--only", metavar="CASE", nargs="+", default=[], help="case numbers; or a place, fault, moment or trainer")
    add("--jobs", type=_count, default=8, help="cases at once, each on a test bed of its own at $TESTBED_DIR-N (8)")
    add("--evidence", type=Path, metavar="DIR", help="where failed cases are kept ($TESTBED_DIR-evidence)")
    return parser


def _chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Case]:
    numbers = [int(word) for word in options.only if word.isdecimal()]
    words = {word for word in options.only if not word.isdecimal()}
    known = [*PLACES, *FAULTS, *MOMENTS, *TRAINERS]
    if unknown := words.difference(known):
        parser.error(f"--only {min(unknown)}: give a number, or one of {', '.join(known)}")
    # The seeds take turns, so that an interrupted pass has some of each.
    cases = [
        draw(seed, number) for number in numbers or range(options.first, options.runs + 1) for seed in options.seed
    ]
    kept = [case for case in cases if words <= {case.place, case.fault, case.moment, case.trainer}]
    return kept or parser.error("no such case")


def _run_all(cases: list[Case], jobs: int, base: str, evidence: Path) -> list[Report]:
    """An interrupt ends it early, with the cases that had finished by then."""
    references = {name: getattr(trainer, name)() for name in {case.trainer for case in cases}}
    waiting, reports = deque(cases), []

    def work_until_a_violation(rig: Rig) -> None:
        with suppress(IndexError):
            while case := waiting.popleft():
                reports.append(report := run_case(case, rig, references[case.trainer], evidence))
                verdict = f"VIOLATION: {report.violation}" if report.violation else report.state
                sys.stderr.write(f"[{len(reports)}/{len(cases)}] {case} ({report.seconds:.1f} s): {verdict}\n")
                if report.violation:
                    return

    def work(job: int) -> None:
        while waiting:
            with Rig(Path(f"{base}-{job}")) as rig:
                rig.start()
                work_until_a_violation(rig)

    with ThreadPoolExecutor(jobs) as pool:
        try:
            list(pool.map(work, range(min(jobs, len(cases)))))
        except KeyboardInterrupt:
            sys.stderr.write("Interrupted. The cases under way will end first, and are not counted.\n")
        finally:
            waiting.clear()
            finished = list(reports)
    return finished


def _table(reports: list[Report]) -> str:
    def row(name: str, mine: list[Report]) -> list[str]:
        columns = [*([one for one in mine if one.case.place == place] for place in PLACES), mine]
        cells = [f"{sum(not one.violation for one in column)}/{len(column)}" if column else "" for column in columns]
        endings = Counter(one.state.replace("none", "not started") for one in mine if one.state)
        late = sum(not one.landed for one in mine)
        return [name, *cells, str(late), ", ".join(f"{count} {state}" for state, count in endings.most_common())]

    head = ["fault", *PLACES, "all", "missed", "endings"]
    rows = [row(fault, mine) for fault in FAULTS if (mine := [one for one in reports if one.case.fault == fault])]
    rows += [row("all", reports), row("of them, PyTorch", [one for one in reports if one.case.trainer == "torch"])]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))


def main() -> int:
    parser = _parser()
    options = parser.parse_args()
    cases, began = _chosen(parser, options), time.monotonic()
    base = os.path.abspath(os.environ.get("TESTBED_DIR") or f"/tmp/chaos-{os.getpid()}")
    evidence = options.evidence or Path(f"{base}-evidence")
    for name, value in _SLURM_WAITS.items():
        os.environ.setdefault(name, value)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    reports = _run_all(cases, options.jobs, base, evidence)

    violations = sorted(one for one in reports if one.violation)
    print(_table(reports))
    seconds = time.monotonic() - began
    seeds = f"seed{'s' * (len(options.seed) > 1)} {', '.join(map(str, options.seed))}"
    print(f"\n{len(reports)} runs of {seeds}, {len(violations)} violations, {seconds:.0f} s.")
    for case, *_, violation in violations:
        print(f"\n{case}\n  {violation.splitlines()[0]}\n  evidence: {evidence}/case-{case.seed}-{case.number}")
        print(f"  again: scripts/chaos --seed {case.seed} --only {case.number}")
    return 1 if violations else 130 if len(reports) < len(cases) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
