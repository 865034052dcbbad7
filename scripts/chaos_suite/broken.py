"""Shows that each check can fail: on the release before the defaults were made safe, or on a broken build."""

from pathlib import Path
from typing import NamedTuple

from chaos_suite.cases import Case
from chaos_suite.checks import CHECKS
from chaos_suite.installation import Installation
from chaos_suite.runner import Report, run_all

OLD_RELEASE = "af7d2af"
_MOST_CASES = 40


class Break(NamedTuple):
    check: str
    file: str
    old: str
    new: str
    only: tuple[str, ...] = ()
    """Words of the cases that are likely to show it."""


BREAKS: dict[str, Break] = {}


def _first(reports: list[Report], check: str) -> str | None:
    found = (
        f"seed {report.case.seed}, case {report.case.number}: {message.splitlines()[0][:160]}"
        for report in list(reports)
        for name, message in report.violations
        if name == check
    )
    return next(found, None)


def show(checks: list[str], cases: list[Case], jobs: int, base: str, evidence: Path) -> int:
    """Print a table of what made each check fail. Exits 1 if nothing did."""
    checks, folder = checks or list(CHECKS), Path(f"{base}-installation")

    def attempt(installation: Installation, wanted: list[str], words: tuple[str, ...]) -> list[Report]:
        chosen = [case for case in cases if set(words) <= case.words() and case.program != "torch"][:_MOST_CASES]
        return run_all(chosen, installation, jobs, base, evidence, lambda some: all(_first(some, c) for c in wanted))

    rows = dict.fromkeys(checks, ("nothing", ""))
    if by_old := [check for check in checks if all(one.check != check for one in BREAKS.values())]:
        with Installation(folder, OLD_RELEASE) as installation:
            reports = attempt(installation, by_old, ("one-run", "host"))
        rows |= {check: (OLD_RELEASE, seen) for check in by_old if (seen := _first(reports, check))}
    for name, one in BREAKS.items():
        if one.check in checks:
            with Installation(folder, edits=((one.file, one.old, one.new),)) as installation:
                if seen := _first(attempt(installation, [one.check], one.only), one.check):
                    rows[one.check] = (f"a build that {name}", seen)
    print("| check | failed on | first in |\n| --- | --- | --- |")
    for check, (what, seen) in rows.items():
        print(f"| `{check}` | {what} | {seen} |")
    return int(not all(seen for _, seen in rows.values()))
