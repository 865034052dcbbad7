"""The parts of scripts/bench that need no clock."""

import importlib
import math

import pytest
from support import CHECKOUT


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "scripts")
    return lambda name: importlib.import_module(f"bench_suite.{name}")


def test_the_page_has_each_table_as_it_is_printed(part):
    page = (CHECKOUT / "docs/figures.md").read_text()
    assert "launch" in part("__main__").ROWS
    assert part("figures").TABLE_HEAD in page and part("growth").HEAD in page


def test_the_table_of_faults_says_who_was_stuck_and_by_how_much_we_miss(part):
    faults = part("faults")
    ours = [faults.Met("crash", 5, "the rank"), faults.Met("bad card", 6, "the card")]
    theirs = [faults.Met("crash", 4, "the rank"), faults.Met("bad card", math.inf, "nobody")]
    assert faults.table({"containerrun": ours, "peer": theirs}).splitlines()[-2:] == [
        "| peer | 4.0 s; the rank | **stuck**; nobody | not run | not run |",
        "| target: no slower | **missed** by 1.0 s | holds |  |  |",
    ]


@pytest.mark.parametrize(("power", "expected"), [(0, 1), (1, 10), (2, 100)])
def test_a_large_start_up_hides_no_growth(part, power, expected):
    growth = part("growth")
    costs = {size: growth.Cost(1000 + size**power, 40) for size in (1, 100, 1000)}
    assert growth.growth(costs) == pytest.approx(expected, rel=0.01)
