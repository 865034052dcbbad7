"""How a check ends, and the table of them all."""

import textwrap
from typing import Literal, NamedTuple


class Skipped(Exception):
    """This machine lacks something that the check needs. The text says what, and how to supply it."""


class Failed(Exception):
    pass


def require(condition: object, otherwise: str) -> None:
    if not condition:
        raise Failed(otherwise)


class Row(NamedTuple):
    name: str
    result: Literal["passed", "FAILED", "skipped"]
    detail: str


def format_row(name: str, result: str, detail: str) -> str:
    lines = [part for line in detail.splitlines() for part in textwrap.wrap(line, 76, break_on_hyphens=False)]
    start = f"{name:<30} {result:<11} "
    return start + ("\n" + " " * len(start)).join(lines)


def shown(row: Row, *, simulated: bool) -> str:
    return format_row(row.name, "simulated" if simulated and row.result == "passed" else row.result, row.detail)


def verdict(rows: list[Row], *, simulated: bool) -> str:
    failed, skipped = (sum(row.result == result for row in rows) for result in ("FAILED", "skipped"))
    counts = f"of {len(rows)} checks, {failed} failed and {skipped} had to be skipped"
    if simulated:
        return f"SIMULATED: {counts}. The cards are simulated, so this shows nothing about a real GPU."
    if failed or skipped:
        return f"{'FAILED' if failed else 'INCOMPLETE'}: {counts}."
    return f"PASSED: all {len(rows)} checks, on a real GPU."
