"""Train with drawn settings and habits under seeded faults, check what a user relies on, and print a Markdown table."""

import argparse
import importlib
import os
import pkgutil
import signal
import sys
import time
from pathlib import Path

import chaos_suite
from chaos_suite import broken
from chaos_suite.cases import FAULTS, MOMENTS, ONE_RUN, PLACES, PROGRAMS, SCENARIOS, SECOND_MOMENTS, Case, draw
from chaos_suite.installation import Installation
from chaos_suite.runner import Report, run_all

# A credential may last as long as a busy machine needs.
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
    add("--only", metavar="CASE", nargs="+", default=[], help="numbers; or a place, scenario, fault, moment or program")
    add("--jobs", type=_count, default=8, help="cases at once, each on a test bed of its own at $TESTBED_DIR-N (8)")
    add("--evidence", type=Path, metavar="DIR", help="where failed cases are kept ($TESTBED_DIR-evidence)")
    add("--installation", metavar="REVISION", help="try that git revision of containerrun, and not the working tree")
    add(
        "--can-fail", nargs="*", metavar="CHECK", help="show that each check fails, on an old release or a broken build"
    )
    add("--list", action="store_true", help="only list the cases")
    return parser


def _chosen(parser: argparse.ArgumentParser, options: argparse.Namespace) -> list[Case]:
    numbers = [int(word) for word in options.only if word.isdecimal()]
    words = {word for word in options.only if not word.isdecimal()}
    known = [*PLACES, *SCENARIOS, *FAULTS, *MOMENTS, *SECOND_MOMENTS, *PROGRAMS]
    if unknown := words.difference(known):
        parser.error(f"--only {min(unknown)}: give a number, or one of {', '.join(known)}")
    # The seeds take turns, so that an interrupted pass has some of each.
    cases = [
        draw(seed, number) for number in numbers or range(options.first, options.runs + 1) for seed in options.seed
    ]
    return [case for case in cases if words <= case.words()] or parser.error("no such case")


def _table(reports: list[Report]) -> str:
    groups = {f"`{place}`": [one for one in reports if one.case.place == place] for place in PLACES}
    groups |= {"all": reports, "with PyTorch": [one for one in reports if one.case.program == "torch"]}

    def row(name: str, mine: list[Report]) -> list[object]:
        facts = [sum(fact in one.facts for one in mine) for fact in ("bare", "first", "second")]
        pairs = sum(one.case.scenario != ONE_RUN for one in mine)
        return [name, len(mine), *facts, pairs, sum(bool(one.violations) for one in mine)]

    head = ["place", "cases", "no protective key", "a fault", "a second fault", "paired features", "violations"]
    rows = [head, ["---"] * len(head), *(row(name, mine) for name, mine in groups.items() if mine)]
    return "\n".join(f"| {' | '.join(map(str, cells))} |" for cells in rows)


def main() -> int:
    # Each module registers its own places, scenarios and faults.
    for module in pkgutil.iter_modules(chaos_suite.__path__):
        if module.name != "__main__":
            importlib.import_module(f"chaos_suite.{module.name}")
    parser = _parser()
    options = parser.parse_args()
    cases, began = _chosen(parser, options), time.monotonic()
    if options.list:
        print(*cases, sep="\n")
        return 0
    base = os.path.abspath(os.environ.get("TESTBED_DIR") or f"/tmp/chaos-{os.getpid()}")
    evidence = options.evidence or Path(f"{base}-evidence")
    for name, value in _SLURM_WAITS.items():
        os.environ.setdefault(name, value)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.can_fail is not None:
        return broken.show(options.can_fail, cases, options.jobs, base, evidence)
    with Installation(Path(f"{base}-installation"), options.installation) as installation:
        reports = run_all(cases, installation, options.jobs, base, evidence)

    failures = sorted(one for one in reports if one.violations)
    print(_table(reports))
    seconds = time.monotonic() - began
    seeds = f"seed{'s' * (len(options.seed) > 1)} {', '.join(map(str, options.seed))}"
    print(f"\n{len(reports)} runs of {seeds}, {len(failures)} violations, {seconds:.0f} s.")
    for report in failures:
        case = report.case
        print(f"\n{report}\n    evidence: {evidence}/case-{case.seed}-{case.number}")
        print(f"    again: scripts/chaos --seed {case.seed} --only {case.number}")
    return 1 if failures else 130 if len(reports) < len(cases) else 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except KeyboardInterrupt:
        sys.exit(130)
