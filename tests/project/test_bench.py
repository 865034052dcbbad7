"""The parts of scripts/bench that need no clock."""

import importlib
from collections import Counter

import pytest
from support import CHECKOUT


@pytest.fixture
def part(monkeypatch):
    monkeypatch.syspath_prepend(CHECKOUT / "scripts")
    return lambda name: importlib.import_module(f"bench_suite.{name}")


def test_it_loads_and_its_template_retries(part):
    assert "launch" in part("__main__").ROWS
    keys = part("training").template().keys()
    assert {"retries", "resume_args"} <= keys and keys.isdisjoint({"retry_delay", "node_timeout"})


def test_a_seed_fixes_the_trace_and_keeps_the_mix(part):
    trace = part("fault_trace").trace
    assert trace(1, 12) == trace(1, 12) != trace(2, 12)
    assert Counter(fault.kind for fault in trace(2, 12)) == {"bad card": 8, "crash": 2, "hang": 1, "lost node": 1}


def test_a_stuck_run_costs_a_persons_time(part):
    tables = part("goodput_tables")
    kinds = {kind: [tables.Met(kind, 10, "right")] for kind in tables.LLAMA_3}
    healed = tables.seconds_a_fault(kinds, 429)
    kinds["bad card"] = [tables.Met("bad card", None, "nobody")]
    assert tables.seconds_a_fault(kinds, 429) - healed == pytest.approx(268)
    assert "**stuck** 1 of 1; nobody 1" in tables.measured({"peer": [met for mets in kinds.values() for met in mets]})
