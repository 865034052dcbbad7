"""Shows that each check can fail: on the release before the defaults were made safe, or on a broken build."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from chaos_suite.cases import Case
from chaos_suite.checks import CHECKS
from chaos_suite.drawing import Setup, draw_setup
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
    fits: Callable[[Setup], bool] = lambda _: True


def _resumes_from_a_series(setup: Setup) -> bool:
    habits = setup.habits
    has_a_series = habits.saving in ("series", "rotating", "folders") and habits.out != "absolute"
    return setup.says_how_to_resume and habits.resume == "flag" and has_a_series


_SUPERVISOR = "nodes/scripts/supervise.sh"
BREAKS = {
    "ends every run after a second": Break(
        "healthy",
        _SUPERVISOR,
        '[ -z "$cr_time_limit" ] || [ $((cr_now - cr_began)) -lt "$cr_time_limit" ] ||',
        "[ $((cr_now - cr_began)) -lt 1 ] ||",
        ("host", "none"),
        lambda setup: setup.habits.pause > 1,
    ),
    "takes every exit code for 0": Break(
        "status", _SUPERVISOR, 'cr_note exit "$1" "$2"', 'cr_note exit "$1" 0', ("host", "crash")
    ),
    "resumes from the oldest checkpoint": Break(
        "resume", "checkpoints/rules.py", ".path))[::-1]", ".path))", ("host", "one-run"), _resumes_from_a_series
    ),
    "empties the log at each attempt": Break("logs", _SUPERVISOR, '>>"$2" 2>&1', '>"$2" 2>&1', ("host", "in-retry")),
    "starts a helper that it never ends": Break(
        "nothing-left",
        _SUPERVISOR,
        "    cr_note up\n",
        "    cr_note up\n    env -i setsid -f prlimit --locks=unlimited sleep 600\n",
        ("host", "none"),
    ),
}
# It has no key with which a script says that it resumes by itself.
_FOR_THE_OLD_RELEASE = Break("", "", "", "", ("host", "one-run"), lambda setup: not setup.says_how_to_resume)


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

    def attempt(installation: Installation, wanted: list[str], like: Break) -> list[Report]:
        chosen = [case for case in cases if set(like.only) <= case.words() and case.program != "torch"]
        chosen = [case for case in chosen if like.fits(draw_setup(case.dice(), case))][:_MOST_CASES]
        return run_all(chosen, installation, jobs, base, evidence, lambda some: all(_first(some, c) for c in wanted))

    rows = dict.fromkeys(checks, ("nothing", ""))
    if by_old := [check for check in checks if all(one.check != check for one in BREAKS.values())]:
        with Installation(folder, OLD_RELEASE) as installation:
            reports = attempt(installation, by_old, _FOR_THE_OLD_RELEASE)
        rows |= {check: (OLD_RELEASE, seen) for check in by_old if (seen := _first(reports, check))}
    for name, one in BREAKS.items():
        if one.check in checks:
            with Installation(folder, edits=((one.file, one.old, one.new),)) as installation:
                if seen := _first(attempt(installation, [one.check], one), one.check):
                    rows[one.check] = (f"a build that {name}", seen)
    print("| check | failed on | first in |\n| --- | --- | --- |")
    for check, (what, seen) in rows.items():
        print(f"| `{check}` | {what} | {seen} |")
    return int(not all(seen for _, seen in rows.values()))
